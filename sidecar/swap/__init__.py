"""llama-swap's config and API."""
