"""The speed targets, measured side by side. Run `python -m benchmarks` in the root of a checkout."""
