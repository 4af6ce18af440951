"""A model's files, and what its config.json says about memory."""
