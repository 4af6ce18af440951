"""The round: take a reading, give it to the watcher, publish the status, and start the polls that it asks for."""

import asyncio
import logging
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial

import aiohttp

from sidecar import __version__
from sidecar.core.clock import uptime
from sidecar.core.errors import InputError
from sidecar.core.readings import Reading
from sidecar.core.records import LaunchRecord
from sidecar.core.secrets import mask_text
from sidecar.core.status import Alert, Status
from sidecar.daemon.probing import Prober
from sidecar.daemon.queries import NotFound, Queries
from sidecar.daemon.sampling import Sampler
from sidecar.daemon.shared import StatusCache, WatcherThread
from sidecar.daemon.swap_link import SwapLink
from sidecar.daemon.tasks import Busy, InterruptibleSleep, Tasks, Workers
from sidecar.daemon.webhook import Webhook
from sidecar.engines.metrics import read_metrics
from sidecar.host.nvml import MODULE_VARIABLE
from sidecar.launch.container.lookup import find_containers
from sidecar.state.database import StateError
from sidecar.state.signals import is_enabled
from sidecar.watch.polls import Poll, Requests
from sidecar.watch.watcher import Watcher

log = logging.getLogger(__name__)

FAST_INTERVAL = 0.1
SHORTEST_GAP = 0.02  # however often the wrapper wakes the daemon
ANSWER_SECONDS = 5.0
LARGEST_ANSWER = 4 * 2**20


@lru_cache
def _warn_once(problem: str) -> None:
    log.warning("Looking for a container: %s.", problem)


class Pollers:
    """What is still under way is not started twice. What fails is left: the watcher asks again."""

    def __init__(self, watcher_thread: WatcherThread, queries: Queries, session: aiohttp.ClientSession) -> None:
        self._watcher_thread = watcher_thread
        self._queries = queries
        self._session = session
        self._tasks = Tasks()
        self._container_threads = Workers("containers", threads=2, most_jobs=16)

    def start(self, requests: Requests, failed: list[LaunchRecord]) -> None:
        for record in failed:
            self._tasks.start(f"the cure for launch {record.id}", partial(self._cure, record))
        for poll in requests.health:
            self._tasks.start(f"the health poll of launch {poll.launch}", partial(self._health, poll))
        for poll in requests.metrics:
            self._tasks.start(f"the metrics poll of launch {poll.launch}", partial(self._metrics, poll))
        for record in requests.containers:
            self._tasks.start(f"the container look-up of launch {record.id}", partial(self._containers, record))
        for record in requests.unwrapped:
            self._tasks.start(f"the description of launch {record.id}", partial(self._describe, record))
        for record in requests.plans:
            self._tasks.start(f"the dry run for launch {record.id}", partial(self._plan, record))

    async def close(self) -> None:
        await self._tasks.close()
        self._container_threads.close()

    async def _health(self, poll: Poll) -> None:
        is_healthy = await self._get(poll.url) is not None
        await self._watcher_thread.call(Watcher.health_answer, poll.launch, is_healthy)

    async def _metrics(self, poll: Poll) -> None:
        if body := await self._get(poll.url):
            text = body.decode(errors="replace")
            await self._watcher_thread.call(lambda watcher: watcher.engine_report(poll.launch, read_metrics(text)))

    async def _containers(self, record: LaunchRecord) -> None:
        with suppress(Busy):
            found = await self._container_threads.run(find_containers, record, _warn_once)
            await self._watcher_thread.call(Watcher.found_containers, record.id, found)

    async def _describe(self, record: LaunchRecord) -> None:
        with suppress(Busy, InputError, StateError):
            if description := await self._queries.description(record.leader):
                await self._watcher_thread.call(Watcher.described, record.id, description)

    async def _plan(self, record: LaunchRecord) -> None:
        with suppress(Busy, NotFound, InputError, StateError):
            await self._watcher_thread.call(Watcher.fresh_plan, record.id, await self._queries.plan(record.model))

    async def _cure(self, record: LaunchRecord) -> None:
        with suppress(Busy, StateError):
            since, detector = await self._queries.since(record), self._watcher_thread.monitor.failed_launches
            await self._watcher_thread.call(lambda _: detector.answer(record, since))

    async def _get(self, url: str) -> bytes | None:
        """The start of a 200 answer's body. No redirect is followed: it might lead to a route that starts a model."""
        body = bytearray()
        limit = aiohttp.ClientTimeout(total=ANSWER_SECONDS)
        try:
            async with self._session.get(url, allow_redirects=False, timeout=limit) as answer:
                if answer.status != 200:
                    return None
                while len(body) < LARGEST_ANSWER and (chunk := await answer.content.read(LARGEST_ANSWER - len(body))):
                    body += chunk
        except (aiohttp.ClientError, asyncio.TimeoutError, OSError, ValueError):
            return None
        return bytes(body)


@dataclass
class _Update:
    status: Status
    requests: Requests
    failed: list[LaunchRecord]  # whose cure is to be worked out
    alerts: list[Alert]  # those that opened or closed
    notes: list[str]


@dataclass
class SampleLoop:
    watcher_thread: WatcherThread
    status_cache: StatusCache
    sampler: Sampler
    link: SwapLink
    pollers: Pollers
    prober: Prober
    webhook: Webhook
    pause: InterruptibleSleep
    last_round: float = 0.0  # monotonic, as systemd's watchdog is
    _sampled: float | None = None
    _records_changed: bool = False

    def reread_records(self) -> None:
        """A launch's record may have changed: the next round begins at once, and reads the records first."""
        self._records_changed = True
        self.pause.wake()

    async def run(self) -> None:
        while True:
            began = self.last_round = time.monotonic()
            is_fast = await self._round()
            interval = FAST_INTERVAL if is_fast else self.watcher_thread.configuration.settings.sample_interval
            await asyncio.sleep(max(0, began + SHORTEST_GAP - time.monotonic()))
            await self.pause.sleep(0 if self.sampler.is_waiting else began + interval - time.monotonic())

    async def _round(self) -> bool:
        """True while a launch is starting."""
        if self._records_changed:
            self._records_changed = False
            await self.watcher_thread.call(Watcher.reload)
        reading = await self.sampler.read()
        if reading:
            self.watcher_thread.reading, self._sampled = reading, uptime()
        elif self.sampler.problem:
            # Launches still start and end while the GPUs cannot be read.
            reading = self.watcher_thread.reading = Reading(
                time=time.time(), uptime=uptime(), error=self.sampler.problem
            )
        update = await self.watcher_thread.call(self._observe, reading)
        self._publish(update.status)
        self.link.follow_logs(update.requests.logs)
        self.pollers.start(update.requests, update.failed)
        for note in update.notes:
            log.info("%s", note)
        for alert in update.alerts:
            self._announce(alert)
        return update.requests.fast or bool(update.failed)

    def _observe(self, watcher: Watcher, reading: Reading | None) -> _Update:
        monitor = self.watcher_thread.monitor
        if reading:
            monitor.update(watcher.observe(reading))
        status = Status(
            version=__version__,
            time=time.time(),
            simulated=bool(os.environ.get(MODULE_VARIABLE)),
            enabled=is_enabled(self.watcher_thread.configuration.workspace.state_dir),
            gpus=watcher.gpus(),
            models=watcher.models(),
            alerts=monitor.alerts(),
        )
        failed = monitor.failed_launches.take_requests()
        return _Update(status, watcher.take_requests(), failed, monitor.take_changes(), watcher.take_notes())

    def _publish(self, status: Status) -> None:
        previous = self.status_cache.status()
        status.swap = mask_text(self.link.state)
        status.error = self.watcher_thread.reading.error if self.watcher_thread.reading else None
        if self.sampler.problem:
            status.gpus = previous.gpus  # the last that were seen; the status gives their age
        elif status.error and status.error != previous.error:
            log.warning("The GPUs cannot be read: %s", status.error)
        self.status_cache.sample_interval = self.watcher_thread.configuration.settings.sample_interval
        self.status_cache.publish(status, self._sampled)
        self.prober.notice(self.status_cache.status())

    def _announce(self, alert: Alert) -> None:
        if alert.closed is None:
            self.status_cache.counters.alerts[alert.kind] += 1
            log.warning("Alert (%s): %s %s", alert.kind, alert.message, alert.cure)
        else:
            log.info("Alert closed (%s): %s", alert.kind, alert.message)
        self.webhook.announce(alert)
