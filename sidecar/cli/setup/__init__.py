"""Setting the sidecar up beside llama-swap, and taking it away again."""
