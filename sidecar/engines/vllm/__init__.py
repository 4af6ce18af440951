"""vLLM: its command line and its memory rules by version."""
