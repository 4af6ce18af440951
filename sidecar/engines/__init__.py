"""Per engine: its flags, memory rules by version, log lines and model sizes."""
