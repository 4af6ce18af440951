"""The service: its loop, its HTTP routes and its page."""
