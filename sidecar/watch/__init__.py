"""Follows each launch from its start to its end, and records what it does with GPU memory."""
