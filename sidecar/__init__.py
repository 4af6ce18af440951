"""Fits vLLM launches under llama-swap to the GPU memory that is really free."""

__version__ = "0.1.0"
