"""Finds the engine in a command, whatever starts it, and rewrites the command with a plan's changes."""
