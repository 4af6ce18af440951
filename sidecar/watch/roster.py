"""The launches that are being followed, kept in step with the store."""

from collections.abc import Mapping, Sequence

from msgspec import structs

from sidecar.core.readings import ProcessId, Reading
from sidecar.core.records import LaunchRecord
from sidecar.core.text import printable
from sidecar.state.database import StateError
from sidecar.state.store import Store
from sidecar.swap.config import SwapConfig
from sidecar.tenants.census import take_census
from sidecar.watch.follower import Follower
from sidecar.watch.frame import Frame
from sidecar.watch.launch_log import LaunchLog
from sidecar.watch.polls import Polls
from sidecar.watch.precedent import Precedent
from sidecar.watch.saving import Saver
from sidecar.watch.system import System
from sidecar.watch.wants import Wants

RELOAD_SECONDS = 20.0  # in case a ring of the bell was missed
STATES_LAG = 1.0
RETRY_SECONDS = 5.0  # a locked database makes each try wait
RECENT = 20
MOST_MODELS = 2000
MOST_UNSAVED = 500
MOST_NOTES = 100


class Roster:
    def __init__(self, store: Store, system: System) -> None:
        self.followers: dict[int, Follower] = {}  # oldest first; an ID below zero is not in the store yet
        self.latest: dict[str, LaunchRecord] = {}
        self.frame: Frame | None = None
        self.notes: list[str] = []
        self._store = store
        self._system = system
        self._config: SwapConfig | None = None
        self._states: Mapping[str, str] | None = None
        self._savers: dict[Follower, Saver] = {}
        self._polls: dict[Follower, Polls] = {}
        self._unsaved: list[Follower] = []  # ended, and no longer followed
        self._newest: int | None = None
        self._provisional = 0
        self._now = self._wall_time = self._reload_at = self._retry_at = 0.0
        self._is_failing = False

    def configure(self, config: SwapConfig | None) -> None:
        self._config = config
        for follower in self.followers.values():
            follower.entry = config.models.get(follower.record.model) if config else None
            follower.health_timeout = config.health_timeout if config else None

    def records(self) -> list[LaunchRecord]:
        """Those that may own processes."""
        followers = self.followers.values()
        return [each.record for each in followers if each.is_this_boot and each.record.seen.ended is None]

    def of_model(self, model: str) -> list[Follower]:
        return [follower for follower in self.followers.values() if follower.record.model == model]

    def running(self, model: str) -> Follower | None:
        return next((follower for follower in reversed(self.of_model(model)) if follower.leader_alive), None)

    def logs_of(self, model: str, marked: int | None) -> list[LaunchLog]:
        if marked is not None and marked > (self._newest or 0) and self._now >= self._retry_at:
            self.reload()  # its first line came ahead of the bell
        return [follower.log for follower in self.of_model(model) if follower.is_this_boot and not follower.log_file]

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
        if follower := self.followers.get(launch):
            seen = follower.record.seen
            seen.containers = sorted({*seen.containers, *containers})

    def swap_changed(self, states: Mapping[str, str] | None) -> None:
        self._states = states
        for follower in self.followers.values():
            follower.check_leader(self._now)
            if self.latest.get(follower.record.model) is follower.record:
                follower.swap_changed(states)
        self.conclude()

    def conclude(self) -> None:
        """Between readings: the next launch may be planned before the next reading is taken."""
        for follower in self.followers.values():
            follower.check_leader(self._now)
            follower.conclude(self._wall_time)
        self._save()

    def begin_step(self, reading: Reading) -> None:
        self._now, self._wall_time = reading.uptime, reading.time
        if self._now >= self._reload_at:
            self.reload()
        for follower in self.followers.values():
            follower.check_leader(self._now)
            if (
                self.latest.get(follower.record.model) is follower.record
                and self._now - follower.record.began > STATES_LAG
            ):
                follower.swap_changed(self._states)

    def step(self, reading: Reading) -> Frame:
        previous = self.frame if self.frame and not self.frame.reading.error else None
        frame, has_turned = self._frame_of(reading), False
        for follower in self.followers.values():
            seen = follower.record.seen
            before = (seen.ready_after, seen.asleep)
            follower.step(frame, previous)
            has_turned |= before != (seen.ready_after, seen.asleep)
        self.frame = self._frame_of(reading) if has_turned else frame
        return self.frame

    def _frame_of(self, reading: Reading) -> Frame:
        followers = self.followers.values()
        living: set[ProcessId] = {each.record.leader for each in followers if each.leader_alive}
        census = take_census(
            reading,
            self.records(),
            alive=living.__contains__,
            stopping=[each.record.id for each in followers if each.is_stopping],
            falling=[each.record.id for each in followers if each.is_falling],
        )
        return Frame(reading, census)

    def end_step(self) -> None:
        for follower in [each for each in self.followers.values() if each.is_done]:
            self._retire(follower)
        self._save()

    def take_wants(self) -> Wants:
        wants, followers = Wants(), list(self.followers.values())
        states = (self._states or {}).items()
        wants.fast = any(state == "starting" and not self.running(model) for model, state in states)  # unwrapped
        for follower in followers:
            self._polls[follower].add_to(wants, followers)
            record = follower.record
            is_known = follower.entry is not None or record.model in (self._states or ())
            if is_known and follower.is_this_boot and not follower.log_file and (record.wrapped or _names_pids(record)):
                wants.logs.add(record.model)
        return wants

    def flush(self) -> None:
        self._retry_at = 0.0
        self._save(everything=True)

    def _read_store(self) -> None:
        found = {record.id: record for record in self._store.open_launches()}
        if self._newest is None:
            # An earlier daemon was following these when a wrapper closed them.
            found |= {each.id: each for each in self._store.launches(limit=RECENT) if each.seen.members}
            self.latest = {record.model: record for record in self._store.latest_launches()} | self.latest
            self._newest = max((record.id for record in self.latest.values()), default=0)
        # A short launch can be closed by the next one's wrapper before it was ever read here.
        newest = self._newest
        while record := found.get(newest + 1) or self._store.launch(newest + 1):
            found[record.id], newest = record, record.id
        for launch, follower in list(self.followers.items()):
            stored = found.pop(launch, None) or (self._store.launch(launch) if launch > 0 else None)
            if stored and stored.leader == follower.record.leader:
                self._refresh(follower, stored)
            elif launch > 0 and (stored or follower.leader_alive):  # the database was replaced
                self._renumber(follower, self._provisional_id())
                found |= {launch: stored} if stored else {}
        waiting = {follower.record.leader for follower in self._unsaved}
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
                and (record.seen.ended or record.id not in self.followers)
                and not self._store.launch(record.id)
            ):
                del self.latest[model]

    def _refresh(self, follower: Follower, stored: LaunchRecord) -> None:
        """Takes the wrapper's part into the record that all of the follower's parts hold."""
        record, model = follower.record, follower.record.model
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
        follower = Follower(record, self._system, entry, config.health_timeout if config else None)
        follower.precedent = Precedent(history)
        follower.timeline.restore([gpu.index for gpu in record.seen.gpus], samples)
        self.followers[record.id] = follower
        self._savers[follower] = Saver(self._store, record, follower.timeline)
        self._polls[follower] = Polls(follower)
        follower.check_leader(self._now)
        latest = self.latest.get(record.model)
        if latest and record.id > 0 and latest.id > record.id and latest.time > record.time:
            return
        self._displace(record)
        self.latest.pop(record.model, None)
        self.latest[record.model] = record
        if len(self.latest) > MOST_MODELS:
            del self.latest[next(iter(self.latest))]
        if (self._states or {}).get(record.model) == "starting":  # any other state may still be the last launch's
            follower.swap_changed(self._states)

    def _displace(self, record: LaunchRecord) -> None:
        """llama-swap runs one launch of a model. One that a script or a person starts beside it displaces nothing."""
        leader = self._system.process(record.leader.pid)
        if not leader or (self._states or {}).get(record.model) == "ready":
            return
        for earlier in self.of_model(record.model)[:-1]:
            if earlier.swap.has_run and earlier.leader_alive and earlier.record.leader not in leader.ancestors:
                earlier.swap.ask_to_stop(self._now)

    def _provisional_id(self) -> int:
        self._provisional -= 1
        return self._provisional

    def _renumber(self, follower: Follower, launch: int) -> None:
        follower.record.id = launch
        self.followers = {each.record.id: each for each in self.followers.values()}
        self._savers[follower].start_over()

    def _save(self, *, everything: bool = False) -> None:
        if self._now < self._retry_at:
            return
        try:
            for follower in [*self._unsaved, *self.followers.values()]:
                if follower.record.id < 0:
                    self._renumber(follower, self._store.add_launch(structs.replace(follower.record)))
                is_retired = follower in self._unsaved
                self._savers[follower].save(self._now, everything=everything or is_retired)
                if is_retired:
                    self._forget(follower)
        except StateError as error:
            self._failed(error)
        else:
            self._is_failing = False

    def _retire(self, follower: Follower) -> None:
        record = follower.record
        cause = f" ({record.seen.cause})" if record.seen.cause else ""
        self._note(f"launch {record.id} of {record.model} ended: {record.seen.outcome}{cause}")
        follower.close()
        del self.followers[record.id], self._polls[follower]
        self._unsaved.append(follower)
        if len(self._unsaved) > MOST_UNSAVED:
            self._forget(self._unsaved[0])

    def _forget(self, follower: Follower) -> None:
        self._unsaved.remove(follower)
        del self._savers[follower]

    def _failed(self, error: StateError) -> None:
        if not self._is_failing:
            self._note(f"{error}; what is seen meanwhile will be written later")
        self._is_failing, self._retry_at = True, self._now + RETRY_SECONDS

    def _note(self, text: str) -> None:
        self.notes = [*self.notes[-MOST_NOTES:], printable(text)]


def _names_pids(record: LaunchRecord) -> bool:
    """Only then can an unwrapped launch's lines be told from earlier launches'."""
    return record.engine in ("vllm", "unknown") and record.container is None
