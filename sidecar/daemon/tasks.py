"""Background tasks, worker threads and pauses."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

log = logging.getLogger(__name__)

LONGEST_PAUSE = 30.0  # between two starts of a task that keeps failing

Work = Callable[[], Awaitable[object]]
P = ParamSpec("P")
T = TypeVar("T")


class Backoff:
    """Each pause is twice the last, up to `longest`."""

    def __init__(self, first: float, longest: float) -> None:
        self._first, self._longest = first, longest
        self._pause = first

    def next(self) -> float:
        pause, self._pause = self._pause, min(self._pause * 2, self._longest)
        return pause

    def reset(self) -> None:
        self._pause = self._first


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


class Tasks:
    """At most one task for each key."""

    def __init__(self) -> None:
        self._running: dict[str, asyncio.Task[None]] = {}

    def start(self, key: str, work: Work) -> None:
        """Runs `work` once, unless the last task of this key is still at it."""
        if key not in self._running:
            self._running[key] = asyncio.create_task(self._once(key, work))

    def keep(self, key: str, work: Work) -> None:
        """Runs `work`, and again after any fault."""
        self.start(key, lambda: _until_done(key, work))

    def cancel_all_but(self, keys: Collection[str]) -> None:
        for key in [key for key in self._running if key not in keys]:
            self._running.pop(key).cancel()

    async def close(self) -> None:
        tasks, self._running = set(self._running.values()), {}
        while tasks:  # before Python 3.12, `wait_for` can swallow a cancellation
            for task in tasks:
                task.cancel()
            _, tasks = await asyncio.wait(tasks, timeout=1)

    async def _once(self, key: str, work: Work) -> None:
        try:
            await work()
        except Exception:
            log.exception("A fault in %s.", key)
        finally:
            if self._running.get(key) is asyncio.current_task():
                del self._running[key]


async def _until_done(key: str, work: Work) -> None:
    pauses, clock = Backoff(1, LONGEST_PAUSE), asyncio.get_running_loop().time
    while True:
        began = clock()
        try:
            await work()
            return
        except Exception:
            log.exception("A fault in %s; starting it again.", key)
        if clock() - began > LONGEST_PAUSE:
            pauses.reset()
        await asyncio.sleep(pauses.next())


class InterruptibleSleep:
    """A sleep that others can cut short. A wake-up that comes before the sleep is not lost."""

    def __init__(self) -> None:
        self._woken = asyncio.Event()

    def wake(self) -> None:
        self._woken.set()

    async def sleep(self, seconds: float) -> None:
        timer = asyncio.get_running_loop().call_later(seconds, self.wake)
        try:
            await self._woken.wait()
        finally:
            timer.cancel()
            self._woken.clear()
