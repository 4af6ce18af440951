"""Readings through a child process, which is replaced when NVML hangs, crashes or fails to start."""

import asyncio
import logging

from sidecar.core.clock import uptime
from sidecar.core.readings import Reading
from sidecar.daemon.shared import Counters
from sidecar.daemon.tasks import Backoff
from sidecar.host.isolated import NvmlChild, ReadingRequest

log = logging.getLogger(__name__)

FIRST_ANSWER_SECONDS = 30.0  # without persistence mode, NVML starts each card in turn
ANSWER_SECONDS = 10.0
WAIT_SECONDS = 1.0  # the sample loop goes on without a slower answer, and collects it on a later pass
MOST_STUCK = 3  # a child that is stuck in the driver outlives SIGKILL
STEADY_SECONDS = 60.0  # a child that worked this long resets the pauses between replacements


class Sampler:
    def __init__(self, counters: Counters) -> None:
        self.problem: str | None = None  # why no readings come
        self._counters = counters
        self._child: NvmlChild | None = None
        self._started_at = 0.0
        self._killed: list[NvmlChild] = []
        self._pauses = Backoff(1, 120)
        self._next_start = 0.0
        self._request: asyncio.Task[Reading | None] | None = None

    @property
    def is_waiting(self) -> bool:
        return self._request is not None

    async def read(self) -> Reading | None:
        """None if the child has not answered yet, or if `problem` says why it will not."""
        self._request = request = self._request or asyncio.create_task(self._ask())
        await asyncio.wait([request], timeout=WAIT_SECONDS)
        if not request.done():
            return None
        self._request = None
        return request.result()

    async def close(self) -> None:
        if self._request:
            self._request.cancel()
            await asyncio.wait([self._request])
        if self._child:
            self._child.close()

    async def _ask(self) -> Reading | None:
        self._killed = [child for child in self._killed if child.process.poll() is None]
        is_new = self._child is None
        if is_new and not self._may_start():
            return None
        limit = FIRST_ANSWER_SECONDS if is_new else ANSWER_SECONDS
        try:
            reading = await asyncio.wait_for(_answer(self._child or self._start()), limit)
        except asyncio.TimeoutError:
            self._failed(f"NVML did not answer within {limit:g} s")
        except ChildProcessError:
            self._failed("the process that reads NVML crashed")
        except OSError as error:
            self._failed(f"the process that reads NVML failed: {error}")
        else:
            self._answered(reading, is_new)
            return reading
        return None

    def _may_start(self) -> bool:
        return len(self._killed) < MOST_STUCK and uptime() >= self._next_start

    def _start(self) -> NvmlChild:
        if self._started_at:
            self._counters.sampler_restarts += 1
        self._started_at = uptime()
        self._child = NvmlChild()
        return self._child

    def _answered(self, reading: Reading, is_new: bool) -> None:
        self._counters.samples += 1
        if self.problem:
            log.info("Sampling works again.")
        self.problem = None
        if not reading.error and not any(gpu.error for gpu in reading.gpus):
            if uptime() - self._started_at > STEADY_SECONDS:
                self._pauses.reset()
        elif is_new:
            self._next_start = uptime() + self._pauses.next()
        elif uptime() >= self._next_start:
            self._end_child()  # a loaded NVML is never reloaded, so only a new process sees a repaired driver

    def _failed(self, problem: str) -> None:
        if problem != self.problem:
            log.warning("Sampling failed: %s.", problem)
        self.problem = problem
        self._next_start = uptime() + self._pauses.next()
        self._end_child()

    def _end_child(self) -> None:
        if child := self._child:
            self._child = None
            self._killed.append(child)
            child.close(timeout=0)


async def _answer(child: NvmlChild) -> Reading:
    loop, readable, descriptor = asyncio.get_running_loop(), asyncio.Event(), child.answers.fileno()
    child.send(ReadingRequest())
    while True:
        loop.add_reader(descriptor, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(descriptor)
        readable.clear()
        if (reading := child.read_available(Reading)) is not None:
            return reading
