"""Looks for models that run without the wrapper, and has them followed like any other launch."""

from collections.abc import Mapping, Sequence

from sidecar.core.readings import Process, ProcessId, Reading
from sidecar.core.settings import Settings
from sidecar.occupancy.holders import owner_of
from sidecar.survey.unwrapped import Matcher
from sidecar.swap.config import SwapConfig
from sidecar.watch.outcome import ACTIVE
from sidecar.watch.processes import System
from sidecar.watch.tracked import TrackedLaunches

YOUNGEST_CHILD = 2.0  # seconds; a younger one may be a wrapper that has yet to write its record
LOOK_SECONDS = (2.0, 4.0, 30.0)  # between looks while a model that llama-swap runs has not been found


class Adopter:
    def __init__(self, system: System, tracked: TrackedLaunches) -> None:
        self.matcher = Matcher(system, {}, Settings(), None)
        self._system = system
        self._tracked = tracked
        self._examined: set[ProcessId] = set()
        self._looks = 0
        self._next_look = 0.0

    def configure(self, settings: Settings, config: SwapConfig | None) -> None:
        self.matcher = Matcher(self._system, config.models if config else {}, settings, self.matcher.swap_pid)
        self.look_again()

    def look_again(self) -> None:
        self._examined, self._looks, self._next_look = set(), 0, 0.0

    def step(self, reading: Reading, states: Mapping[str, str] | None) -> None:
        users = {process.id for process in reading.processes.values()}
        new = [process for process in reading.processes.values() if process.id not in self._examined]
        self._examined = users
        if new and self._unowned(new):
            self._tracked.reload()  # in case a wrapper's wake-up was missed
            for process in new:
                if self._unowned([process]):
                    self._adopt_user(process, reading, states)
        if self.matcher.swap_pid and reading.uptime >= self._next_look:
            self._next_look = reading.uptime + LOOK_SECONDS[min(self._looks, len(LOOK_SECONDS) - 1)]
            self._looks += 1
            if states is None or self._missing(states):
                self._adopt_children(self.matcher.swap_pid, reading, states)

    def _unowned(self, processes: Sequence[Process]) -> list[Process]:
        records = self._tracked.records()
        return [process for process in processes if not owner_of(process, records)]

    def _missing(self, states: Mapping[str, str] | None) -> list[str]:
        """The models that llama-swap runs and that have no tracker."""
        return [model for model in _active(states) if not self._tracked.running(model)]

    def _adopt_children(self, swap: int, reading: Reading, states: Mapping[str, str] | None) -> None:
        children = [child for child in self._system.children(swap) if reading.uptime - child.id.start >= YOUNGEST_CHILD]
        if self._unowned(children):
            self._tracked.reload()
        for child in self._unowned(children):
            if model := self.matcher.model_of(child, _active(states)):
                self._adopt(model, child, reading)

    def _adopt_user(self, process: Process, reading: Reading, states: Mapping[str, str] | None) -> None:
        if not (found := self.matcher.launch_of(process, _active(states), self._missing(states))):
            return
        if not (running := self._tracked.running(found[0])):
            self._adopt(*found, reading)
        elif process.container and running.needs_containers:
            self._tracked.found_containers(running.record.id, [process.container])

    def _adopt(self, model: str, leader: Process, reading: Reading) -> None:
        if not self._tracked.running(model) and (record := self.matcher.record(model, leader, reading)):
            self._tracked.adopt(record)


def _active(states: Mapping[str, str] | None) -> list[str]:
    return [model for model, state in (states or {}).items() if state in ACTIVE]
