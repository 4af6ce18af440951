"""Answers that take the database or a dry run. Each runs in a worker, with its own connection to the state."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from msgspec import Struct

from sidecar.core.errors import InputError
from sidecar.core.plans import Plan
from sidecar.core.readings import Reading
from sidecar.core.records import LaunchRecord, Sample
from sidecar.core.status import Alert
from sidecar.daemon.configuration import Configuration
from sidecar.daemon.shared import WatcherThread
from sidecar.daemon.tasks import Busy, Workers
from sidecar.state.store import Store, unless_broken
from sidecar.survey.cards import survey
from sidecar.survey.dry_run import DryRun
from sidecar.survey.planning import masked_plan
from sidecar.watch.watcher import Watcher

T = TypeVar("T")

WATCHER_SECONDS = 0.5  # it may be waiting for a locked database; the stored copy will do then


class NotFound(Exception):
    """There is no such launch or model."""


class LaunchDetail(Struct):
    launch: LaunchRecord
    samples: list[Sample]
    alerts: list[Alert]


class Queries:
    def __init__(self, watcher_thread: WatcherThread) -> None:
        self._watcher_thread = watcher_thread
        self._readers = Workers("read", most_jobs=128)
        self._planners = Workers("plan", threads=2, most_jobs=32)

    async def launches(self, model: str | None, limit: int) -> list[LaunchRecord]:
        return await self._read(lambda store: store.launches(model, limit=limit))

    async def launch(self, launch: int) -> LaunchDetail:
        with suppress(asyncio.TimeoutError):
            if followed := await asyncio.wait_for(self._watcher_thread.call(_followed, launch), WATCHER_SECONDS):
                alerts = await self._read(lambda store: unless_broken(lambda: store.alerts_of(launch)))
                return LaunchDetail(*followed, alerts or [])
        return await self._read(lambda store: _stored(store, launch))

    async def plan(self, model: str) -> Plan:
        """A dry run on the latest reading. It never probes."""
        if self._watcher_thread.reading is None:
            raise Busy("the GPUs have not been read yet")
        return await self._planners.run(_plan, self._watcher_thread.configuration, self._watcher_thread.reading, model)

    def close(self) -> None:
        self._readers.close()
        self._planners.close()

    async def _read(self, use: Callable[[Store], T]) -> T:
        configuration = self._watcher_thread.configuration

        def job() -> T:
            with configuration.own_workspace() as workspace:
                return use(workspace.store)

        return await self._readers.run(job)


def _followed(watcher: Watcher, launch: int) -> tuple[LaunchRecord, list[Sample]] | None:
    found = watcher.followed(launch)
    return (found[0], list(found[1])) if found else None


def _stored(store: Store, launch: int) -> LaunchDetail:
    if not (record := store.launch(launch)):
        raise NotFound(f"there is no launch {launch}")
    return LaunchDetail(record, store.timeline(launch), store.alerts_of(launch))


def _plan(configuration: Configuration, reading: Reading, model: str) -> Plan:
    with configuration.own_workspace() as workspace:
        try:
            entry = workspace.swap_config().find(model)
        except InputError as error:
            raise NotFound(str(error)) from error
        return masked_plan(DryRun(workspace, survey(workspace, reading), probing="cache").plan(entry.id))
