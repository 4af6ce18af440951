"""What `sidecar exec` does before it becomes the engine: wait, take turns and record."""
