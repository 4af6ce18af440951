"""Threads for what may block: the database, files, and other programs."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Busy(Exception):
    """Too many jobs are waiting already."""


class Workers:
    """With one thread, jobs run in the order given."""

    def __init__(self, name: str, threads: int = 1, most_jobs: int | None = None) -> None:
        self._executor = ThreadPoolExecutor(threads, name)
        self._most_jobs = most_jobs
        self._jobs = 0

    async def run(self, job: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        if self._most_jobs is not None and self._jobs >= self._most_jobs:
            raise Busy("the daemon is busy; ask again in a moment")
        self._jobs += 1
        running = asyncio.wrap_future(self._executor.submit(job, *args, **kwargs))
        running.add_done_callback(self._finished)
        return await asyncio.shield(running)  # a job that its caller gave up still counts until it ends

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _finished(self, job: "asyncio.Future[T]") -> None:
        self._jobs -= 1
        if not job.cancelled():
            job.exception()  # or asyncio logs it when the caller is gone
