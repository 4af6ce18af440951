"""A simulated host for the demo and the tests."""
