"""Stands in for `pynvml`, over the simulated GPUs. `SimHost.fault` lists the faults."""

import os
import time
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from sidecar.sim.gpus import FOLDER_VARIABLE, SimGpus, uuid_of

nvmlMemory_v2 = 0x02000028

_UNINITIALIZED = 1
_INVALID_ARGUMENT, _NOT_SUPPORTED, _NO_PERMISSION, _NOT_FOUND, _DRIVER_NOT_LOADED = 2, 3, 4, 6, 9
_FUNCTION_NOT_FOUND, _GPU_IS_LOST, _LIB_RM_VERSION_MISMATCH = 13, 15, 18
_FOREIGN_PID_OFFSET = 2**22  # past any PID of this kernel


class NVMLError(Exception):
    def __init__(self, value: int) -> None:
        super().__init__(f"simulated error {value}")
        self.value = value


class NVMLLibraryMismatchError(Exception):
    """What the binding raises where the driver lacks the newest process calls."""


class Handle(NamedTuple):
    gpu: int
    is_instance: bool = False  # under MIG, one instance spans the card


class Memory(NamedTuple):
    total: int
    reserved: int
    free: int


class ProcessInfo(NamedTuple):
    pid: int
    usedGpuMemory: int | None


_gpus_in = cache(SimGpus)
_started_on: set[str] = set()


def _gpus() -> SimGpus:
    return _gpus_in(os.environ[FOLDER_VARIABLE])


def _hang_during(fault: str) -> None:
    while FOLDER_VARIABLE in os.environ and _gpus().has_fault(fault):
        time.sleep(0.05)


def _fail_during(fault: str, code: int) -> None:
    if _gpus().has_fault(fault):
        raise NVMLError(code)


def _reach(handle: Handle) -> int:
    _fail_during(f"lost-{handle.gpu}", _GPU_IS_LOST)
    if handle.gpu == 0:
        _fail_during("lost", _GPU_IS_LOST)
    return handle.gpu


def _reach_driver() -> None:
    _fail_during("no-driver", _DRIVER_NOT_LOADED)
    _fail_during("mismatch", _LIB_RM_VERSION_MISMATCH)


def nvmlInit() -> None:
    _reach_driver()
    _started_on.add(_gpus().folder)


def nvmlShutdown() -> None:
    _gpus_in.cache_clear()
    _started_on.clear()


def nvmlSystemGetDriverVersion() -> str:
    return "470.256.02" if _gpus().has_fault("old-driver") else "595.58.03"


def nvmlDeviceGetCount() -> int:
    _reach_driver()
    if _gpus().folder not in _started_on:  # this process has moved on to another simulated host
        raise NVMLError(_UNINITIALIZED)
    return len(_gpus().cards)


def nvmlDeviceGetHandleByIndex(index: int) -> Handle:
    if not 0 <= index < len(_gpus().cards):
        raise NVMLError(_INVALID_ARGUMENT)
    return Handle(index)


def nvmlDeviceGetUUID(handle: Handle) -> str:
    return uuid_of(handle.gpu)


def nvmlDeviceGetName(handle: Handle) -> str:
    return _gpus().cards[handle.gpu].name


def nvmlDeviceGetCudaComputeCapability(handle: Handle) -> tuple[int, int]:
    return _gpus().cards[_reach(handle)].capability


def nvmlDeviceGetMigMode(handle: Handle) -> list[int]:
    if not _gpus().has_fault("mig"):
        raise NVMLError(_NOT_SUPPORTED)
    return [1, 1]


def nvmlDeviceGetMaxMigDeviceCount(handle: Handle) -> int:
    return 7


def nvmlDeviceGetMigDeviceHandleByIndex(handle: Handle, slot: int) -> Handle:
    if slot:
        raise NVMLError(_NOT_FOUND)
    return Handle(handle.gpu, is_instance=True)


def nvmlDeviceGetTopologyCommonAncestor(one: Handle, other: Handle) -> int:
    """Four cards to a host bridge."""
    return 30 if _reach(one) // 4 == _reach(other) // 4 else 50


def nvmlDeviceGetMemoryInfo(handle: Handle, version: int | None = None) -> Memory:
    _hang_during("hang")
    gpus = _gpus()
    if gpus.has_fault("crash"):
        os.abort()
    gpu = _reach(handle)
    _fail_during("unified", _NOT_SUPPORTED)
    if not handle.is_instance:
        _fail_during("mig", _NO_PERMISSION)
    if version:
        _fail_during("old-driver", _FUNCTION_NOT_FOUND)
    card = gpus.cards[gpu]
    return Memory(card.total + card.reserved, card.reserved if version else 0, gpus.free(gpu))


def _process_list(*kinds: str, newest: bool = True) -> Callable[[Handle], list[ProcessInfo]]:
    def call(handle: Handle) -> list[ProcessInfo]:
        gpus = _gpus()
        if newest and gpus.has_fault("old-driver"):
            raise NVMLLibraryMismatchError("Unversioned function called and the pyNVML version does not match")
        offset = _FOREIGN_PID_OFFSET if gpus.has_fault("foreign-pids") else 0
        sized = not gpus.has_fault("no-process-memory")
        holdings = (holding for holding in gpus.holdings(_reach(handle)) if holding.kind in kinds)
        return [ProcessInfo(holding.pid + offset, holding.bytes if sized else None) for holding in holdings]

    return call


nvmlDeviceGetComputeRunningProcesses = _process_list("compute", "both")
nvmlDeviceGetComputeRunningProcesses_v2 = _process_list("compute", "both", newest=False)
nvmlDeviceGetGraphicsRunningProcesses = _process_list("graphics", "both")
nvmlDeviceGetGraphicsRunningProcesses_v2 = _process_list("graphics", "both", newest=False)
nvmlDeviceGetMPSComputeRunningProcesses = _process_list("mps")

_hang_during("hang-on-load")
