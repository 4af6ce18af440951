"""Shared records, settings and the masking of secrets."""
