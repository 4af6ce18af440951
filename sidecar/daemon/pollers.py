"""Doing what the watcher asks for: polls of the engines' own ports, container look-ups and dry runs."""

import asyncio
from contextlib import suppress
from functools import partial

import aiohttp

from sidecar.core.errors import InputError
from sidecar.core.records import LaunchRecord
from sidecar.daemon.queries import NotFound, Queries
from sidecar.daemon.tasks import Busy, Tasks, Workers
from sidecar.daemon.watcher_thread import WatcherThread
from sidecar.engines.metrics import read_metrics
from sidecar.launch.containers import find_containers
from sidecar.state.database import StateError
from sidecar.watch.polls import Poll, Requests
from sidecar.watch.watcher import Watcher

ANSWER_SECONDS = 5.0
LARGEST_ANSWER = 4 * 2**20


class Pollers:
    """What is still under way is not started twice. What fails is left: the watcher asks again."""

    def __init__(self, watcher_thread: WatcherThread, queries: Queries, session: aiohttp.ClientSession) -> None:
        self._watcher_thread = watcher_thread
        self._queries = queries
        self._session = session
        self._tasks = Tasks()
        self._lookers = Workers("containers", threads=2, most_jobs=16)

    def start(self, wants: Requests) -> None:
        for poll in wants.health:
            self._tasks.start(f"the health poll of launch {poll.launch}", partial(self._health, poll))
        for poll in wants.metrics:
            self._tasks.start(f"the metrics poll of launch {poll.launch}", partial(self._metrics, poll))
        for record in wants.containers:
            self._tasks.start(f"the container look-up of launch {record.id}", partial(self._containers, record))
        for record in wants.plans:
            self._tasks.start(f"the dry run for launch {record.id}", partial(self._plan, record))

    async def close(self) -> None:
        await self._tasks.close()
        self._lookers.close()

    async def _health(self, poll: Poll) -> None:
        is_healthy = await self._get(poll.url) is not None
        await self._watcher_thread.call(Watcher.health_answer, poll.launch, is_healthy)

    async def _metrics(self, poll: Poll) -> None:
        if body := await self._get(poll.url):
            text = body.decode(errors="replace")
            await self._watcher_thread.call(lambda watcher: watcher.engine_report(poll.launch, read_metrics(text)))

    async def _containers(self, record: LaunchRecord) -> None:
        with suppress(Busy):
            await self._watcher_thread.call(
                Watcher.found_containers, record.id, await self._lookers.run(find_containers, record)
            )

    async def _plan(self, record: LaunchRecord) -> None:
        with suppress(Busy, NotFound, InputError, StateError):
            await self._watcher_thread.call(Watcher.fresh_plan, record.id, await self._queries.plan(record.model))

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
