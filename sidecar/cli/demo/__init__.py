"""The demo: the real commands on a simulated host."""
