"""The GPUs' topology for a report."""

from sidecar.host.isolated import ask_child
from sidecar.host.sampler import TOPOLOGY_REQUEST


def read_topology(timeout: float = 5.0) -> str | None:
    """A table of the links between GPUs; None with fewer than two, or where NVML does not answer."""
    try:
        return ask_child(TOPOLOGY_REQUEST, timeout).decode(errors="replace") or None
    except OSError:
        return None
