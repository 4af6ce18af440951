"""The file that runs inside vLLM. Standard library only."""
