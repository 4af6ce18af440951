"""The derived config, its launch script, and the systemd units."""
