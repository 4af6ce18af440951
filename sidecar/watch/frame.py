"""One reading with its holders named: what every part of the watcher sees in a step."""

from collections.abc import Mapping

from sidecar.core.probes import PROBE_NAME
from sidecar.core.readings import HeldGpu, Holder, Reading
from sidecar.occupancy.holders import Occupancy

ACTIVE = ("starting", "ready")


class SwapView:
    """States are by model and lag a little, so a launch takes no stop to heart until it has been shown as running."""

    def __init__(self, model: str) -> None:
        self.state: str | None = None
        self.has_run = False
        self.stop_asked: float | None = None  # uptime
        self.dropped_out = False
        self.gave_way = False  # another model was starting as this one stopped
        self._model = model

    def update(self, states: Mapping[str, str] | None, now: float, *, is_alive: bool, is_ready: bool) -> None:
        before, self.state = self.state, None if states is None else states.get(self._model, "stopped")
        if states is None or self.state == before:
            return
        if self.state in ACTIVE:
            self.has_run = True
            if is_alive and (self.state == "ready" or not is_ready):
                self.stop_asked, self.gave_way = None, False
            return
        if not self.has_run:
            return
        self.gave_way = "starting" in states.values()
        if is_alive or self.state != "stopped":  # a reload shows every model as stopped before it stops them
            self.ask_to_stop(now)
        else:
            self.dropped_out = before == "ready" and not self.gave_way

    def ask_to_stop(self, now: float) -> None:
        if self.stop_asked is None:
            self.stop_asked = now


class Frame:
    def __init__(self, reading: Reading, occupancy: Occupancy) -> None:
        self.reading = reading
        self.now = reading.uptime
        self.snapshot = occupancy.snapshot
        self.phases = {tenant.record.id: tenant.phase for tenant in occupancy.tenants}
        self.gpus = {gpu.index: gpu for gpu in occupancy.snapshot.gpus if not gpu.error}
        self.outsiders: list[tuple[int, Holder]] = []
        self._held: dict[int, dict[int, list[Holder]]] = {}
        self._probes: dict[int, int] = {}
        for gpu in self.gpus.values():
            for holder in gpu.holders:
                if holder.name == PROBE_NAME:
                    self._probes[gpu.index] = self._probes.get(gpu.index, 0) + (holder.bytes or 0)
                elif holder.pid is not None and holder.launch is not None:
                    self._held.setdefault(holder.launch, {}).setdefault(gpu.index, []).append(holder)
                elif holder.pid is not None:
                    self.outsiders.append((gpu.index, holder))

    def held_by(self, launch: int) -> dict[int, list[Holder]]:
        """The launch's processes by GPU, largest first. A probe is not one of them."""
        return self._held.get(launch, {})

    def free(self, gpu: HeldGpu) -> int:
        """A probe's memory counts as free, since it passes.

        NVML is asked for the free figure and for the processes in turn, so the fuller of the two answers stands.
        """
        return max(0, min(gpu.free, gpu.total - size_of(gpu.holders))) + self._probes.get(gpu.index, 0)


def size_of(holders: list[Holder]) -> int:
    return sum(holder.bytes or 0 for holder in holders)
