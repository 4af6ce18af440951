"""`sidecar report`: a launch as Markdown for a bug report."""
