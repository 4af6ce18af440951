"""The launches that are being followed, kept in step with the store."""

from collections.abc import Mapping, Sequence

from msgspec import json, structs

from sidecar.core.readings import ProcessId, Reading
from sidecar.core.records import LaunchRecord, Seen
from sidecar.core.text import printable
from sidecar.occupancy.holders import find_occupancy
from sidecar.state.database import StateError
from sidecar.state.store import RECENT, Store
from sidecar.swap.config import SwapConfig
from sidecar.watch.footprint import Timeline
from sidecar.watch.frame import Frame
from sidecar.watch.logs import LaunchLog
from sidecar.watch.polls import Polls, Requests
from sidecar.watch.processes import System
from sidecar.watch.tracker import Baseline, LaunchTracker

STARTING_SECONDS = 1.0  # between two writes
SERVING_SECONDS = 10.0
TIMELINE_SECONDS = 120.0
RELOAD_SECONDS = 20.0  # in case a wrapper's wake-up was missed
STATES_LAG = 1.0
RETRY_SECONDS = 5.0  # each try blocks while the database is locked
MOST_MODELS = 2000
MOST_UNSAVED = 500
MOST_NOTES = 100


class _Saver:
    """Writes a launch's `Seen` and timeline at a bounded rate, and at once where a wrapper may depend on it."""

    def __init__(self, store: Store, record: LaunchRecord, timeline: Timeline) -> None:
        self._store = store
        self._record = record
        self._timeline = timeline
        self._written = json.encode(record.seen)
        self._urgent_fields = _urgent_fields(record.seen)
        self._revision = timeline.revision
        self._seen_due = self._timeline_due = 0.0

    def start_over(self) -> None:
        """The record has a new row, with nothing in it."""
        self._written, self._urgent_fields, self._revision = b"", (), -1

    def save(self, now: float, *, everything: bool = False) -> None:
        """Raises StateError, after which the next call tries the same again."""
        record, seen = self._record, self._record.seen
        urgent = _urgent_fields(seen)
        is_urgent = everything or urgent != self._urgent_fields
        if is_urgent or now >= self._seen_due:
            if (encoded := json.encode(seen)) != self._written:
                self._store.save_seen(record.id, seen)
                self._written = encoded
            self._seen_due = now + (STARTING_SECONDS if seen.ready_after is None else SERVING_SECONDS)
        state_changed = is_urgent and (seen.ready_after is not None or seen.outcome is not None)
        if self._revision != self._timeline.revision and (everything or state_changed or now >= self._timeline_due):
            self._store.save_timeline(record.id, self._timeline.samples)
            self._revision, self._timeline_due = self._timeline.revision, now + TIMELINE_SECONDS
        self._urgent_fields = urgent


def _urgent_fields(seen: Seen) -> tuple[object, ...]:
    """The fields that a wrapper reads while it waits."""
    end = (seen.leader_gone, seen.ended, seen.outcome, seen.cause)
    return (*end, seen.ready_after, seen.asleep, seen.served, len(seen.strays), len(seen.containers), len(seen.gpus))


def _without_users(reading: Reading, pids: set[int]) -> Reading:
    """Their memory is then unattributed."""
    gpus = [structs.replace(gpu, uses=[use for use in gpu.uses if use.pid not in pids]) for gpu in reading.gpus]
    return structs.replace(reading, gpus=gpus)


class TrackedLaunches:
    def __init__(self, store: Store, system: System) -> None:
        self.trackers: dict[int, LaunchTracker] = {}  # oldest first; an ID below zero is not in the store yet
        self.latest: dict[str, LaunchRecord] = {}
        self.frame: Frame | None = None
        self.notes: list[str] = []
        self._store = store
        self._system = system
        self._config: SwapConfig | None = None
        self._states: Mapping[str, str] | None = None
        self._savers: dict[LaunchTracker, _Saver] = {}
        self._polls: dict[LaunchTracker, Polls] = {}
        self._unsaved: list[LaunchTracker] = []  # ended, and no longer followed
        self._listed: set[int] = set()  # the PIDs in the last reading
        self._newest: int | None = None
        self._provisional = 0
        self._now = self._wall_time = self._reload_at = self._retry_at = 0.0
        self._is_failing = False

    def configure(self, config: SwapConfig | None) -> None:
        self._config = config
        for tracker in self.trackers.values():
            tracker.entry = config.models.get(tracker.record.model) if config else None
            tracker.health_timeout = config.health_timeout if config else None

    def records(self) -> list[LaunchRecord]:
        """The records of the launches that may still have processes."""
        trackers = self.trackers.values()
        return [each.record for each in trackers if each.is_this_boot and each.record.seen.ended is None]

    def of_model(self, model: str) -> list[LaunchTracker]:
        return [tracker for tracker in self.trackers.values() if tracker.record.model == model]

    def running(self, model: str) -> LaunchTracker | None:
        return next((tracker for tracker in reversed(self.of_model(model)) if tracker.leader_alive), None)

    def logs_of(self, model: str, marked: int | None) -> list[LaunchLog]:
        if marked is not None and marked > (self._newest or 0) and self._now >= self._retry_at:
            self.reload()  # its first log line came before the wrapper's wake-up
        return [tracker.log for tracker in self.of_model(model) if tracker.is_this_boot and not tracker.log_file]

    def reload(self) -> None:
        try:
            self._read_store()
        except StateError as error:
            self._failed(error)
            self._reload_at = self._retry_at
        else:
            self._reload_at = self._now + RELOAD_SECONDS

    def adopt(self, record: LaunchRecord) -> None:
        record.id = self._provisional_id()
        self._follow(record)
        self._save()

    def found_containers(self, launch: int, containers: Sequence[str]) -> None:
        if tracker := self.trackers.get(launch):
            seen = tracker.record.seen
            seen.containers = sorted({*seen.containers, *containers})

    def described(self, launch: int, description: LaunchRecord) -> None:
        if not (tracker := self.trackers.get(launch)):
            return
        record = tracker.record
        described = {name: getattr(description, name) for name in ("plan", "setup", "gpus")}
        try:
            if record.id > 0:
                self._store.save_launch(structs.replace(record, **described))
        except StateError as error:
            self._failed(error)
            return
        for name, value in described.items():
            setattr(record, name, value)
        record.seen.disturbed |= description.seen.disturbed

    def swap_changed(self, states: Mapping[str, str] | None) -> None:
        self._states = states
        for tracker in self.trackers.values():
            tracker.check_leader(self._now)
            if self.latest.get(tracker.record.model) is tracker.record:
                tracker.swap_changed(states)
        self.conclude()

    def conclude(self) -> None:
        """Records outcomes between readings, since the next launch may be planned before the next reading."""
        for tracker in self.trackers.values():
            tracker.check_leader(self._now)
            tracker.conclude(self._wall_time)
        self._save()

    def begin_step(self, reading: Reading) -> None:
        self._now, self._wall_time = reading.uptime, reading.time
        if self._now >= self._reload_at:
            self.reload()
        for tracker in self.trackers.values():
            tracker.check_leader(self._now)
            if (
                self.latest.get(tracker.record.model) is tracker.record
                and self._now - tracker.record.began > STATES_LAG
            ):
                tracker.swap_changed(self._states)

    def step(self, reading: Reading) -> Frame:
        previous = self.frame if self.frame and not self.frame.reading.error else None
        listed = {use.pid for gpu in reading.gpus for use in gpu.uses}
        if previous:
            # A process that ended before /proc was read may be a launch's own. A hidden one will be listed again.
            reading = _without_users(reading, listed - self._listed - reading.processes.keys())
        frame, has_changed, self._listed = self._frame_of(reading), False, listed
        for tracker in self.trackers.values():
            seen = tracker.record.seen
            before = (seen.ready_after, seen.asleep)
            tracker.step(frame, previous)
            has_changed |= before != (seen.ready_after, seen.asleep)
        self.frame = self._frame_of(reading) if has_changed else frame
        return self.frame

    def _frame_of(self, reading: Reading) -> Frame:
        trackers = self.trackers.values()
        living: set[ProcessId] = {each.record.leader for each in trackers if each.leader_alive}
        occupancy = find_occupancy(
            reading,
            self.records(),
            alive=living.__contains__,
            stopping=[each.record.id for each in trackers if each.is_stopping],
            falling=[each.record.id for each in trackers if each.is_falling],
        )
        return Frame(reading, occupancy)

    def end_step(self) -> None:
        for tracker in [each for each in self.trackers.values() if each.is_done]:
            self._retire(tracker)
        self._save()

    def take_requests(self) -> Requests:
        requests, trackers = Requests(), list(self.trackers.values())
        states = (self._states or {}).items()
        requests.fast = any(state == "starting" and not self.running(model) for model, state in states)  # unwrapped
        for tracker in trackers:
            self._polls[tracker].add_to(requests, trackers)
            record = tracker.record
            is_known = tracker.entry is not None or record.model in (self._states or ())
            # Only PIDs tell an unwrapped launch's log lines from those of earlier launches.
            names_pids = (tracker.engine.logs_pids or record.engine == "unknown") and record.container is None
            if is_known and tracker.is_this_boot and not tracker.log_file and (record.wrapped or names_pids):
                requests.logs.add(record.model)
        return requests

    def flush(self) -> None:
        self._retry_at = 0.0
        self._save(everything=True)

    def _read_store(self) -> None:
        found = {record.id: record for record in self._store.open_launches()}
        if self._newest is None:
            # An earlier daemon was following these when a wrapper closed them.
            found |= {each.id: each for each in self._store.launches(limit=RECENT) if each.seen.members}
            self._store.mark_unseen(found)
            self.latest = {record.model: record for record in self._store.latest_launches()} | self.latest
            self._newest = max((record.id for record in self.latest.values()), default=0)
        # A short launch can be closed by the next one's wrapper before it was ever read here.
        newest = self._newest
        while record := found.get(newest + 1) or self._store.launch(newest + 1):
            found[record.id], newest = record, record.id
        for launch, tracker in list(self.trackers.items()):
            stored = found.pop(launch, None) or (self._store.launch(launch) if launch > 0 else None)
            if stored and stored.leader == tracker.record.leader:
                self._refresh(tracker, stored)
            elif launch > 0 and (stored or tracker.leader_alive):  # the database was replaced
                self._renumber(tracker, self._provisional_id())
                found |= {launch: stored} if stored else {}
        waiting = {tracker.record.leader for tracker in self._unsaved}
        for launch in sorted(found):
            if found[launch].seen.ended is None and found[launch].leader not in waiting:
                self._follow(found[launch])
        self._newest = max(newest, *found, 0)
        self._drop_forgotten()

    def _drop_forgotten(self) -> None:
        """`sidecar forget` deletes the launches that have ended."""
        for model, record in list(self.latest.items()):
            if (
                record.id > 0
                and (record.seen.ended or record.id not in self.trackers)
                and not self._store.launch(record.id)
            ):
                del self.latest[model]

    def _refresh(self, tracker: LaunchTracker, stored: LaunchRecord) -> None:
        """Copies the wrapper's fields in place, since the tracker's parts all refer to this record."""
        record, model = tracker.record, tracker.record.model
        stored.launched = stored.launched or record.launched
        for name, value in structs.asdict(stored).items():
            if name != "seen":
                setattr(record, name, value)
        if record.model != model:
            if self.latest.get(model) is record:
                del self.latest[model]
            self.latest[record.model] = record
            self.configure(self._config)

    def _follow(self, record: LaunchRecord) -> None:
        try:
            history = [each for each in self._store.history(record.model) if not 0 < record.id <= each.id]
            samples = self._store.timeline(record.id) if record.seen.gpus else []
        except StateError:
            history, samples = [], []
        config = self._config
        entry = config.models.get(record.model) if config else None
        tracker = LaunchTracker(record, self._system, entry, config.health_timeout if config else None)
        tracker.baseline = Baseline(history)
        tracker.timeline.restore([gpu.index for gpu in record.seen.gpus], samples)
        self.trackers[record.id] = tracker
        self._savers[tracker] = _Saver(self._store, record, tracker.timeline)
        self._polls[tracker] = Polls(tracker)
        tracker.check_leader(self._now)
        latest = self.latest.get(record.model)
        if latest and record.id > 0 and latest.id > record.id and latest.time > record.time:
            return
        self._supersede(record)
        self.latest.pop(record.model, None)
        self.latest[record.model] = record
        if len(self.latest) > MOST_MODELS:
            del self.latest[next(iter(self.latest))]
        if (self._states or {}).get(record.model) == "starting":  # any other state may still be the last launch's
            tracker.swap_changed(self._states)

    def _supersede(self, record: LaunchRecord) -> None:
        """Marks the model's earlier launch as stopping, unless the new one was started outside llama-swap."""
        leader = self._system.process(record.leader.pid)
        if not leader or (self._states or {}).get(record.model) == "ready":
            return
        for earlier in self.of_model(record.model)[:-1]:
            earlier.check_leader(self._now)  # it may have failed since the last reading, and this be the retry
            if earlier.swap.has_run and earlier.leader_alive and earlier.record.leader not in leader.ancestors:
                earlier.swap.ask_to_stop(self._now)

    def _provisional_id(self) -> int:
        self._provisional -= 1
        return self._provisional

    def _renumber(self, tracker: LaunchTracker, launch: int) -> None:
        tracker.record.id = launch
        self.trackers = {each.record.id: each for each in self.trackers.values()}
        self._savers[tracker].start_over()

    def _save(self, *, everything: bool = False) -> None:
        if self._now < self._retry_at:
            return
        try:
            for tracker in [*self._unsaved, *self.trackers.values()]:
                if tracker.record.id < 0:
                    self._renumber(tracker, self._store.add_launch(structs.replace(tracker.record)))
                is_retired = tracker in self._unsaved
                self._savers[tracker].save(self._now, everything=everything or is_retired)
                if is_retired:
                    self._forget(tracker)
        except StateError as error:
            self._failed(error)
        else:
            self._is_failing = False

    def _retire(self, tracker: LaunchTracker) -> None:
        record = tracker.record
        cause = f" ({record.seen.cause})" if record.seen.cause else ""
        self._note(f"launch {record.id} of {record.model} ended: {record.seen.outcome}{cause}")
        tracker.close()
        del self.trackers[record.id], self._polls[tracker]
        self._unsaved.append(tracker)
        if len(self._unsaved) > MOST_UNSAVED:
            self._forget(self._unsaved[0])

    def _forget(self, tracker: LaunchTracker) -> None:
        self._unsaved.remove(tracker)
        del self._savers[tracker]

    def _failed(self, error: StateError) -> None:
        if not self._is_failing:
            self._note(f"{error}; what is seen meanwhile will be written later")
        self._is_failing, self._retry_at = True, self._now + RETRY_SECONDS

    def _note(self, text: str) -> None:
        self.notes = [*self.notes[-MOST_NOTES:], printable(text)]
