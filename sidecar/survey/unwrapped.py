"""Finds the models that run without the wrapper, and makes launch records for them.

The daemon keeps these records. A command makes them afresh, with IDs below zero, and stores nothing.
"""

import os
from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise
from urllib.parse import urlsplit

from sidecar.core.launches import Command
from sidecar.core.readings import Process, Reading
from sidecar.core.records import LaunchRecord, Member
from sidecar.core.secrets import mask_argv, mask_text
from sidecar.core.settings import Settings
from sidecar.engines.registry import find_engine
from sidecar.host.process_table import ProcessTable
from sidecar.launch.shapes import describe
from sidecar.occupancy.holders import owner_of
from sidecar.survey.fingerprint import affects_launch, entry_env
from sidecar.swap.config import Entry
from sidecar.swap.wrapping import unwrap

_LOCAL_HOSTS = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


class Matcher:
    """Tells which entry of llama-swap's config a process belongs to. `active` are the models that llama-swap runs."""

    def __init__(
        self, table: ProcessTable, entries: Mapping[str, Entry], settings: Settings, swap_pid: int | None
    ) -> None:
        self.entries = entries
        self.swap_pid = swap_pid
        self._table = table
        self._settings = settings
        self._commands = {model: unwrap(entry.argv).argv for model, entry in entries.items()}
        self._ports = {model: port for model, entry in entries.items() if (port := _local_port(entry))}

    def model_of(self, process: Process, active: Collection[str]) -> str | None:
        """By its command, else by the port that it names, else by the port on which it listens."""
        argv = self._table.command(process.id.pid).argv
        if not argv or unwrap(argv).wrapped:
            return None
        named = {after for before, after in pairwise(argv) if before == "--port"}
        named |= {word.removeprefix("--port=") for word in argv if word.startswith("--port=")}
        return (
            _only(_run_by(argv, self._commands), active)
            or _only([model for model, port in self._ports.items() if str(port) in named], active)
            or self._listening_for(process, active)
        )

    def launch_of(self, process: Process, active: Collection[str], missing: list[str]) -> tuple[str, Process] | None:
        """The model and the leader: the topmost process that runs an entry's command, or else llama-swap's child.

        A child that matches no entry is the one active model that is still `missing`, if there is just one.
        """
        leader, model = None, None
        for relative in self.lineage(process):
            if named := self.model_of(relative, active):
                leader, model = relative, named
            if relative.ancestors and relative.ancestors[0].pid == self.swap_pid:
                leader, model = relative, model or (missing[0] if len(missing) == 1 else None)
                break
        return (model, leader) if model and leader else None

    def lineage(self, process: Process) -> Iterator[Process]:
        yield process
        for ancestor in process.ancestors:
            if (above := self._table.process(ancestor.pid)) and above.id == ancestor:
                yield above

    def record(self, model: str, leader: Process, reading: Reading) -> LaunchRecord | None:
        """None if the process has ended and the config no longer has the model."""
        command, entry = self._table.command(leader.id.pid), self.entries.get(model)
        argv = unwrap(entry.argv).argv if entry else command.argv
        if not argv:
            return None
        launch = describe(Command(argv=argv, env=command.env, cwd=command.cwd), self._settings.for_model(model))
        url = launch.url or (entry.proxy if entry else None)
        return LaunchRecord(
            model=model,
            time=reading.time - (reading.uptime - leader.id.start),
            boot=self._table.boot(),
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
            sleep_mode=launch.args.sleep_mode,
            container=launch.container,
        )

    def _listening_for(self, process: Process, active: Collection[str]) -> str | None:
        """Any program may listen on a stopped model's port, so only active models count."""
        ports = {model: self._ports[model] for model in active if model in self._ports}
        if not ports or process.container:  # a container has ports of its own
            return None
        listening = self._table.listening_ports(process.id.pid)
        return _only([model for model, port in ports.items() if port in listening], active)


def _only(models: list[str], active: Collection[str]) -> str | None:
    """Entries can share a command, and often share a port."""
    if len(models) > 1:
        models = [model for model in models if model in active]
    return models[0] if len(models) == 1 else None


def _run_by(argv: list[str], commands: Mapping[str, list[str]]) -> list[str]:
    """The models whose command this is, with or without a script's interpreter, or the engine inside whose command."""
    engine = find_engine(argv)
    own = argv[engine[1] :] if engine else []

    def is_run(wanted: list[str]) -> bool:
        if own and wanted[-len(own) :] == own:
            return True
        program, *arguments = argv[-len(wanted) :]
        is_alike = arguments == wanted[1:] and len(argv) <= len(wanted) + 2
        return is_alike and os.path.basename(program) == os.path.basename(wanted[0])

    return [model for model, wanted in commands.items() if argv and wanted and is_run(wanted)]


def _runs(argv: list[str], entry: Entry) -> bool:
    return bool(_run_by(argv, {entry.id: unwrap(entry.argv).argv}))


def runs_entry_as_written(record: LaunchRecord, entry: Entry, table: ProcessTable) -> bool:
    """False if the entry has been edited since the launch. What a script started is not compared with the script."""
    command = table.command(record.leader.pid)
    variables = {name: value for name, value in entry_env(entry.env).items() if affects_launch(name)}
    is_hidden = record.launcher in ("script", "other")
    # Another user's environment cannot be read, and a prefix such as `env` may have replaced a variable.
    has_env = not command.env or all(
        command.env.get(name) == value or any(word.startswith(f"{name}=") for word in entry.argv)
        for name, value in variables.items()
    )
    return is_hidden or (has_env and _runs(command.argv, entry))


def _local_port(entry: Entry) -> int | None:
    try:
        proxy = urlsplit(entry.proxy)
        return proxy.port if proxy.hostname in _LOCAL_HOSTS else None
    except ValueError:
        return None


class Finder:
    """One search of the host, for a command. It adds to `records`, which are the open launches of this boot."""

    def __init__(
        self, matcher: Matcher, table: ProcessTable, reading: Reading, records: list[LaunchRecord], active: list[str]
    ) -> None:
        self._matcher, self._table, self._reading, self._records = matcher, table, reading, records
        self._active = active

    def add_launches(self) -> None:
        matcher = self._matcher
        children = self._table.children(matcher.swap_pid) if matcher.swap_pid else []
        for child in children:
            if not owner_of(child, self._records) and (model := matcher.model_of(child, self._active)):
                self._add(model, child)
        # Matches come first, so that the second round has fewer models to choose from.
        for may_guess in (False, True):
            for process in (*self._reading.processes.values(), *children * may_guess):
                if not owner_of(process, self._records):
                    self._add_launch_of(process, self.missing() if may_guess else [])

    def add_hidden_containers(self, start_seconds: float) -> None:
        """An engine's container that nothing names goes to the script that last began before it and holds nothing."""
        for process in self._reading.processes.values():
            if not process.container or owner_of(process, self._records):
                continue
            inside = [each for each in self._matcher.lineage(process) if each.container == process.container]
            if not any(find_engine(self._table.command(each.id.pid).argv) for each in inside):
                continue
            scripts = [
                record
                for record in self._records
                if record.model in self._active and record.launcher in ("script", "other") and not self._holds(record)
                if record.gpus != [] and 0 <= inside[-1].id.start - record.began <= start_seconds
            ]
            if scripts:
                max(scripts, key=lambda record: record.began).seen.containers.append(process.container)

    def missing(self) -> list[str]:
        return [model for model in self._active if not self._running(model)]

    def _add_launch_of(self, process: Process, missing: list[str]) -> None:
        if not (found := self._matcher.launch_of(process, self._active, missing)):
            return
        model, leader = found
        if not (running := self._running(model)):
            if model in self._active or self._is_surely(model, leader):
                self._add(model, leader)
        elif process.container and not self._holds(running):
            running.seen.containers.append(process.container)
        elif not self._holds(running):  # the command only asked a service to start the engine
            running.seen.members.append(Member(leader.id, leader.name))

    def _is_surely(self, model: str, leader: Process) -> bool:
        """Without llama-swap's word, a port alone is not enough: 8000 is every vLLM's."""
        if any(ancestor.pid == self._matcher.swap_pid for ancestor in leader.ancestors):
            return True
        return _runs(self._table.command(leader.id.pid).argv, self._matcher.entries[model])

    def _add(self, model: str, leader: Process) -> None:
        if not self._running(model) and (record := self._matcher.record(model, leader, self._reading)):
            record.id = -1 - len(self._records)
            self._records.append(record)

    def _running(self, model: str) -> LaunchRecord | None:
        records = (record for record in reversed(self._records) if record.model == model)
        return next((record for record in records if self._table.is_alive(record.leader)), None)

    def _holds(self, record: LaunchRecord) -> bool:
        return any(owner_of(process, self._records) is record for process in self._reading.processes.values())
