"""Being replaced by `registry`."""

from sidecar.engines.interpreters import is_python
from sidecar.engines.registry import engine_of_name, find_engine

__all__ = ["engine_of_name", "find_engine", "is_python"]
