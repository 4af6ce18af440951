"""Launches in a container: `docker run`, `podman run` and Compose."""
