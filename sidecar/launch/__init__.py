"""A command's outer shape: find the engine in it, and put changes back."""
