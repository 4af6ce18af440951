"""`sidecar doctor`: checks of the set-up. None of them changes anything."""
