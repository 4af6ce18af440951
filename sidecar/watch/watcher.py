"""The entry point of `watch`. It never waits, uses no network, and takes the time from the readings.

In each round the daemon gives `observe` a reading, and then acts on `take_requests`. Everything else may be called
at any moment between two rounds. No method raises StateError: what cannot be written is written later.
"""

import signal
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from msgspec import Struct

from sidecar.core.launches import EngineName
from sidecar.core.plans import Plan
from sidecar.core.readings import Process, ProcessId, Reading
from sidecar.core.records import LaunchRecord, Sample
from sidecar.core.settings import Settings
from sidecar.core.status import GpuStatus, ModelStatus
from sidecar.core.text import printable
from sidecar.engines.metrics import EngineReport
from sidecar.state.store import Store
from sidecar.swap.config import SwapConfig
from sidecar.watch import status
from sidecar.watch.adoption import Adopter
from sidecar.watch.cards import CardRecorder
from sidecar.watch.frame import Frame
from sidecar.watch.logs import LogStream
from sidecar.watch.polls import Requests
from sidecar.watch.processes import System
from sidecar.watch.tracked import TrackedLaunches
from sidecar.watch.tracker import LaunchTracker

KILL_AFTER = 10.0  # seconds from SIGTERM to SIGKILL


class Observation(Struct):
    """The host after one reading."""

    frame: Frame
    trackers: Sequence[LaunchTracker]
    serving: Sequence[LaunchTracker]  # ready, awake, and not stopping
    latest: Mapping[str, LaunchRecord]  # by model


class Watcher:
    def __init__(self, store: Store, settings: Settings, system: System | None = None) -> None:
        self._system = system or System()
        self._settings = settings
        self._engines: dict[str, EngineName] = {}
        self._states: Mapping[str, str] | None = None
        self._streams: dict[str, LogStream] = {}
        self._tracked = TrackedLaunches(store, self._system)
        self._adopter = Adopter(self._system, self._tracked)
        self._cards = CardRecorder(store)
        self._ender = _OrphanEnder(self._system)
        self._adopter.configure(settings, None)

    def configure(self, settings: Settings, config: SwapConfig | None) -> None:
        """The settings and llama-swap's config that are in force: at the start, and after each reload."""
        self._settings = settings
        entries = config.models.items() if config else ()
        self._engines = {model: settings.for_model(model).engine or status.engine_of(entry) for model, entry in entries}
        self._tracked.configure(config)
        self._adopter.configure(settings, config)

    def swap_process(self, pid: int | None) -> None:
        """llama-swap's process, if it is known. Its children are models even if they never use a GPU."""
        self._adopter.matcher.swap_pid = pid
        self._adopter.look_again()

    def reload(self) -> None:
        """Reads the records again, after a wrapper has changed one."""
        self._tracked.reload()
        self._tracked.conclude()

    def observe(self, reading: Reading) -> Observation:
        """One step. Give readings with an `error` too."""
        tracked = self._tracked
        tracked.begin_step(reading)
        self._adopter.step(reading, self._states)
        for stream in self._streams.values():
            stream.step(reading.uptime)
        frame = tracked.step(reading)
        trackers = list(tracked.trackers.values())
        serving = [each for each in trackers if each.is_up and not each.record.seen.asleep]
        if self._settings.end_orphans:
            self._ender.step(frame, trackers)
        self._cards.step(frame, [tracker.record for tracker in trackers if tracker.is_this_boot])
        tracked.end_step()
        return Observation(frame, trackers, serving, tracked.latest)

    def swap_states(self, states: Mapping[str, str] | None) -> None:
        """Each change of llama-swap's model states, or None from when it cannot be asked or its stream ends."""
        self._states = None if states is None else dict(states)
        self._tracked.swap_changed(self._states)
        self._adopter.look_again()

    def log_opened(self, model: str) -> None:
        """Call this at each connection to a model's log, before its first chunk: history follows."""
        self._streams[model] = LogStream(partial(self._tracked.logs_of, model))

    def log_chunk(self, model: str, chunk: bytes) -> None:
        if model not in self._streams:
            self.log_opened(model)
        self._streams[model].feed(chunk)
        self._tracked.conclude()

    def health_answer(self, launch: int, healthy: bool) -> None:
        """`healthy` is true for status 200."""
        if tracker := self._tracked.trackers.get(launch):
            tracker.answered(healthy)

    def engine_report(self, launch: int, report: EngineReport) -> None:
        if tracker := self._tracked.trackers.get(launch):
            tracker.reported(report)

    def found_containers(self, launch: int, containers: Sequence[str]) -> None:
        self._tracked.found_containers(launch, containers)

    def described(self, launch: int, description: LaunchRecord) -> None:
        """The set-up and the plan of a launch that had no wrapper to record them."""
        self._tracked.described(launch, description)

    def fresh_plan(self, launch: int, plan: Plan) -> None:
        """What a reload of this running launch would be given now."""
        if tracker := self._tracked.trackers.get(launch):
            tracker.fresh_plan = plan

    def take_requests(self) -> Requests:
        """Each poll and look-up is handed out once each time it falls due, so the daemon needs no timers for them."""
        requests = self._tracked.take_requests()
        self._streams = {model: stream for model, stream in self._streams.items() if model in requests.logs}
        return requests

    def take_notes(self) -> list[str]:
        """Lines for the daemon's log: launches that ended, orphans that it ended, state that cannot be written."""
        notes = self._tracked.notes + self._ender.notes
        self._tracked.notes, self._ender.notes = [], []
        return notes

    def gpus(self) -> list[GpuStatus]:
        """The cards at the latest reading, with holders and shares. Worked out on each call."""
        return status.gpu_statuses(self._tracked.frame, self._tracked.trackers) if self._tracked.frame else []

    def models(self) -> dict[str, ModelStatus]:
        """Every model of the config, and any other that has been launched."""
        tracked, states = self._tracked, self._states or {}
        return {
            model: status.model_status(
                tracked.latest.get(model),
                tracked.of_model(model),
                tracked.frame,
                states.get(model),
                self._engines.get(model, "unknown"),
            )
            for model in {**self._engines, **states, **tracked.latest}
        }

    def followed(self, launch: int) -> tuple[LaunchRecord, list[Sample]] | None:
        """A launch that is being followed, with its timeline: newer than the store's copy."""
        tracker = self._tracked.trackers.get(launch)
        return (status.copy_of(tracker.record), tracker.timeline.samples) if tracker else None

    def flush(self) -> None:
        """Writes all that is not yet written. Call it before the daemon stops."""
        self._tracked.flush()


class _OrphanEnder:
    """Sends SIGTERM and then SIGKILL to orphans, where `end_orphans` is set."""

    def __init__(self, system: System) -> None:
        self.notes: list[str] = []
        self._system = system
        self._kill_at: dict[ProcessId, float] = {}

    def step(self, frame: Frame, trackers: Iterable[LaunchTracker]) -> None:
        due: dict[ProcessId, float] = {}
        for tracker in trackers:
            record = tracker.record
            if frame.phases.get(record.id) != "orphan" or not record.wrapped or record.wakes:
                continue
            pids = {holder.pid for holders in frame.held_by(record.id).values() for holder in holders}
            for pid, process in frame.reading.processes.items():
                if pid in pids and _is_surely_of(process, record, tracker.members.ids):
                    due[process.id] = self._end(process, record, frame.now)
        self._kill_at = due

    def _end(self, process: Process, record: LaunchRecord, now: float) -> float:
        """Returns when the next signal is due."""
        kill_at = self._kill_at.get(process.id)
        if kill_at is not None and now < kill_at:
            return kill_at
        number = signal.SIGTERM if kill_at is None else signal.SIGKILL
        orphan = f"{process.name} (pid {process.id.pid}), an orphan of {printable(record.model)}"
        try:
            self._system.send(process.id, number)
        except OSError as error:
            self.notes.append(f"cannot end {orphan}: {error.strerror}")
            return float("inf")
        self.notes.append(f"sent {number.name} to {orphan}")
        return now + KILL_AFTER if kill_at is None else float("inf")


def _is_surely_of(process: Process, record: LaunchRecord, known: set[ProcessId]) -> bool:
    """Members only: a process group's number can be reused, so the group alone is not proof.

    A container is left to its runtime: it may be serving well after its client has gone.
    """
    return process.container not in record.seen.containers and process.id in known
