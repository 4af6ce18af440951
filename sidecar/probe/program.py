"""The probe's own processes. Standard library only: this text also runs inside images.

A leader, which never touches a GPU, forks the ranks and copies each request from its stdin to all of them. Each rank
answers on stdout. A message is one of the records below, as a line of JSON. When stdin closes the leader kills the
ranks, whatever they are stuck in, and if the leader dies the kernel does.
"""

from __future__ import annotations

import ctypes
import json
import os
import select
import signal
import struct
import sys
import time
from contextlib import suppress
from typing import Any, NamedTuple

PR_SET_PDEATHSIG = 1
PR_SET_NAME = 15
PATTERN_FLOATS = 1000  # no power of two, so that a chunk in the wrong place shows
POLL_SECONDS = 0.05
REAPING_SECONDS = 10.0


class Job(NamedTuple):
    """The leader's first line of input."""

    program: str  # this file's text
    name: str
    driver_source: str
    driver_module: str | None  # a stand-in for the driver, found on `module_path`
    module_path: list[str]
    envs: list[dict[str, str]]  # one for each rank
    lock: int | None  # the descriptor of the probe's lock file
    seconds: float  # the leader's own time limit, for a parent that is suspended


class Answer(NamedTuple):
    """A rank's answer to one request."""

    rank: int
    error: str | None = None
    pid: int = 0
    uuid: str = ""
    nccl: str = ""
    ids: tuple[str, ...] = ()
    correct: bool = False
    seconds: float = 0.0


class OpenContext(NamedTuple):
    uuids: list[str]  # by rank

    def run(self, driver: Any, rank: int, ranks: int) -> Answer:
        return Answer(rank, uuid=driver.open_context(self.uuids[rank]))


class LoadNccl(NamedTuple):
    path: str
    communicators: int

    def run(self, driver: Any, rank: int, ranks: int) -> Answer:
        version = driver.load_nccl(self.path)
        ids = tuple(driver.unique_id().hex() for _ in range(self.communicators if rank == 0 else 0))
        return Answer(rank, nccl=version, ids=ids)


class Join(NamedTuple):
    unique_id: str

    def run(self, driver: Any, rank: int, ranks: int) -> Answer:
        driver.join(bytes.fromhex(self.unique_id), rank, ranks)
        return Answer(rank)


class CheckAllReduce(NamedTuple):
    sizes: list[int]

    def run(self, driver: Any, rank: int, ranks: int) -> Answer:
        own, expected = _pattern(rank + 1), _pattern(ranks * (ranks + 1) // 2)
        copies = [max(1, size // len(own)) for size in self.sizes]
        # A list, not a generator: a rank that stopped at a wrong result would leave the others waiting.
        correct = [driver.all_reduce(own, count) == expected * count for count in copies]
        return Answer(rank, correct=all(correct))


class TimeAllReduce(NamedTuple):
    size: int
    repeats: int

    def run(self, driver: Any, rank: int, ranks: int) -> Answer:
        return Answer(rank, seconds=driver.time_all_reduce(self.size, self.repeats))


_REQUESTS: dict[str, Any] = {
    kind.__name__: kind for kind in (OpenContext, LoadNccl, Join, CheckAllReduce, TimeAllReduce)
}


def _pattern(factor: int) -> bytes:
    return struct.pack(f"{PATTERN_FLOATS}f", *range(factor, factor * (PATTERN_FLOATS + 1), factor))


def _driver_class(job: Job) -> Any:
    if job.driver_module:
        sys.path += job.module_path
        return __import__(job.driver_module, fromlist=["Driver"]).Driver
    scope: dict[str, Any] = {"__name__": "native"}
    exec(job.driver_source, scope)
    return scope["Driver"]


def _send(answers: int, answer: Answer) -> None:
    os.write(answers, json.dumps(answer).encode() + b"\n")  # one short write, so lines never mix


def _serve(job: Job, rank: int, requests: int, answers: int) -> None:
    try:
        os.environ.update(job.envs[rank])
        driver = _driver_class(job)()
        _send(answers, Answer(rank, pid=os.getpid()))
        with open(requests, "rb") as lines:
            for kind, fields in map(json.loads, lines):
                _send(answers, _REQUESTS[kind](*fields).run(driver, rank, len(job.envs)))
    except Exception as error:
        _send(answers, Answer(rank, error=ascii(str(error) or error)[1:-1][:500]))


def _fork_rank(job: Job, number: int, answers: int, libc: ctypes.CDLL) -> tuple[int, int]:
    """The rank's PID, and where to write its requests."""
    leader = os.getpid()
    reader, writer = os.pipe()
    if pid := os.fork():
        os.close(reader)
        return pid, writer
    try:
        libc.prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if job.lock is not None:
            os.close(job.lock)  # a rank that is stuck in the driver must not block probes for good
        if os.getppid() == leader:
            _serve(job, number, reader, answers)
    finally:
        os._exit(1)


def _relay(ranks: dict[int, int], requests: list[int], answers: int, deadline: float) -> None:
    while time.monotonic() < deadline:
        if select.select([0], [], [], POLL_SECONDS)[0]:
            data = os.read(0, 65536)
            if not data:
                return
            for descriptor in requests:
                with suppress(BrokenPipeError):
                    os.write(descriptor, data)
        for number, status in _reap(ranks):
            how = f"signal {os.WTERMSIG(status)}" if os.WIFSIGNALED(status) else f"status {os.WEXITSTATUS(status)}"
            _send(answers, Answer(number, error=f"it ended with {how}"))


def _reap(ranks: dict[int, int]) -> list[tuple[int, int]]:
    """Removes the ranks that have ended, and returns their numbers and statuses."""
    waited = [os.waitpid(pid, os.WNOHANG) for pid in ranks]
    return [(ranks.pop(pid), status) for pid, status in waited if pid]


def lead(job: Job) -> None:
    libc = ctypes.CDLL(None)
    libc.prctl(PR_SET_NAME, job.name.encode())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # an ignored SIGCHLD is inherited, and breaks waitpid
    answers = os.dup(1)
    os.dup2(2, 1)  # NCCL logs to stdout
    ranks: dict[int, int] = {}
    requests = []
    try:
        for number in range(len(job.envs)):
            pid, writer = _fork_rank(job, number, answers, libc)
            ranks[pid] = number
            requests.append(writer)
        with suppress(BrokenPipeError):
            _relay(ranks, requests, answers, time.monotonic() + job.seconds)
    finally:
        for pid in ranks:
            os.kill(pid, signal.SIGKILL)
        deadline = time.monotonic() + REAPING_SECONDS
        while ranks and time.monotonic() < deadline:
            time.sleep(0.002)
            _reap(ranks)
