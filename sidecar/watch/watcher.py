"""Follows launches and raises alerts. It never waits, uses no network, and takes its time from the readings.

The daemon's round: `observe` a reading, then act on `take_wants` and `take_alert_changes`. Everything else may be
called at any moment between two rounds. No method raises StateError: what cannot be written is written later.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from sidecar.core.plans import Plan
from sidecar.core.readings import Reading
from sidecar.core.records import LaunchRecord, Sample
from sidecar.core.settings import Settings
from sidecar.core.status import Alert, GpuStatus, ModelStatus
from sidecar.engines.metrics import EngineReport
from sidecar.state.database import StateError
from sidecar.state.store import Store
from sidecar.swap.config import SwapConfig
from sidecar.watch import status
from sidecar.watch.adoption import Adopter
from sidecar.watch.alert_book import AlertBook
from sidecar.watch.detectors import Detectors
from sidecar.watch.log_stream import LogStream
from sidecar.watch.orphans import OrphanEnder
from sidecar.watch.roster import Roster
from sidecar.watch.system import System
from sidecar.watch.wants import Wants


class Watcher:
    def __init__(self, store: Store, settings: Settings, system: System | None = None) -> None:
        """`system` stands for the host's processes; a replay gives its own."""
        self._system = system or System()
        self._settings = settings
        self._config: SwapConfig | None = None
        self._states: Mapping[str, str] | None = None
        self._reading: Reading | None = None
        self._streams: dict[str, LogStream] = {}
        self._roster = Roster(store, self._system)
        self._adopter = Adopter(self._system)
        self._detectors = Detectors()
        self._book = AlertBook(store)
        self._ender = OrphanEnder(self._system)

    def configure(self, settings: Settings, config: SwapConfig | None) -> None:
        """The settings and llama-swap's config that are in force: at the start, and after each reload."""
        self._settings, self._config = settings, config
        self._roster.configure(config)
        self._adopter.configure(config)

    def config_error(self, source: str, error: str | None) -> None:
        """Why `source` (a path, or a name such as "settings") cannot be used, or None when it is sound."""
        self._detectors.config_error(source, error)

    def swap_process(self, pid: int | None) -> None:
        """llama-swap's process, if it is known. Its children are models even if they never use a GPU."""
        self._adopter.swap_pid = pid

    def ring(self) -> None:
        """The bell rang, so a record has changed. Take a reading soon after."""
        self._roster.reload()

    def observe(self, reading: Reading) -> None:
        """One step. Give readings with an `error` too."""
        self._reading = reading
        self._roster.begin_step(reading)
        for record in self._adopter.find(reading, self._roster, self._states):
            self._roster.adopt(record)
        frame = self._roster.step(reading, self._states)
        self._book.update(self._detectors.detect(frame, self._roster, self._book.open), reading)
        if self._settings.end_orphans:
            self._ender.step(frame, self._roster.followers.values())

    def swap_states(self, states: Mapping[str, str] | None) -> None:
        """Each change of llama-swap's model states, or None from when it cannot be asked or its stream ends."""
        previous, self._states = self._states, None if states is None else dict(states)
        self._roster.swap_changed(previous, self._states)
        self._adopter.look_again()

    def log_opened(self, model: str) -> None:
        """Call this at each connection to a model's log, before its first chunk: history follows."""
        self._streams[model] = LogStream(model, self._roster.log_of)

    def log_chunk(self, model: str, chunk: bytes) -> None:
        if model not in self._streams:
            self.log_opened(model)
        self._streams[model].feed(chunk)

    def health_answer(self, launch: int, healthy: bool) -> None:
        """`healthy` is true for status 200."""
        if healthy and (follower := self._roster.followers.get(launch)):
            follower.answered()

    def engine_report(self, launch: int, report: EngineReport) -> None:
        if follower := self._roster.followers.get(launch):
            follower.reported(report)

    def found_containers(self, launch: int, containers: Sequence[str]) -> None:
        self._roster.found_containers(launch, containers)

    def fresh_plan(self, launch: int, plan: Plan) -> None:
        """What a reload of this running launch would be given now."""
        if follower := self._roster.followers.get(launch):
            follower.fresh_plan = plan

    def take_wants(self) -> Wants:
        """Each poll and look-up is handed out once each time it falls due, so the daemon needs no timers for them."""
        wants = self._roster.take_wants()
        self._streams = {model: stream for model, stream in self._streams.items() if model in wants.logs}
        return wants

    def take_alert_changes(self) -> list[Alert]:
        """The alerts that opened or closed since the last call, in order. One that closed has `closed` set."""
        return self._book.take_changes()

    def take_notes(self) -> list[str]:
        """Lines for the daemon's log: launches that ended, orphans that it ended, state that cannot be written."""
        notes = self._roster.notes + self._ender.notes
        self._roster.notes, self._ender.notes = [], []
        return notes

    def alerts(self) -> list[Alert]:
        """The open ones, oldest first."""
        return list(self._book.open.values())

    def gpus(self) -> list[GpuStatus]:
        """The cards at the latest reading, with holders and shares. Worked out on each call."""
        return status.gpu_statuses(self._reading, self._roster) if self._reading else []

    def models(self) -> dict[str, ModelStatus]:
        """Every model of the config, and any other that has been launched."""
        return status.model_statuses(self._roster, self._config, self._states)

    def followed(self, launch: int) -> tuple[LaunchRecord, list[Sample]] | None:
        """A launch that is being followed, with its timeline: fresher than the store's copy."""
        follower = self._roster.followers.get(launch)
        return (follower.record, follower.timeline.samples) if follower else None

    def flush(self) -> None:
        """Writes all that is not yet written. Call it before the daemon stops."""
        with suppress(StateError):
            self._roster.flush()
            self._book.flush()
