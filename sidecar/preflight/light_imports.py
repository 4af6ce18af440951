"""Loads the wrapper's two libraries without what they import but never use here, a fifth of a launch's cost."""

import sys
from types import ModuleType


def prefer_light_imports() -> None:
    """Only for a process with one small job: it changes what `ctypes.util` is in this process."""
    # pynvml imports `find_library` and never calls it. The real module brings subprocess, shutil and tempfile.
    stand_in = ModuleType("ctypes.util")
    vars(stand_in)["find_library"] = _find_library
    sys.modules.setdefault("ctypes.util", stand_in)
    if "typing_extensions" not in sys.modules:  # optional for msgspec, and it brings inspect and ast
        sys.modules["typing_extensions"] = None  # type: ignore[assignment]
        try:
            import msgspec  # noqa: F401
        finally:
            del sys.modules["typing_extensions"]


def _find_library(name: str) -> str | None:
    sys.modules.pop("ctypes.util", None)
    from ctypes.util import find_library

    return find_library(name)
