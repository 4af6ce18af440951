"""Alerts. A new one is a kind in `core.status`, a detector in this folder, and a line in `monitor.py`."""
