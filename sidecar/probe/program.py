"""The probe's own processes. Standard library only: this text also runs inside images.

A leader, which never touches a GPU, forks the ranks and copies each order from its stdin to all of them. Each rank
answers with a line of JSON on stdout. When stdin closes the leader kills the ranks, whatever they are stuck in, and
if the leader dies the kernel does.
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
from typing import Any

PR_SET_PDEATHSIG = 1
PR_SET_NAME = 15
PATTERN_FLOATS = 1000  # no power of two, so that a chunk in the wrong place shows
POLL_SECONDS = 0.05
REAPING_SECONDS = 10.0


class Rank:
    """Each public method is an order, and returns its part of the answer."""

    def __init__(self, job: dict[str, Any], rank: int) -> None:
        self._job, self._rank, self._ranks = job, rank, len(job["ranks"])
        os.environ.update(job["ranks"][rank]["env"])
        self._driver = _driver_class(job)()

    def context(self) -> dict[str, Any]:
        return {"uuid": self._driver.open_context(self._job["ranks"][self._rank]["uuid"])}

    def load_nccl(self, path: str, communicators: int) -> dict[str, Any]:
        version = self._driver.load_nccl(path)
        ids = [self._driver.unique_id().hex() for _ in range(communicators)] if self._rank == 0 else []
        return {"nccl": version, "ids": ids}

    def join(self, unique_id: str) -> dict[str, Any]:
        self._driver.join(bytes.fromhex(unique_id), self._rank, self._ranks)
        return {}

    def all_reduce(self, sizes: list[int]) -> dict[str, Any]:
        own, expected = _pattern(self._rank + 1), _pattern(self._ranks * (self._ranks + 1) // 2)
        copies = [max(1, size // len(own)) for size in sizes]
        # A list, not a generator: a rank that stopped at a wrong result would leave the others waiting.
        correct = [self._driver.all_reduce(own, count) == expected * count for count in copies]
        return {"correct": all(correct)}

    def time_all_reduce(self, size: int, repeats: int) -> dict[str, Any]:
        return {"seconds": self._driver.time_all_reduce(size, repeats)}


def _pattern(factor: int) -> bytes:
    return struct.pack(f"{PATTERN_FLOATS}f", *range(factor, factor * (PATTERN_FLOATS + 1), factor))


def _driver_class(job: dict[str, Any]) -> Any:
    if job["driver_module"]:
        sys.path += job["module_path"]
        return __import__(job["driver_module"], fromlist=["Driver"]).Driver
    scope: dict[str, Any] = {"__name__": "native"}
    exec(job["driver_source"], scope)
    return scope["Driver"]


def _answer(answers: int, rank: int, **fields: object) -> None:
    os.write(answers, json.dumps({"rank": rank, **fields}).encode() + b"\n")  # one short write, so lines never mix


def _serve(job: dict[str, Any], number: int, orders: int, answers: int) -> None:
    try:
        rank = Rank(job, number)
        _answer(answers, number, pid=os.getpid())
        with open(orders, "rb") as lines:
            for line in lines:
                order, arguments = json.loads(line)
                _answer(answers, number, **getattr(rank, order)(**arguments))
    except Exception as error:
        _answer(answers, number, error=ascii(str(error) or error)[1:-1][:500])


def _fork_rank(job: dict[str, Any], number: int, answers: int, libc: ctypes.CDLL) -> tuple[int, int]:
    """The rank's PID, and where to write its orders."""
    leader = os.getpid()
    reader, writer = os.pipe()
    if pid := os.fork():
        os.close(reader)
        return pid, writer
    try:
        libc.prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if job["lock"] is not None:
            os.close(job["lock"])  # a rank that a sick driver never lets go must not block probes for good
        if os.getppid() == leader:
            _serve(job, number, reader, answers)
    finally:
        os._exit(1)


def _relay(ranks: dict[int, int], orders: list[int], answers: int, deadline: float) -> None:
    while time.monotonic() < deadline:
        if select.select([0], [], [], POLL_SECONDS)[0]:
            data = os.read(0, 65536)
            if not data:
                return
            for descriptor in orders:
                with suppress(BrokenPipeError):
                    os.write(descriptor, data)
        for number, status in _reap(ranks):
            how = f"signal {os.WTERMSIG(status)}" if os.WIFSIGNALED(status) else f"status {os.WEXITSTATUS(status)}"
            _answer(answers, number, error=f"it ended with {how}")


def _reap(ranks: dict[int, int]) -> list[tuple[int, int]]:
    """Removes the ranks that have ended, and returns their numbers and statuses."""
    waited = [os.waitpid(pid, os.WNOHANG) for pid in ranks]
    return [(ranks.pop(pid), status) for pid, status in waited if pid]


def lead(job: dict[str, Any]) -> None:
    libc = ctypes.CDLL(None)
    libc.prctl(PR_SET_NAME, job["name"].encode())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # an ignored SIGCHLD is inherited, and breaks waitpid
    answers = os.dup(1)
    os.dup2(2, 1)  # NCCL logs to stdout
    ranks: dict[int, int] = {}
    orders = []
    try:
        for number in range(len(job["ranks"])):
            pid, writer = _fork_rank(job, number, answers, libc)
            ranks[pid] = number
            orders.append(writer)
        with suppress(BrokenPipeError):
            _relay(ranks, orders, answers, time.monotonic() + job["seconds"])
    finally:
        for pid in ranks:
            os.kill(pid, signal.SIGKILL)
        deadline = time.monotonic() + REAPING_SECONDS
        while ranks and time.monotonic() < deadline:
            time.sleep(0.002)
            _reap(ranks)
