"""As much of `torch.cuda` and of libcuda as plugins and the guard use, over the simulated GPUs.

Importing this makes `ctypes.CDLL("libcuda.so.1")` give the simulated library.
"""

import ctypes
import os
from typing import Any

from sidecar.sim.gpus import MIB, OutOfMemory, SimGpus

STRAY_CONTEXT = 330 * MIB  # a context with a stream pool in it
_NOT_INITIALIZED = 3


class OutOfMemoryError(RuntimeError):
    __module__ = "torch"


class Cuda:
    """This process's `torch.cuda`. Devices are visible indexes."""

    def __init__(self) -> None:
        self.gpus = SimGpus()
        self.visible = self.gpus.visible()
        self.contexts: dict[int, int] = {}
        self.started = False  # whether anything has called the driver
        self._reserved: dict[int, int] = {}
        self._current = 0

    def device_count(self) -> int:
        return len(self.visible)

    def current_device(self) -> int:
        return self._current

    def set_device(self, device: int) -> None:
        self._open(device)
        self._current = device

    def Stream(self, device: int | None = None) -> object:
        self._open(self._current if device is None else device)
        return object()

    def caching_allocator_alloc(self, size: int) -> None:
        self._open(self._current)
        self.take(self._current, size)
        self._reserved[self._current] = self.memory_reserved(self._current) + size

    def memory_reserved(self, device: int = 0) -> int:
        return self._reserved.get(device, 0)

    def mem_get_info(self, device: int) -> tuple[int, int]:
        return self.gpus.free(self.visible[device]), self.gpus.cards[self.visible[device]].total

    def _open(self, device: int) -> None:
        if not 0 <= device < len(self.visible):
            raise RuntimeError("CUDA error: invalid device ordinal" if self.visible else "No CUDA GPUs are available")
        if device not in self.contexts:
            self.size_context(device, STRAY_CONTEXT)

    def size_context(self, device: int, size: int) -> None:
        """Opens the device's primary context, or changes what it costs. 0 closes it."""
        self.started = True
        try:
            self.gpus.allocate(self.visible[device], size - self.contexts.get(device, 0))
        except OutOfMemory:
            raise RuntimeError("CUDA error: out of memory") from None
        self.contexts[device] = size
        if not size:
            del self.contexts[device]

    def take(self, device: int, size: int) -> None:
        try:
            self.gpus.allocate(self.visible[device], size)
        except OutOfMemory as error:
            raise OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {_size_text(size)}. GPU {device} has a total capacity of "
                f"{_size_text(self.mem_get_info(device)[1])} of which {_size_text(error.free)} is free."
            ) from None


def _size_text(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size > 2**30 else f"{size / MIB:.2f} MiB"


def _answer(reference: Any, value: int) -> int:
    reference._obj.value = value
    return 0


class _Driver:
    def cuDeviceGetCount(self, count: object) -> int:
        return _answer(count, cuda.device_count()) if cuda.started else _NOT_INITIALIZED

    def cuDevicePrimaryCtxGetState(self, device: int, _flags: object, active: object) -> int:
        return _answer(active, device in cuda.contexts) if cuda.started else _NOT_INITIALIZED

    def cuDevicePrimaryCtxReset_v2(self, device: int) -> int:
        cuda.size_context(device, 0)
        return 0


def _load_library(name: str | None, *arguments: Any, **options: Any) -> object:
    return _Driver() if name == "libcuda.so.1" else _real_library(name, *arguments, **options)


cuda = Cuda()
os.register_at_fork(after_in_child=cuda.contexts.clear)
_real_library = ctypes.CDLL
vars(ctypes)["CDLL"] = _load_library
