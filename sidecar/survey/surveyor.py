"""Names the holders of the cards by the launch records, and asks the engines what no daemon has recorded."""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from msgspec import Struct, structs

from sidecar.core.clock import boot_id, uptime
from sidecar.core.probes import PROBE_NAME
from sidecar.core.readings import Reading
from sidecar.core.records import LaunchRecord, Seen
from sidecar.host.processes import group_is_alive, is_alive
from sidecar.occupancy.holders import ORPHAN_SECONDS, Occupancy, find_occupancy, owner_of
from sidecar.state.database import StateError
from sidecar.state.store import Store, note_key, unless_broken

READING_SECONDS = 12.0  # without persistence mode, starting NVML takes about a second a card
_ASK_EVERY = 0.1


class Noticed(Struct, kw_only=True):
    """What wrappers have noticed about another launch. It is kept apart from `Seen`, which only the daemon writes."""

    ready: bool = False
    leader_gone: float | None = None
    containers: list[str] = []


class Surveyor:
    """Completes the open launch records with what the engines say, and names the holders by them."""

    def __init__(self, store: Store, url_of: Callable[[LaunchRecord], str | None], *, keeps_notes: bool) -> None:
        """Without `keeps_notes` it cannot tell how long a leader has been gone, so what outlived one is an orphan."""
        self._store = store
        self._url_of = url_of
        self._keeps_notes = keeps_notes
        self._noticed: dict[int, Noticed] = {}
        self._asked: dict[int, float] = {}
        self._asleep: dict[int, bool] = {}
        self._saved: dict[int, Noticed] = {}
        self._searched: set[int] = set()

    def records(self) -> list[LaunchRecord]:
        """The open launches of this boot."""
        records = unless_broken(self._store.open_launches) or []
        if self._keeps_notes:
            for record in records:
                if record.boot != boot_id():
                    self._close(record)
        return [record for record in records if record.boot == boot_id()]

    def close_ended(self, records: Iterable[LaunchRecord]) -> None:
        """Leaves open those with a process left, which a reading does not show when NVML is at fault."""
        for record in records:
            if not is_alive(record.leader) and not (record.group and group_is_alive(record.group)):
                self._close(record)

    def _close(self, record: LaunchRecord) -> None:
        with suppress(StateError):
            self._store.close_launch(record.id)

    def occupancy(
        self,
        reading: Reading,
        records: list[LaunchRecord],
        *,
        stopping: Collection[int] = (),
        falling: Collection[int] = (),
        elsewhere: Collection[int] = (),
        waking: str | None = None,
    ) -> Occupancy:
        """The ports of launches `elsewhere` are not asked. `waking` is the engine that the caller is about to wake."""
        for record in records:
            alive = is_alive(record.leader)
            noticed = self._load_noticed(record, alive)
            if not (record.seen.containers or noticed.containers):
                noticed.containers = self._containers(record, reading, records)
            if record.launched is None and _has_started(record, reading, records):
                record.launched = record.began
            is_going = record.id in stopping and not _can_sleep(record)  # its port may be slow to answer
            if record.id not in elsewhere and not is_going and (alive or record.wakes):
                self._ask_engine(record, noticed, alive, waking)
            self._fill_in(record.seen, noticed, self._asleep.get(record.id))
        occupancy = find_occupancy(reading, records, stopping=stopping, falling=falling)
        for tenant in occupancy.tenants:
            if self._keeps_notes and tenant.phase != "gone":
                self._save(tenant.record.id)
        return occupancy

    def _load_noticed(self, record: LaunchRecord, alive: bool) -> Noticed:
        if record.id not in self._noticed:
            saved = unless_broken(lambda: self._store.cached(note_key(record.id, "sighting"), Noticed)) or Noticed()
            self._saved[record.id], self._noticed[record.id] = saved, structs.replace(saved)
        noticed = self._noticed[record.id]
        if not alive and record.seen.leader_gone is None and noticed.leader_gone is None:
            noticed.leader_gone = uptime() - (0 if self._keeps_notes else ORPHAN_SECONDS + 60)
        return noticed

    def _save(self, launch: int) -> None:
        if (noticed := self._noticed[launch]) != self._saved[launch]:
            self._saved[launch] = structs.replace(noticed)
            with suppress(StateError):
                self._store.remember(note_key(launch, "sighting"), noticed)

    @staticmethod
    def _fill_in(seen: Seen, noticed: Noticed, asleep: bool | None) -> None:
        seen.leader_gone = seen.leader_gone or noticed.leader_gone
        seen.containers = seen.containers or noticed.containers
        seen.asleep = seen.asleep if asleep is None else asleep
        if noticed.ready and seen.ready_after is None:
            seen.ready_after = 0.0

    def _ask_engine(self, record: LaunchRecord, noticed: Noticed, alive: bool, waking: str | None) -> None:
        is_ready = noticed.ready or record.seen.ready_after is not None
        can_sleep = _can_sleep(record)
        is_due = uptime() - self._asked.get(record.id, 0.0) >= _ASK_EVERY
        if record.launched is None or (is_ready and not can_sleep) or not is_due or not (url := self._url_of(record)):
            return
        from sidecar.survey.local_http import is_serving, is_sleeping

        noticed.ready = is_ready or is_serving(url)
        if noticed.ready and can_sleep:
            asleep = is_sleeping(url)
            # An engine that was left for a later wake, and answers, is no orphan even if it does not say so.
            is_kept = not alive and (asleep is None or url == waking) and is_serving(url)
            self._asleep[record.id] = bool(asleep) or is_kept
        self._asked[record.id] = uptime()

    def _containers(self, record: LaunchRecord, reading: Reading, records: list[LaunchRecord]) -> list[str]:
        if not record.container or record.launched is None:
            return []
        unowned = {each.id.pid for each in reading.processes.values() if each.container and not owner_of(each, records)}
        if unowned and (search := hash((record.id, *sorted(unowned)))) not in self._searched:
            from sidecar.launch.container.lookup import find_containers

            self._searched.add(search)
            return find_containers(record)
        return []


def _can_sleep(record: LaunchRecord) -> bool:
    return record.wakes or record.sleep_mode


def _has_started(record: LaunchRecord, reading: Reading, records: list[LaunchRecord]) -> bool:
    """For a launch whose wrapper could not write that it had stopped waiting."""
    return any(each.name != PROBE_NAME and owner_of(each, records) is record for each in reading.processes.values())
