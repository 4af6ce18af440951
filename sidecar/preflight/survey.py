"""Takes the census, finding out by itself what a daemon would otherwise have put on record."""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec import Struct, structs

from sidecar.core.clock import boot_id, uptime
from sidecar.core.readings import Reading
from sidecar.core.records import LaunchRecord
from sidecar.host.processes import is_alive
from sidecar.state.database import StateError
from sidecar.state.store import Store, unless_broken
from sidecar.tenants.census import ORPHAN_SECONDS, Census, take_census
from sidecar.tenants.owners import owner_of

if TYPE_CHECKING:
    from sidecar.preflight.workspace import Workspace

READING_SECONDS = 12.0  # without persistence mode, starting NVML takes about a second a card
_ASK_EVERY = 0.1


class Sighting(Struct, kw_only=True):
    """What wrappers have noticed about another launch. It is kept apart from `Seen`, which only the daemon writes."""

    ready: bool = False
    leader_gone: float | None = None
    containers: list[str] = []


class Surveyor:
    def __init__(self, store: Store, url_of: Callable[[LaunchRecord], str | None], *, keeps_notes: bool) -> None:
        """Only a surveyor that `keeps_notes` can time a leaver. To another, what outlived its leader is an orphan."""
        self._store = store
        self._url_of = url_of
        self._keeps_notes = keeps_notes
        self._sightings: dict[int, Sighting] = {}
        self._asked: dict[int, float] = {}
        self._asleep: dict[int, bool] = {}
        self._searched: set[int] = set()

    def records(self) -> list[LaunchRecord]:
        """The open launches of this boot."""
        records = unless_broken(self._store.open_launches) or []
        if self._keeps_notes:
            for record in records:
                if record.boot != boot_id():
                    self.close(record)
        return [record for record in records if record.boot == boot_id()]

    def close(self, record: LaunchRecord) -> None:
        with suppress(StateError):
            self._store.close_launch(record.id)

    def census(
        self,
        reading: Reading,
        records: list[LaunchRecord],
        *,
        stopping: Collection[int] = (),
        falling: Collection[int] = (),
    ) -> Census:
        for record in records:
            self._complete(record, reading, records)
        return take_census(reading, records, stopping=stopping, falling=falling)

    def _complete(self, record: LaunchRecord, reading: Reading, records: list[LaunchRecord]) -> None:
        key = f"sighting:{record.boot}:{record.leader.pid}:{record.leader.start}"
        if record.id not in self._sightings:
            noted = unless_broken(lambda: self._store.cached(key, Sighting))
            self._sightings[record.id] = noted or Sighting()
        before = self._sightings[record.id]
        sighting, seen, alive = structs.replace(before), record.seen, is_alive(record.leader)
        if not alive and seen.leader_gone is None and sighting.leader_gone is None:
            sighting.leader_gone = uptime() - (0 if self._keeps_notes else ORPHAN_SECONDS + 60)
        if not (seen.containers or sighting.containers):
            sighting.containers = self._containers(record, reading, records)
        if uptime() - self._asked.get(record.id, 0.0) >= _ASK_EVERY and (alive or record.wakes):
            self._asked[record.id] = uptime()
            self._ask(record, sighting, alive)
        self._sightings[record.id] = sighting
        if self._keeps_notes and sighting != before:
            with suppress(StateError):
                self._store.remember(key, sighting)

        seen.leader_gone = seen.leader_gone or sighting.leader_gone
        seen.containers = seen.containers or sighting.containers
        seen.asleep = self._asleep.get(record.id, seen.asleep)
        if sighting.ready and seen.ready_after is None:
            seen.ready_after = 0.0

    def _ask(self, record: LaunchRecord, sighting: Sighting, alive: bool) -> None:
        from sidecar.preflight.asking import is_serving, is_sleeping

        is_ready = sighting.ready or record.seen.ready_after is not None
        can_sleep = record.wakes or "enable-sleep-mode" in record.setup.get("flags", "")
        if record.launched is None or (is_ready and not can_sleep) or not (url := self._url_of(record)):
            return
        sighting.ready = is_ready or is_serving(url)
        if sighting.ready and can_sleep:
            asleep = is_sleeping(url)
            # An engine that was left for a later wake, and answers, is no orphan even if it does not say so.
            self._asleep[record.id] = (not alive and is_serving(url)) if asleep is None else asleep

    def _containers(self, record: LaunchRecord, reading: Reading, records: list[LaunchRecord]) -> list[str]:
        if not record.container or record.launched is None:
            return []
        strangers = {
            each.id.pid for each in reading.processes.values() if each.container and not owner_of(each, records)
        }
        if strangers and (search := hash((record.id, *sorted(strangers)))) not in self._searched:
            from sidecar.launch.containers import find_containers

            self._searched.add(search)
            return find_containers(record)
        return []


def survey(workspace: "Workspace", reading: Reading | None = None) -> Census:
    """For a command that only looks. Without a reading it takes one, in a child."""
    from sidecar.core.errors import InputError
    from sidecar.host.isolated import read_host_safely

    def url_of(record: LaunchRecord) -> str | None:
        with suppress(InputError):
            return record.url or workspace.swap_config().find(record.model).proxy
        return None

    surveyor = Surveyor(workspace.store, url_of, keeps_notes=False)
    return surveyor.census(reading or read_host_safely(READING_SECONDS), surveyor.records())
