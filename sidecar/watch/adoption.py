"""Finds models that run without the wrapper, and makes records for them."""

import os
from collections.abc import Iterator, Mapping, Sequence
from urllib.parse import urlsplit

from sidecar.core.launches import Command
from sidecar.core.readings import Process, ProcessId, Reading
from sidecar.core.records import LaunchRecord
from sidecar.core.secrets import mask_argv, mask_text
from sidecar.core.settings import Settings
from sidecar.engines.registry import find_engine
from sidecar.launch.shapes import describe
from sidecar.occupancy.holders import owner_of
from sidecar.swap.config import Entry, SwapConfig
from sidecar.swap.wrapping import unwrap
from sidecar.watch.outcome import ACTIVE
from sidecar.watch.processes import System
from sidecar.watch.tracked import TrackedLaunches

YOUNGEST_CHILD = 2.0  # seconds; a younger one may be a wrapper that has yet to write its record
LOOK_SECONDS = (2.0, 4.0, 30.0)  # between looks while a model that llama-swap runs has not been found
_LOCAL_HOSTS = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


class Adopter:
    def __init__(self, system: System, tracked: TrackedLaunches) -> None:
        self.swap_pid: int | None = None
        self._system = system
        self._tracked = tracked
        self._settings = Settings()
        self._entries: Mapping[str, Entry] = {}
        self._examined: set[ProcessId] = set()
        self._looks = 0
        self._next_look = 0.0

    def configure(self, settings: Settings, config: SwapConfig | None) -> None:
        self._settings, self._entries = settings, config.models if config else {}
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
        if self.swap_pid and reading.uptime >= self._next_look:
            self._next_look = reading.uptime + LOOK_SECONDS[min(self._looks, len(LOOK_SECONDS) - 1)]
            self._looks += 1
            if states is None or self._missing(states):
                self._adopt_children(self.swap_pid, reading, states)

    def _unowned(self, processes: Sequence[Process]) -> list[Process]:
        records = self._tracked.records()
        return [process for process in processes if not owner_of(process, records)]

    def _missing(self, states: Mapping[str, str] | None) -> list[str]:
        """The models that llama-swap runs and that have no tracker."""
        active = (model for model, state in (states or {}).items() if state in ACTIVE)
        return [model for model in active if not self._tracked.running(model)]

    def _adopt_children(self, swap: int, reading: Reading, states: Mapping[str, str] | None) -> None:
        children = [child for child in self._system.children(swap) if reading.uptime - child.id.start >= YOUNGEST_CHILD]
        if self._unowned(children):
            self._tracked.reload()
        for child in self._unowned(children):
            if model := self._model_of(self._system.command(child.id.pid).argv, states):
                self._adopt(model, child, reading)

    def _adopt_user(self, process: Process, reading: Reading, states: Mapping[str, str] | None) -> None:
        """The topmost process that runs an entry's command leads the launch, or else llama-swap's child does."""
        leader, model = None, None
        for relative in self._lineage(process):
            if named := self._model_of(self._system.command(relative.id.pid).argv, states):
                leader, model = relative, named
            if relative.ancestors and relative.ancestors[0].pid == self.swap_pid:
                missing = self._missing(states)
                leader, model = relative, model or (missing[0] if len(missing) == 1 else None)
                break
        if not leader or not model:
            return
        running = self._tracked.running(model)
        if not running:
            self._adopt(model, leader, reading)
        elif process.container and running.needs_containers:
            self._tracked.found_containers(running.record.id, [process.container])

    def _lineage(self, process: Process) -> Iterator[Process]:
        yield process
        for ancestor in process.ancestors:
            if (above := self._system.process(ancestor.pid)) and above.id == ancestor:
                yield above

    def _model_of(self, argv: list[str], states: Mapping[str, str] | None) -> str | None:
        if not argv or unwrap(argv).wrapped:
            return None
        for matches in (_runs_command, _has_port):
            models = [model for model, entry in self._entries.items() if matches(argv, entry)]
            if len(models) > 1:  # entries can share a command, and often share a port
                models = [model for model in models if (states or {}).get(model) in ACTIVE]
            if len(models) == 1:
                return models[0]
        return None

    def _adopt(self, model: str, leader: Process, reading: Reading) -> None:
        if self._tracked.running(model):
            return
        command, entry = self._system.command(leader.id.pid), self._entries.get(model)
        argv = unwrap(entry.argv).argv if entry else command.argv
        if not argv:
            return
        launch = describe(Command(argv=argv, env=command.env, cwd=command.cwd), self._settings.for_model(model))
        url = launch.url or (entry.proxy if entry else None)
        self._tracked.adopt(
            LaunchRecord(
                model=model,
                time=reading.time - (reading.uptime - leader.id.start),
                boot=self._system.boot(),
                began=leader.id.start,
                launched=leader.id.start,
                leader=leader.id,
                group=leader.group if leader.group == leader.id.pid else None,
                wrapped=False,
                engine=launch.engine,
                launcher=launch.launcher,
                argv=mask_argv(argv),
                url=url and mask_text(url),
                wakes=launch.wakes,
                container=launch.container,
            )
        )


def _runs_command(argv: list[str], entry: Entry) -> bool:
    """True for the entry's command, with or without a script's interpreter, and for the engine inside it."""
    wanted = unwrap(entry.argv).argv
    if not wanted:
        return False
    program, *arguments = argv[-len(wanted) :]
    if (
        arguments == wanted[1:]
        and os.path.basename(program) == os.path.basename(wanted[0])
        and len(argv) <= len(wanted) + 2
    ):
        return True
    engine = find_engine(argv)
    own = argv[engine[1] :] if engine else []
    return bool(own) and wanted[-len(own) :] == own


def _has_port(argv: list[str], entry: Entry) -> bool:
    try:
        proxy = urlsplit(entry.proxy)
        port = str(proxy.port)
    except ValueError:
        return False
    named = f"--port={port}" in argv or any(argv[at : at + 2] == ["--port", port] for at in range(len(argv)))
    return named and proxy.hostname in _LOCAL_HOSTS
