"""`sidecar why`: a launch explained from its record."""
