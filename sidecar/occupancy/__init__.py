"""Who is starting, serving, asleep, leaving, an orphan or an outsider."""
