"""The llama-swap that started the wrapper, and whether it is trying to stop this launch."""

import os
import zlib
from functools import cached_property, partial
from typing import TYPE_CHECKING

from msgspec import structs

from sidecar import __version__
from sidecar.core.clock import uptime
from sidecar.core.errors import InputError
from sidecar.core.invocation import Invocation, reaped_by
from sidecar.core.readings import ProcessId, Snapshot
from sidecar.core.records import LaunchRecord
from sidecar.core.settings import Settings
from sidecar.host import processes
from sidecar.launch.shape import Installations
from sidecar.launch.shapes import describe
from sidecar.state.store import Store, unless_broken
from sidecar.survey.fingerprint import entry_env
from sidecar.survey.inputs import ResolvedCommand, resolve_command, written_mode
from sidecar.survey.local_http import swap_states
from sidecar.survey.swap_lookup import RunningSwap, locate_config, parent_swap
from sidecar.swap.wrapping import unwrap

if TYPE_CHECKING:
    from sidecar.survey.neighbours import Neighbours
    from sidecar.swap.config import Entry, SwapConfig

_KILLED_WITHIN = 5.5  # seconds from a `cmdStop` to llama-swap's kill
_LONGEST_HOLD = 35.0  # a model that needs no health check counts as ready, and is given longer to stop
_SIZING_SECONDS = 8.0  # for all other entries; later ones count as they were last watched
_QUICK = 0.3  # the age, in seconds, up to which a launch has not waited for anything


class ParentSwap:
    """Each part is looked up only when a launch needs it."""

    def __init__(self, named_config: str | None, settings: Settings) -> None:
        self._named_config = named_config
        self._settings = settings
        self._installations: Installations = {}

    @cached_property
    def process(self) -> RunningSwap | None:
        return parent_swap()

    @cached_property
    def config(self) -> "SwapConfig | None":
        """None where there is none, or it is broken: llama-swap may well be running on an earlier one."""
        try:
            if not (source := locate_config(self._named_config, self._settings)):
                return None
            from sidecar.swap.config import load_config

            return load_config(source, (self.process and self.process.env) or os.environ)
        except InputError:
            return None

    def neighbours(self, resolved: ResolvedCommand, host: Snapshot, store: Store) -> "Neighbours | None":
        """None for a model that runs alone. That answer is kept, so that its next launch need not parse the config."""
        key, stamp = f"alone:{resolved.model}", self._config_stamp(resolved.command.argv)
        if stamp is None or unless_broken(lambda: store.cached(key, int)) == stamp:
            return None
        if config := self.config:
            from sidecar.survey.neighbours import Neighbours

            resolve = partial(self._resolve_other, config, resolved, host, store, uptime() + _SIZING_SECONDS)
            neighbours = Neighbours(config, resolve, self._settings, store, host, self.process)
            if neighbours.bear_on(resolved):
                return neighbours
        unless_broken(lambda: store.remember(key, stamp))
        return None

    def _config_stamp(self, argv: list[str]) -> int | None:
        """Changes with the config's files and the variables that they may use. None if there is no config."""
        try:
            if not (source := locate_config(self._named_config, self._settings, search=False)):
                return None
            files = [(info.st_ino, info.st_size, info.st_ctime_ns) for info in map(os.stat, source.files())]
        except (InputError, OSError):
            return None
        env = (self.process and self.process.env) or os.environ
        return zlib.crc32(ascii((__version__, files, sorted(env.items()), argv)).encode())

    def _resolve_other(
        self, config: "SwapConfig", own: ResolvedCommand, host: Snapshot, store: Store, deadline: float, model: str
    ) -> ResolvedCommand:
        """Another entry, as the llama-swap that started this one would start it."""
        entry, inherited = config.models[model], self.process and self.process.env
        if not inherited:
            set_by_entry = entry_env(config.models[own.model].env if own.model in config.models else ())
            inherited = {name: value for name, value in own.command.env.items() if name not in set_by_entry}
        command = structs.replace(own.command, argv=unwrap(entry.argv).argv, env=inherited | entry_env(entry.env))
        if uptime() > deadline:  # a container client may hang, and is asked about each of them
            settings = self._settings.for_model(model)
            return ResolvedCommand(model=model, command=command, settings=settings, launch=describe(command, settings))
        mode, found = written_mode(entry.argv), self._installations
        return resolve_command(model, command, self._settings, mode, host, store, may_run=False, installations=found)

    def entry(self, model: str) -> "Entry | None":
        return self.config.models.get(model) if self.config else None

    def url_of(self, record: LaunchRecord) -> str | None:
        if record.url:
            return record.url
        entry = self.entry(record.model)
        return entry.proxy if entry else None

    def states(self) -> dict[str, str] | None:
        if not self.process:
            return None
        return swap_states(self.process.url, next(iter(self.config.api_keys), None) if self.config else None)


class StopDetector:
    """A `cmdStop` sends no signal. Its sign is that llama-swap has run another child, and the kill follows later."""

    def __init__(self, swap: ParentSwap, leader: ProcessId, invocation: Invocation) -> None:
        self._swap = swap
        self._leader = leader
        is_parent = swap.process is not None and swap.process.pid == invocation.parent
        self._reaped = invocation.reaped_by_parent if is_parent else self._reaped_so_far()
        self._reaped_at: float | None = None

    def note(self) -> None:
        """Notes whether llama-swap has reaped a child. The hold counts from here, so call it often."""
        if (reaped := self._reaped_so_far()) != self._reaped:
            self._reaped, self._reaped_at = reaped, uptime()

    def seconds_to_hold(self, model: str) -> float:
        if not self._swap.process:
            return 0.0
        # A quick launch with no sign of a stop is spared reading the config.
        if uptime() - self._leader.start < _QUICK and not self._newer_siblings():
            self.note()
            if self._reaped_at is None:
                return 0.0
        entry = self._swap.entry(model)
        if not entry or not entry.stop_command:
            return 0.0
        if (self._swap.states() or {}).get(model) == "stopping":
            return _LONGEST_HOLD
        if self._is_running(entry.stop_command):
            return _KILLED_WITHIN
        self.note()
        return 0.0 if self._reaped_at is None else max(0.0, self._reaped_at + _KILLED_WITHIN - uptime())

    def _reaped_so_far(self) -> bytes | None:
        return reaped_by(self._swap.process.pid) if self._swap.process else None

    def _is_running(self, stop_command: str) -> bool:
        from sidecar.swap.splitting import split_command

        # A script's command line starts with its interpreter, so only the arguments are compared.
        words = split_command(stop_command.replace("${PID}", str(self._leader.pid)))
        lines = map(processes.command_line, self._newer_siblings())
        return any(words and line and line[len(line) - len(words) + 1 :] == words[1:] for line in lines)

    def _newer_siblings(self) -> list[int]:
        """llama-swap's other children, of those that began no earlier than this launch."""
        swap, leader = self._swap.process, self._leader
        pids = processes.all_pids()
        if uptime() - leader.start < _QUICK:  # too soon for PIDs to have started over, so older ones are skipped
            pids = [pid for pid in pids if pid > leader.pid]
        found = map(processes.read_process, pids)
        newer = (each for each in found if each and each.id != leader and each.id.start >= leader.start)
        return [each.id.pid for each in newer if swap and [parent.pid for parent in each.ancestors[:1]] == [swap.pid]]
