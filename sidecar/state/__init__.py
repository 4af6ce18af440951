"""What the wrapper and the daemon share: SQLite, with its migrations."""
