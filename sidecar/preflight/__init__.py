"""Gather the planner's inputs, settle, take turns, and exec."""
