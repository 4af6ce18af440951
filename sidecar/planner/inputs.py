"""All that a plan depends on."""

from collections.abc import Sequence

from msgspec import Struct

from sidecar.core.launches import Launch
from sidecar.core.plans import Plan
from sidecar.core.probes import ProbeResult, Tuning
from sidecar.core.readings import HeldGpu, Snapshot
from sidecar.core.records import LaunchRecord
from sidecar.core.settings import ModelSettings
from sidecar.engines.base import Engine
from sidecar.engines.registry import engine_for


class PlanInputs(Struct, kw_only=True):
    model: str
    launch: Launch
    snapshot: Snapshot  # the cards as the engine will find them
    settings: ModelSettings
    probe: ProbeResult | None = None
    tuning: Tuning | None = None
    setup: dict[str, str] = {}
    history: list[LaunchRecord] = []  # newest first
    # Bytes by GPU that models which may run beside this one have yet to take; None if that is not known.
    beside: dict[int, int] | None = {}
    guard_obstacle: str | None = None  # why the guard's files cannot be put in place

    @property
    def engine(self) -> Engine:
        return engine_for(self.launch.engine)

    @property
    def gpus(self) -> list[HeldGpu]:
        """The launch's cards, in rank order."""
        by_index = {gpu.index: gpu for gpu in self.snapshot.gpus}
        return [by_index[index] for index in dict.fromkeys(self.launch.gpus or ()) if index in by_index]

    def alike(self, parts: Sequence[str] | None = None) -> list[tuple[LaunchRecord, Plan]]:
        """Earlier launches, newest first, that agree with this one in those parts of the set-up, or in all."""
        return [
            (record, record.plan)
            for record in self.history
            if record.plan and all(record.setup.get(part) == self.setup.get(part) for part in parts or self.setup)
        ]
