"""Every GPU, its users and its links, read in this process. NVML may hang or crash; `isolated` guards against that."""

import os
import time
from functools import cache

from msgspec import Struct

from sidecar.core.clock import uptime
from sidecar.core.readings import GpuReading, GpuUse, Reading
from sidecar.host.nvml import MODULE_VARIABLE, NOT_SUPPORTED, Nvml, as_text, error_code, explain
from sidecar.host.processes import PidFilter, ProcessReader

_FACTS_SECONDS = 60  # MIG can be switched while we run
# The names that `nvidia-smi topo -m` uses.
_PATHS = {0: "BOARD", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}
_P2P_READ, _P2P_NVLINK = 0, 2  # the binding's constant for the first is a tuple by mistake
_P2P_OK = 0
_LEGEND = (
    "PIX: one PCIe switch; PXB: several; PHB: host bridge; NODE: one NUMA node; SYS: across nodes; NV: NVLink.\n"
    "+: the driver offers P2P, which does not show that transfers work."
)


class _Card(Struct):
    """The facts of a card that rarely change."""

    uuid: str = ""
    name: str = "unknown GPU"
    capability: tuple[int, int] | None = None
    mig: bool = False
    handle: object = None
    fresh_until: float = 0.0


@cache
def is_wsl() -> bool:
    return "microsoft" in os.uname().release.lower()


def _host_memory() -> tuple[int, int]:
    import psutil  # only cards with unified memory need it

    memory = psutil.virtual_memory()
    return memory.total, memory.available


class _HostReader:
    """Keeps NVML started, and its handles, between readings."""

    def __init__(self) -> None:
        self._nvml: Nvml | None = None
        self._driver: str | None = None
        self._cards: dict[int, _Card] = {}
        self._processes = ProcessReader()
        self._pid_filter: PidFilter | None = None

    def read(self) -> Reading:
        reading = Reading(time=time.time(), uptime=uptime(), wsl=is_wsl())
        was_started = self._nvml is not None
        try:
            self._fill(reading)
        except Exception as error:
            self._stop()
            if was_started:
                return self.read()  # handles do not outlast a reload of the driver
            reading.gpus, reading.error = [], explain(error)
        return reading

    def _start(self) -> Nvml:
        self._nvml = Nvml()
        version = self._nvml.optional("nvmlSystemGetDriverVersion")
        self._driver = as_text(version) if version else None
        return self._nvml

    def _stop(self) -> None:
        if self._nvml:
            self._nvml.optional("nvmlShutdown")
        self._nvml = self._pid_filter = None
        self._cards.clear()

    def _fill(self, reading: Reading) -> None:
        nvml = self._nvml or self._start()
        self._pid_filter = self._pid_filter or PidFilter()
        reading.driver = self._driver
        reading.gpus = self._read_cards(nvml)
        listed = _pids(reading.gpus)
        found = self._processes.read(sorted(listed))
        reading.processes = self._pid_filter.genuine(listed, found, lambda: _pids(self._read_cards(nvml)))
        reading.foreign_pids = self._pid_filter.foreign

    def _read_cards(self, nvml: Nvml) -> list[GpuReading]:
        count = max(nvml.calls.nvmlDeviceGetCount(), len(self._cards))  # a card that vanishes stays listed, as lost
        return [self._read_card(nvml, index) for index in range(count)]

    def _read_card(self, nvml: Nvml, index: int) -> GpuReading:
        card = self._cards.get(index) or self._cards.setdefault(index, _Card())
        problem = None
        try:
            if uptime() >= card.fresh_until:
                _refresh(nvml, card, index)
            total, free, unified, uses = _measure(nvml, card)
        except Exception as error:
            total, free, unified, uses = 0, 0, False, []
            problem, card.fresh_until = explain(error), 0.0
        return GpuReading(
            index=index,
            uuid=card.uuid,
            name=card.name,
            total=total,
            free=free,
            capability=card.capability,
            unified=unified,
            mig=card.mig,
            error=problem,
            uses=uses,
        )


def _pids(gpus: list[GpuReading]) -> set[int]:
    return {use.pid for gpu in gpus for use in gpu.uses}


def _refresh(nvml: Nvml, card: _Card, index: int) -> None:
    card.handle = handle = nvml.calls.nvmlDeviceGetHandleByIndex(index)
    card.uuid = as_text(nvml.calls.nvmlDeviceGetUUID(handle))
    card.name = as_text(nvml.optional("nvmlDeviceGetName", handle) or card.name)
    if capability := nvml.optional("nvmlDeviceGetCudaComputeCapability", handle):
        card.capability = (capability[0], capability[1])
    mode = nvml.optional("nvmlDeviceGetMigMode", handle)
    card.mig = bool(mode and mode[0])
    card.fresh_until = uptime() + _FACTS_SECONDS


def _measure(nvml: Nvml, card: _Card) -> tuple[int, int, bool, list[GpuUse]]:
    """Total, free, whether those are the host's RAM, and the users."""
    try:
        total, free = nvml.memory(card.handle)
    except Exception as error:
        if card.mig and (instances := _mig_instances(nvml, card)):  # the whole card answers only with privileges
            totals, frees = zip(*map(nvml.memory, instances), strict=True)
            return sum(totals), sum(frees), False, [use for instance in instances for use in nvml.uses(instance)]
        if card.mig or error_code(error) != NOT_SUPPORTED:
            raise
        return *_host_memory(), True, nvml.uses(card.handle)
    return total, free, False, nvml.uses(card.handle)


def _mig_instances(nvml: Nvml, card: _Card) -> list[object]:
    slots = range(nvml.optional("nvmlDeviceGetMaxMigDeviceCount", card.handle) or 0)
    handles = (nvml.optional("nvmlDeviceGetMigDeviceHandleByIndex", card.handle, slot) for slot in slots)
    return [handle for handle in handles if handle is not None]


@cache
def _reader_of(_pid: int, _module: str | None) -> _HostReader:
    """A forked child gets a reader of its own, and so does a stand-in for NVML."""
    return _HostReader()


def read_host() -> Reading:
    """Never raises: a fault is in `Reading.error`, or in the `error` of the card that has it."""
    return _reader_of(os.getpid(), os.environ.get(MODULE_VARIABLE)).read()


def _link(nvml: Nvml, one: object, other: object) -> str:
    if one is None or other is None:
        return "?"
    if nvml.optional("nvmlDeviceGetP2PStatus", one, other, _P2P_NVLINK) == _P2P_OK:
        return "NV+"
    path = _PATHS.get(nvml.optional("nvmlDeviceGetTopologyCommonAncestor", one, other), "?")
    return f"{path}+" if nvml.optional("nvmlDeviceGetP2PStatus", one, other, _P2P_READ) == _P2P_OK else path


def describe_links() -> str:
    """How the GPUs are connected, as a table. Empty with fewer than two GPUs, or without NVML."""
    try:
        nvml = Nvml()
        indexes = range(nvml.calls.nvmlDeviceGetCount())
    except Exception:
        return ""
    if len(indexes) < 2:
        return ""
    handles = [nvml.optional("nvmlDeviceGetHandleByIndex", index) for index in indexes]
    rows = [["", *(f"GPU{index}" for index in indexes)]]
    for row in indexes:
        links = ("X" if row == column else _link(nvml, handles[row], handles[column]) for column in indexes)
        rows.append([f"GPU{row}", *links])
    return "\n".join([*("".join(cell.ljust(7) for cell in cells).rstrip() for cells in rows), _LEGEND])
