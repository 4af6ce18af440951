"""One reading with its holders named: the input of each step of the watcher."""

from sidecar.core.probes import PROBE_NAME
from sidecar.core.readings import HeldGpu, Holder, Reading, size_of
from sidecar.occupancy.holders import Occupancy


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
        """A probe's memory counts as free, since a probe lasts only seconds.

        NVML gives free memory and the processes in two calls. Where they disagree, the lower free figure is used.
        """
        return max(0, min(gpu.free, gpu.total - size_of(gpu.holders))) + self._probes.get(gpu.index, 0)
