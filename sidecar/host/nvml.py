"""Loads NVML, and falls back on older calls where the driver or the binding lacks the newer ones."""

import os
from collections.abc import Callable
from importlib import import_module
from typing import Any

from sidecar.core.readings import GpuUse
from sidecar.core.text import printable

MODULE_VARIABLE = "SIDECAR_NVML_MODULE"

NOT_SUPPORTED = 3
_FUNCTION_NOT_FOUND = 13
_GPU_IS_LOST = 15
_VERSION_MISMATCH = 25  # of a call's argument
_CAUSES = {
    4: "this user may not read the GPU",
    9: "the NVIDIA driver is not loaded",
    12: "the NVIDIA driver's library (libnvidia-ml.so.1) was not found",
    _GPU_IS_LOST: "the GPU is lost: it has fallen off the bus or needs a reset",
    18: "the NVIDIA driver and its library do not match, as after an upgrade without a reboot",
}
_LISTS = ("Compute", "MPSCompute", "Graphics")  # graphics last, so that its mark stays


def error_code(error: Exception) -> int | None:
    return getattr(error, "value", None)


def explain(error: Exception) -> str:
    if cause := _CAUSES.get(error_code(error) or 0):
        return cause
    try:
        return printable(f"NVML failed: {error}")
    except Exception:  # the binding asks the library for the text
        return f"NVML failed: {type(error).__name__}"


def as_text(value: str | bytes) -> str:
    return printable(value.decode(errors="replace") if isinstance(value, bytes) else value)


def _is_missing(error: Exception) -> bool:
    """Whether the driver lacks the call. For some calls the binding says so with a plain `Exception`."""
    return error_code(error) in (_FUNCTION_NOT_FOUND, _VERSION_MISMATCH) or (
        type(error).__name__ == "NVMLLibraryMismatchError"
    )


class Nvml:
    """A started NVML. `calls` is the binding itself."""

    def __init__(self) -> None:
        self.calls: Any = import_module(os.environ.get(MODULE_VARIABLE) or "pynvml")
        self.calls.nvmlInit()
        self._has_memory_v2 = True
        self._lists = {kind: self._versions_of(f"nvmlDeviceGet{kind}RunningProcesses") for kind in _LISTS}

    def _versions_of(self, name: str) -> list[Callable[[Any], list[Any]]]:
        return [call for suffix in ("", "_v2") if (call := getattr(self.calls, name + suffix, None))]

    def optional(self, name: str, *arguments: object) -> Any:
        """The answer of a call that a reading can do without, or None."""
        try:
            return getattr(self.calls, name)(*arguments)
        except Exception:
            return None

    def memory(self, handle: object) -> tuple[int, int]:
        """CUDA's total, and what is free. A driver before 510 counts its own reserve as used."""
        if self._has_memory_v2:
            try:
                info = self.calls.nvmlDeviceGetMemoryInfo(handle, version=self.calls.nvmlMemory_v2)
                return info.total - info.reserved, info.free
            except Exception as error:
                if not _is_missing(error):
                    raise
                self._has_memory_v2 = False
        info = self.calls.nvmlDeviceGetMemoryInfo(handle)
        return info.total, info.free

    def uses(self, handle: object) -> list[GpuUse]:
        """The three process lists, merged: each gives the same figure for a PID, so they are never added."""
        merged: dict[int, GpuUse] = {}
        for kind in _LISTS:
            for entry in self._listed(kind, handle):
                size = entry.usedGpuMemory
                if earlier := merged.get(entry.pid):
                    size = max((known for known in (size, earlier.bytes) if known is not None), default=None)
                merged[entry.pid] = GpuUse(entry.pid, size, graphics=kind == "Graphics")
        return list(merged.values())

    def _listed(self, kind: str, handle: object) -> list[Any]:
        versions = self._lists[kind]
        while versions:
            try:
                return versions[0](handle)
            except Exception as error:
                if error_code(error) == _GPU_IS_LOST:
                    raise
                if not _is_missing(error):
                    break  # the card's totals still hold; its memory is then unattributed
                del versions[0]
        return []
