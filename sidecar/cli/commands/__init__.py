"""The commands. Small ones share a module; `cli.main` says how they are found."""
