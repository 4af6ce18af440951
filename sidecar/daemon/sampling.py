"""Readings through a child process, which is replaced when NVML hangs, crashes or fails to start."""

import asyncio
import logging
from asyncio.subprocess import DEVNULL, PIPE, Process
from contextlib import suppress

from sidecar.core.clock import uptime
from sidecar.core.readings import Reading
from sidecar.daemon.status_cache import Counters
from sidecar.daemon.tasks import Backoff
from sidecar.host import sampler
from sidecar.preflight.light_imports import prefer_light_imports

log = logging.getLogger(__name__)

FIRST_ANSWER_SECONDS = 30.0  # without persistence mode, NVML starts each card in turn
ANSWER_SECONDS = 10.0
PATIENCE_SECONDS = 1.0  # a round goes on without a slower answer, and a later one collects it
REAPING_SECONDS = 1.0
MOST_STUCK = 3  # a child that is stuck in the driver outlives SIGKILL
STEADY_SECONDS = 60.0  # a child that worked this long resets the pauses between replacements


class Sampler:
    def __init__(self, counters: Counters) -> None:
        self.problem: str | None = None  # why no readings come
        self._counters = counters
        self._child: Process | None = None
        self._born = 0.0
        self._killed: list[Process] = []
        self._pauses = Backoff(1, 120)
        self._next_start = 0.0
        self._question: asyncio.Task[Reading | None] | None = None

    @property
    def is_waiting(self) -> bool:
        return self._question is not None

    async def read(self) -> Reading | None:
        """None if the child has not answered yet, or if `problem` says why it will not."""
        self._question = question = self._question or asyncio.create_task(self._ask())
        await asyncio.wait([question], timeout=PATIENCE_SECONDS)
        if not question.done():
            return None
        self._question = None
        return question.result()

    async def close(self) -> None:
        if self._question:
            self._question.cancel()
        if child := self._child:
            self._end_child()
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(child.wait(), REAPING_SECONDS)

    async def _ask(self) -> Reading | None:
        is_new = self._child is None
        if is_new and not self._may_start():
            return None
        limit = FIRST_ANSWER_SECONDS if is_new else ANSWER_SECONDS
        try:
            reading = await asyncio.wait_for(_answer(self._child or await self._start()), limit)
        except asyncio.TimeoutError:
            self._failed(f"NVML did not answer within {limit:g} s")
        except (asyncio.IncompleteReadError, ConnectionError):
            self._failed("the process that reads NVML crashed")
        except (OSError, ValueError) as error:
            self._failed(f"the process that reads NVML failed: {error}")
        else:
            self._answered(reading, is_new)
            return reading
        return None

    def _may_start(self) -> bool:
        self._killed = [child for child in self._killed if child.returncode is None]
        return len(self._killed) < MOST_STUCK and uptime() >= self._next_start

    async def _start(self) -> Process:
        self._counters.sampler_restarts += self._born > 0
        self._born = uptime()
        command = sampler.command(first=prefer_light_imports)
        self._child = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
        return self._child

    def _answered(self, reading: Reading, is_new: bool) -> None:
        self._counters.samples += 1
        if self.problem:
            log.info("Sampling works again.")
        self.problem = None
        if not reading.error and not any(gpu.error for gpu in reading.gpus):
            if uptime() - self._born > STEADY_SECONDS:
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
            with suppress(ProcessLookupError):
                child.kill()


async def _answer(child: Process) -> Reading:
    assert child.stdin and child.stdout
    child.stdin.write(sampler.REQUEST)
    size = sampler.body_size(await child.stdout.readexactly(sampler.HEADER_SIZE))
    return sampler.decode(await child.stdout.readexactly(size))
