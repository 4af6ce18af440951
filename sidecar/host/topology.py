"""The GPUs' topology for a report."""

from sidecar.host.isolated import read_topology

__all__ = ["read_topology"]
