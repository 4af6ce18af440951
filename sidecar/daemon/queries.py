"""Answers that take the database or a dry run. Each runs in a worker, with its own connection to the state."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Concatenate, ParamSpec, TypeVar

from msgspec import Struct, structs

from sidecar.core.clock import uptime
from sidecar.core.errors import InputError
from sidecar.core.plans import Plan
from sidecar.core.readings import ProcessId, Reading
from sidecar.core.records import LaunchRecord, Sample
from sidecar.core.status import Alert
from sidecar.daemon.shared import WatcherThread
from sidecar.daemon.tasks import Busy, Workers
from sidecar.diagnosis.cures import Since, find_since
from sidecar.diagnosis.explanation import explain_launch
from sidecar.state.store import unless_broken
from sidecar.survey.cards import survey
from sidecar.survey.dry_run import DryRun, neighbours_in
from sidecar.survey.options import full_plan
from sidecar.survey.packing import Packing, check_packing
from sidecar.survey.planning import masked_plan
from sidecar.survey.workspace import Workspace
from sidecar.watch.watcher import Watcher

P = ParamSpec("P")
T = TypeVar("T")

WATCHER_SECONDS = 0.5  # it may be waiting for a locked database; the stored copy will do then
_NOT_READ = "the GPUs have not been read yet"


class NotFound(Exception):
    """There is no such launch or model."""


class LaunchDetail(Struct):
    launch: LaunchRecord
    samples: list[Sample]
    alerts: list[Alert]
    why: dict[str, object]  # what `sidecar why --json` gives beside the launch


class Queries:
    def __init__(self, watcher_thread: WatcherThread) -> None:
        self._watcher_thread = watcher_thread
        self._readers = Workers("read", most_jobs=128)
        self._planners = Workers("plan", threads=2, most_jobs=32)

    async def launches(self, model: str | None, limit: int) -> list[LaunchRecord]:
        return await self._run(self._readers, lambda workspace: workspace.store.launches(model, limit=limit))

    async def launch(self, launch: int) -> LaunchDetail:
        followed = None
        with suppress(asyncio.TimeoutError):
            followed = await asyncio.wait_for(self._watcher_thread.call(_followed, launch), WATCHER_SECONDS)
        return await self._run(self._readers, _detail, launch, followed, self._latest_reading())

    async def since(self, record: LaunchRecord) -> Since:
        """For the model's latest launch, which failed."""
        return await self._run(self._planners, find_since, record, [], self._latest_reading())

    async def plan(self, model: str, *, with_options: bool = False) -> Plan:
        """A dry run on the latest reading. It never probes."""
        return await self._run(self._planners, _plan, self._reading_or_busy(), model, with_options)

    async def together(self) -> Packing:
        return await self._run(self._planners, _together, self._reading_or_busy())

    async def description(self, leader: ProcessId) -> LaunchRecord | None:
        """An unwrapped launch's record, with its set-up and plan. None if it does not run its entry as written."""
        tenants = (await self._run(self._planners, survey, self._reading_or_busy())).tenants
        return next((each.record for each in tenants if each.record.leader == leader and each.record.plan), None)

    def close(self) -> None:
        self._readers.close()
        self._planners.close()

    def _reading_or_busy(self) -> Reading:
        if (reading := self._watcher_thread.reading) is None:
            raise Busy(_NOT_READ)
        return reading

    def _latest_reading(self) -> Reading:
        """No request waits for NVML."""
        return self._watcher_thread.reading or Reading(time=time.time(), uptime=uptime(), error=_NOT_READ)

    async def _run(
        self, workers: Workers, use: Callable[Concatenate[Workspace, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        configuration = self._watcher_thread.configuration

        def job() -> T:
            with configuration.own_workspace() as workspace:
                return use(workspace, *args, **kwargs)

        return await workers.run(job)


def _followed(watcher: Watcher, launch: int) -> tuple[LaunchRecord, list[Sample]] | None:
    found = watcher.followed(launch)
    return (found[0], list(found[1])) if found else None


def _detail(
    workspace: Workspace, launch: int, followed: tuple[LaunchRecord, list[Sample]] | None, reading: Reading
) -> LaunchDetail:
    store = workspace.store
    if followed:
        (record, samples), alerts = followed, unless_broken(lambda: store.alerts_of(launch)) or []
    elif stored := store.launch(launch):
        record, samples, alerts = stored, store.timeline(launch), store.alerts_of(launch)
    else:
        raise NotFound(f"there is no launch {launch}")
    why = structs.asdict(explain_launch(workspace, record, reading))
    return LaunchDetail(why.pop("launch"), samples, alerts, why)


def _together(workspace: Workspace, reading: Reading) -> Packing:
    snapshot = survey(workspace, reading).snapshot
    return check_packing(neighbours_in(workspace, snapshot), snapshot)


def _plan(workspace: Workspace, reading: Reading, model: str, with_options: bool) -> Plan:
    try:
        entry = workspace.swap_config().find(model)
    except InputError as error:
        raise NotFound(str(error)) from error
    dry_run = DryRun(workspace, survey(workspace, reading), may_run=False)
    return masked_plan(full_plan(dry_run, entry.id) if with_options else dry_run.plan(entry.id))
