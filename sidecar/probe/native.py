"""The CUDA driver API and NCCL through ctypes. Standard library only: this text also runs inside images.

`SIDECAR_PROBE_MODULE` names a module with another `Driver` of the same shape.
"""

from __future__ import annotations

import ctypes
import time
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from typing import Any

NCCL_FLOAT32 = 7
NCCL_SUM = 0
FLOAT_BYTES = 4
DEFAULT_STREAM = None


class DeviceUuid(ctypes.Structure):
    _fields_ = (("bytes", c_ubyte * 16),)


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", c_ubyte * 128),)


# Each returns a status. Without `_v2`, the driver's memory calls take 32-bit addresses.
CUDA_CALLS: dict[str, list[Any]] = {
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
    "cuInit": [c_uint],
    "cuDeviceGetCount": [POINTER(c_int)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetUuid_v2": [POINTER(DeviceUuid), c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxSetCurrent": [c_void_p],
    "cuCtxGetDevice": [POINTER(c_int)],
    "cuMemAlloc_v2": [POINTER(c_uint64), c_size_t],
    "cuMemFree_v2": [c_uint64],
    "cuMemcpyHtoD_v2": [c_uint64, c_void_p, c_size_t],
    "cuMemcpyDtoH_v2": [c_void_p, c_uint64, c_size_t],
    "cuStreamSynchronize": [c_void_p],
}
NCCL_CALLS: dict[str, list[Any]] = {
    "ncclGetVersion": [POINTER(c_int)],
    "ncclGetUniqueId": [POINTER(UniqueId)],
    "ncclCommInitRank": [POINTER(c_void_p), c_int, UniqueId, c_int],
    "ncclAllReduce": [c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p],
}


def _load(path: str, calls: dict[str, list[Any]]) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    for name, arguments in calls.items():
        getattr(library, name).argtypes = arguments
    return library


class Driver:
    """One rank's use of its card. Nothing is torn down: ending the process is quicker, and works when NCCL hangs."""

    def __init__(self) -> None:
        self._libcuda = _load("libcuda.so.1", CUDA_CALLS)
        self._communicators: list[c_void_p] = []
        self._cuda("cuInit", 0)

    def open_context(self, wanted: str) -> str:
        """Makes the primary context on the card with this UUID, and returns the UUID of the card that it is on."""
        count, device, context = c_int(), c_int(), c_void_p()
        self._cuda("cuDeviceGetCount", byref(count))
        for ordinal in range(count.value):
            self._cuda("cuDeviceGet", byref(device), ordinal)
            if self._uuid(device) == wanted:
                self._cuda("cuDevicePrimaryCtxRetain", byref(context), device)
                self._cuda("cuCtxSetCurrent", context)
                self._cuda("cuCtxGetDevice", byref(device))
                return self._uuid(device)
        raise RuntimeError(f"CUDA does not see {wanted}")

    def load_nccl(self, path: str) -> str:
        """Returns its version."""
        self._libnccl = _load(path, NCCL_CALLS)
        code = c_int()
        self._nccl("ncclGetVersion", byref(code))
        major, rest = divmod(code.value, 10000 if code.value >= 10000 else 1000)
        return f"{major}.{rest // 100}.{rest % 100}"

    def unique_id(self) -> bytes:
        made = UniqueId()
        self._nccl("ncclGetUniqueId", byref(made))
        return bytes(made)

    def join(self, unique_id: bytes, rank: int, ranks: int) -> None:
        """Makes a communicator, which the all-reduces then use."""
        communicator = c_void_p()
        self._nccl("ncclCommInitRank", byref(communicator), ranks, UniqueId.from_buffer_copy(unique_id), rank)
        self._communicators.append(communicator)

    def all_reduce(self, floats: bytes, copies: int) -> bytes | bytearray:
        """The sum over all ranks of `floats * copies`."""
        data = bytearray(floats) * copies
        host = (c_ubyte * len(data)).from_buffer(data)
        with self._buffer(len(data)) as address:
            self._cuda("cuMemcpyHtoD_v2", address, host, len(data))
            self._reduce(address, len(data), 1)
            self._cuda("cuMemcpyDtoH_v2", host, address, len(data))
        return data

    def time_all_reduce(self, size: int, repeats: int) -> float:
        """Seconds for one all-reduce of `size` bytes."""
        with self._buffer(size) as address:
            began = time.perf_counter()
            self._reduce(address, size, repeats)
            return (time.perf_counter() - began) / repeats

    def _reduce(self, address: int, size: int, repeats: int) -> None:
        count, communicator = size // FLOAT_BYTES, self._communicators[-1]
        for _ in range(repeats):
            self._nccl("ncclAllReduce", address, address, count, NCCL_FLOAT32, NCCL_SUM, communicator, DEFAULT_STREAM)
        self._cuda("cuStreamSynchronize", DEFAULT_STREAM)

    @contextmanager
    def _buffer(self, size: int) -> Iterator[int]:
        """Freed before the step ends, so that no measurement includes it. After an error, freeing could hang."""
        address = c_uint64()
        self._cuda("cuMemAlloc_v2", byref(address), size)
        yield address.value
        self._cuda("cuMemFree_v2", address)

    def _uuid(self, device: c_int) -> str:
        found = DeviceUuid()
        self._cuda("cuDeviceGetUuid_v2", byref(found), device)
        digits = bytes(found).hex()
        return f"GPU-{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"

    def _cuda(self, call: str, *arguments: object) -> None:
        if status := getattr(self._libcuda, call)(*arguments):
            text = c_char_p()
            self._libcuda.cuGetErrorString(status, byref(text))
            raise RuntimeError(f"{call} failed with error {status}: {(text.value or b'').decode(errors='replace')}")

    def _nccl(self, call: str, *arguments: object) -> None:
        if status := getattr(self._libnccl, call)(*arguments):
            texts = [self._nccl_text("ncclGetErrorString", c_int(status))]
            if hasattr(self._libnccl, "ncclGetLastError"):  # from NCCL 2.13
                texts.append(self._nccl_text("ncclGetLastError", c_void_p()))
            raise RuntimeError(f"{call} failed with error {status}: {'; '.join(filter(None, texts))}")

    def _nccl_text(self, call: str, argument: object) -> str:
        function = getattr(self._libnccl, call)
        function.restype = c_char_p
        return (function(argument) or b"").decode(errors="replace").strip()
