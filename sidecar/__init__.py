"""Fits the models behind llama-swap to the free GPU memory, and shares each card among them."""

__version__ = "0.2.0"
