"""The errors and the time limit of a probe, and the checks that keep it from harming a launch."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sidecar.core.clock import boot_id, uptime
from sidecar.core.launches import Launch
from sidecar.core.paths import writable_by_others
from sidecar.core.readings import CLEAN_BELOW, Gpu, Snapshot
from sidecar.core.records import LaunchRecord
from sidecar.core.units import MIB, size_text
from sidecar.engines.registry import engine_for
from sidecar.host.processes import is_alive, read_process
from sidecar.probe.layout import Layout
from sidecar.state.store import Store, unless_broken


class ProbeError(Exception):
    """The probe cannot run, or went wrong. This is remembered."""


class AllReduceError(ProbeError):
    """An all-reduce hung or gave a wrong result, as happens where P2P is broken."""


class NotNowError(Exception):
    """The probe was cancelled or would be unsafe. That says nothing of the next try."""


@dataclass(frozen=True)
class TimeLimit:
    """A probe's deadline, and whether it has been cancelled."""

    deadline: float  # on the monotonic clock
    cancelled: Callable[[], bool]

    def left(self) -> float:
        return self.deadline - time.monotonic()

    def check(self, doing: str) -> None:
        if self.cancelled():
            raise NotNowError("the probe was cancelled")
        if self.left() <= 0:
            raise ProbeError(f"the time limit passed while {doing}")


# Upper estimates. On an H100 a context takes 526 MiB, and a rank with NCCL 934; NVLink adds some hundreds.
CONTEXT_NEED = 768 * MIB
NCCL_NEED = 1024 * MIB
SPARE = 1024 * MIB  # stays free for whoever else is on the card, since a serving engine grows under load

# How long a launch that shows no GPU memory still counts as starting. An unknown program may never take any.
ENGINE_GRACE_SECONDS = 900.0
OTHER_GRACE_SECONDS = 30.0


def unsafe_because(launch: Launch, snapshot: Snapshot) -> str | None:
    """Why the holders of the launch's cards rule out a probe now."""
    ranks = launch.gpus or []
    for gpu in snapshot.gpus:
        for holder in gpu.holders:
            if gpu.index in ranks and holder.kind == "starting":
                return f"{holder.model or holder.name} is starting on GPU{gpu.index}"
    return lack_of_memory(ranks, snapshot.gpus)


def untrusted_library(layout: Layout) -> str | None:
    """Why this user must not load what the model names. A launch itself is about to load it anyway."""
    if layout.container:
        return None
    loaded = ("LD_PRELOAD", "LD_AUDIT", "LD_LIBRARY_PATH")
    lists = [
        value for name, value in layout.env.items() if name in loaded or (name[:5], name[-7:]) == ("NCCL_", "_PLUGIN")
    ]
    paths = [path for value in lists for part in value.split(":") for path in (part, *part.split())]
    for path in (*paths, layout.nccl_library):
        if "/" in path and (part := writable_by_others(path)):
            return f"the probe would load {path}, and another user can write to {part}; run it as llama-swap's user"
    return None


def lack_of_memory(ranks: Sequence[int], gpus: Sequence[Gpu]) -> str | None:
    """`ranks` has each rank's card."""
    for gpu in gpus:
        if gpu.index not in ranks or gpu.error:
            continue
        need = ranks.count(gpu.index) * (CONTEXT_NEED + (NCCL_NEED if len(ranks) > 1 else 0))
        need += SPARE if gpu.total - gpu.free >= CLEAN_BELOW else 0
        if gpu.free < need:
            return f"GPU{gpu.index} has {size_text(gpu.free)} free, and a safe probe needs {size_text(need)}"
    return None


def launch_under_way(launch: Launch, snapshot: Snapshot, store: Store, *, for_launch: bool) -> str | None:
    """Names a launch on these cards that no holder shows yet.

    A launch's own probe ignores those that still wait: on its cards, they wait for it.
    """
    holding = {holder.launch for gpu in snapshot.gpus for holder in gpu.holders}
    this = read_process(os.getpid()) if for_launch else None
    own = {this.id, *this.ancestors} if this else set()
    for record in unless_broken(store.open_launches) or []:
        elsewhere = record.gpus is not None and set(record.gpus).isdisjoint(launch.gpus or [])
        if elsewhere or record.id in holding or record.leader in own:
            continue
        if record.boot == boot_id() and is_alive(record.leader) and _is_starting(record, for_launch):
            return f"{record.model} is starting"
    return None


def _is_starting(record: LaunchRecord, for_launch: bool) -> bool:
    if record.launched is None:
        return not for_launch
    grace = ENGINE_GRACE_SECONDS if engine_for(record.engine).starts_slowly else OTHER_GRACE_SECONDS
    return record.seen.ready_after is None and uptime() - record.launched < grace
