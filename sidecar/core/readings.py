"""What the host looks like at one moment. Sizes are bytes, and GPUs are NVML indexes."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from sidecar.core.units import MIB

SNAPSHOT_FORMAT = 1
CLEAN_BELOW = 64 * MIB  # a card on which others hold less counts as empty
SMALLEST_IDLE = 64 * MIB  # less than this is not shown as idle
WORTH_MOVING = 256 * MIB  # for less than this, nobody is advised to stop or move anything

HolderKind = Literal["desktop", "model", "starting", "sleeper", "leaving", "orphan", "other", "unattributed"]


class ProcessId(Struct, frozen=True):
    """PIDs are reused; the start tells two holders of one apart."""

    pid: int
    start: float  # uptime, in seconds


class Process(Struct, frozen=True):
    id: ProcessId
    name: str
    group: int = 0
    ancestors: tuple[ProcessId, ...] = ()  # parent first
    container: str | None = None  # the 64-digit ID in its cgroup


class GpuUse(Struct, frozen=True):
    """One process on one card."""

    pid: int
    bytes: int | None  # None: the driver has no figure
    graphics: bool = False


class Gpu(Struct, kw_only=True):
    index: int
    uuid: str
    name: str
    total: int  # CUDA's total: NVML's, less what the driver reserves
    free: int
    capability: tuple[int, int] | None = None
    unified: bool = False  # `total` and `free` are the host's RAM
    mig: bool = False
    error: str | None = None  # why the card could not be read; its sizes are then 0


class GpuReading(Gpu, kw_only=True):
    uses: list[GpuUse] = []


class Reading(Struct, kw_only=True):
    """The raw answer of NVML and /proc."""

    time: float
    uptime: float
    driver: str | None = None
    gpus: list[GpuReading] = []
    processes: dict[int, Process] = {}  # the users of any GPU that are visible from here
    wsl: bool = False
    foreign_pids: bool = False  # NVML's PIDs belong to another namespace, so `processes` is empty
    error: str | None = None  # why NVML could not be used at all


class Holder(Struct, kw_only=True):
    pid: int | None
    name: str
    bytes: int | None
    kind: HolderKind = "other"
    model: str | None = None
    launch: int | None = None


def size_of(holders: Iterable[Holder]) -> int:
    return sum(holder.bytes or 0 for holder in holders)


class HeldGpu(Gpu, kw_only=True):
    """A card and who holds its memory. The holders with a size add up to `total - free`."""

    holders: list[Holder] = []


class Snapshot(Struct, kw_only=True):
    """A reading with its holders named. `sidecar snapshot` saves it."""

    format: int = SNAPSHOT_FORMAT
    time: float = 0.0
    driver: str | None = None
    gpus: list[HeldGpu]
    wsl: bool = False
    foreign_pids: bool = False
    error: str | None = None


class RunningGpu(Struct, kw_only=True):
    index: int
    held: int  # without the strays
    strays: list[Holder] = []
    idle: int = 0  # unused here only because another of the model's cards is tighter
    idle_by_strays: int = 0  # the part of that which the model's strays cause

    @property
    def stray_bytes(self) -> int:
        return size_of(self.strays)


class Running(Struct, kw_only=True):
    """A model that is serving, as NVML and the engine's own /metrics show it now."""

    utilization: float | None = None
    kv_tokens: int | None = None
    context: int | None = None
    gpus: list[RunningGpu] = []
