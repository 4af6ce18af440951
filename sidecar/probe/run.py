"""One run of the probe: its steps, and how much of its card each rank takes after each."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import NamedTuple

from sidecar.core.probes import PROBE_NAME, ProbeResult, RankProbe
from sidecar.core.readings import GpuReading, Reading
from sidecar.core.units import MIB
from sidecar.host.isolated import NvmlChild, ReadingRequest
from sidecar.host.processes import innermost_pid
from sidecar.probe.layout import Layout
from sidecar.probe.program import CheckAllReduce, Join, LoadNccl, OpenContext, TimeAllReduce
from sidecar.probe.ranks import RankProcesses
from sidecar.probe.safety import AllReduceError, NotNowError, ProbeError, TimeLimit, lack_of_memory

# NCCL picks its protocol by size and connects on first use, so its memory shows only after both.
SMALL = 8192
LARGE = 16 * MIB
MOST_REPEATS = 2000
NVML_SECONDS = 10.0
RETURN_SECONDS = 5.0
RETURN_POLL_SECONDS = 0.01
NOISE = 32 * MIB  # far below any context
# A context costs its card a little more than the process list shows (8 MiB on an H100). More is someone else's.
MOST_UNLISTED = 64 * MIB


class Usage(NamedTuple):
    own: int
    elsewhere: dict[int, int]


class Meter:
    """Starts NVML at once, so that it is ready when the ranks are. `close` must follow."""

    def __init__(self, layout: Layout, limit: TimeLimit) -> None:
        self._layout, self._limit = layout, limit
        self._baseline: Reading | None = None
        self._pids: list[int] = []
        self._broken = False
        self._nvml = NvmlChild()
        self._nvml.send(ReadingRequest())
        self._warming = True

    def begin(self, pids: list[int]) -> Reading:
        """Takes the baseline reading. `pids` are the ranks' own, so those inside a container."""
        self._pids = pids
        self._baseline = self._read()
        return self._baseline

    def usage(self) -> list[Usage]:
        assert self._baseline
        return usage_by_rank(self._layout.gpus, self._pids, self._baseline, self._read())

    def close(self) -> None:
        """Call it after the ranks have ended. It waits for their memory, which the driver frees a moment later."""
        try:
            deadline = time.monotonic() + RETURN_SECONDS
            with suppress(ProbeError):
                while not self._broken and not self._memory_is_back() and time.monotonic() < deadline:
                    time.sleep(RETURN_POLL_SECONDS)
        finally:
            self._nvml.close()

    def _memory_is_back(self) -> bool:
        if not self._baseline:
            return True
        now = self._read()
        return all(_lost(index, self._baseline, now) < NOISE for index in self._layout.gpus)

    def _read(self) -> Reading:
        self._broken = True  # until the whole answer has been read
        timeout = min(NVML_SECONDS, max(1.0, self._limit.left()))
        try:
            if self._warming:
                self._warming = False
                self._nvml.receive(Reading, timeout)
            self._nvml.send(ReadingRequest())
            reading = self._nvml.receive(Reading, timeout)
        except OSError as error:
            raise ProbeError(str(error)) from error
        if reading.error:
            raise ProbeError(f"the GPUs cannot be read: {reading.error}")
        for index, uuid in zip(self._layout.gpus, self._layout.uuids, strict=True):
            card = _card(index, reading)
            if card.error or card.uuid != uuid:
                raise ProbeError(f"GPU{index} cannot be read: {card.error or 'it is another card now'}")
        self._broken = False
        return reading


def usage_by_rank(gpus: list[int], pids: list[int], baseline: Reading, now: Reading) -> list[Usage]:
    """By process where NVML lists each rank of a card; otherwise they share the card's change equally."""
    rank_of = {pid: pids.index(inner) for pid in _probe_processes(now) if (inner := innermost_pid(pid)) in pids}
    listed: list[dict[int, int]] = [{} for _ in gpus]
    for card in now.gpus:
        for use in card.uses:
            if use.pid in rank_of and use.bytes:
                listed[rank_of[use.pid]][card.index] = use.bytes
    usages = []
    for gpu, sizes in zip(gpus, listed, strict=True):
        sharers = [other for card, other in zip(gpus, listed, strict=True) if card == gpu]
        lost = _lost(gpu, baseline, now)
        if all(gpu in other for other in sharers):
            unlisted = (lost - sum(other.get(gpu, 0) for other in listed)) // len(sharers)
            own = sizes[gpu] + (unlisted if 0 < unlisted <= MOST_UNLISTED else 0)
            usages.append(Usage(own, {index: size for index, size in sizes.items() if index != gpu}))
            continue
        if lost < NOISE:  # a sandbox may list all its processes as one, which makes the ranks look like a neighbour
            lost = _fall_in_free(gpu, baseline, now)
        if lost <= 0:
            raise ProbeError(f"NVML shows no memory for the probe on GPU{gpu}")
        usages.append(Usage(lost // len(sharers), {}))
    return usages


def _probe_processes(*readings: Reading) -> set[int]:
    return {pid for reading in readings for pid, process in reading.processes.items() if process.name == PROBE_NAME}


def _card(index: int, reading: Reading) -> GpuReading:
    for card in reading.gpus:
        if card.index == index:
            return card
    raise ProbeError(f"GPU{index} is not on this host")


def _fall_in_free(index: int, baseline: Reading, now: Reading) -> int:
    return _card(index, baseline).free - _card(index, now).free


def _lost(index: int, baseline: Reading, now: Reading) -> int:
    """How much less is free on the card, apart from what other processes are seen to have taken or given back."""
    before, after = _card(index, baseline).uses, _card(index, now).uses
    others = {*(use.pid for use in before), *now.processes} - _probe_processes(baseline, now)
    held = [sum(use.bytes or 0 for use in uses if use.pid in others) for uses in (before, after)]
    return _fall_in_free(index, baseline, now) - (held[1] - held[0])


@dataclass(frozen=True)
class Timing:
    """The work spent on each of latency and bandwidth. The best round counts."""

    rounds: int
    round_seconds: float


QUICK = Timing(rounds=1, round_seconds=0.01)
STEADY = Timing(rounds=7, round_seconds=0.06)


@dataclass(frozen=True)
class Run:
    limit: TimeLimit
    timing: Timing
    progress: Callable[[str], None]
    lock: int | None

    def measure(self, layout: Layout, hang_seconds: float | None = None) -> ProbeResult:
        """Returns or raises only when the processes are gone and their memory is back."""
        self.limit.check("starting the ranks")
        with ExitStack() as cleanup:
            meter = cleanup.enter_context(closing(Meter(layout, self.limit)))
            processes = cleanup.enter_context(closing(RankProcesses(layout, self.limit, self.lock)))
            self.progress("starting the ranks")
            pids = [answer.pid for answer in processes.collect("loading CUDA")]
            if reason := lack_of_memory(layout.gpus, meter.begin(pids).gpus):
                raise NotNowError(reason)
            return self._steps(layout, processes, meter, hang_seconds)

    def _steps(self, layout: Layout, processes: RankProcesses, meter: Meter, hang_seconds: float | None) -> ProbeResult:
        self.progress("making the CUDA contexts")
        opened = processes.ask("making the CUDA contexts", OpenContext(layout.uuids))
        if [answer.uuid for answer in opened] != layout.uuids:
            raise ProbeError("the ranks report other GPUs than the model's")
        usage = meter.usage()
        ranks = [
            RankProbe(rank=rank, gpu=gpu, context=usage[rank].own, total=0) for rank, gpu in enumerate(layout.gpus)
        ]
        result = ProbeResult(time=time.time(), ranks=ranks)
        if layout.communicators:
            self._use_nccl(layout, processes, meter, hang_seconds, result)
            usage = meter.usage()
        for rank, used in zip(ranks, usage, strict=True):
            rank.total, rank.elsewhere = used.own, used.elsewhere
        return result

    def _use_nccl(
        self, layout: Layout, processes: RankProcesses, meter: Meter, hang_seconds: float | None, result: ProbeResult
    ) -> None:
        first = processes.ask("loading NCCL", LoadNccl(layout.nccl_library, layout.communicators))[0]
        if len(first.ids) != layout.communicators:
            raise ProbeError("rank 0 gave no IDs for the communicators")
        for number, unique_id in enumerate(first.ids, 1):
            self.progress(f"communicator {number} of {len(first.ids)}, with a checked all-reduce")
            processes.ask("making a communicator", Join(unique_id))
            after_init = meter.usage() if number == 1 else None
            answers = processes.ask("running an all-reduce", CheckAllReduce([SMALL, LARGE]), hang_seconds)
            if not all(answer.correct for answer in answers):
                raise AllReduceError("the all-reduce gave a wrong result")
            if after_init:
                for rank, before, after in zip(result.ranks, after_init, meter.usage(), strict=True):
                    rank.after_init, rank.after_all_reduce = before.own, after.own
                self.progress("timing the all-reduce")
                result.latency = self._seconds_for(SMALL, processes, hang_seconds)
                result.bandwidth = LARGE / self._seconds_for(LARGE, processes, hang_seconds)
        result.nccl, result.transport = first.nccl, processes.transport

    def _seconds_for(self, size: int, processes: RankProcesses, hang_seconds: float | None) -> float:
        def timed(repeats: int) -> float:
            answers = processes.ask("timing the all-reduce", TimeAllReduce(size, repeats), hang_seconds)
            seconds = min(answer.seconds for answer in answers)  # the others began earlier, and waited for this one
            if seconds <= 0:
                raise ProbeError("a rank gave no time for the all-reduce")
            return seconds

        best = timed(1)
        if best > self.timing.rounds * self.timing.round_seconds:
            return best  # one is as long as all the rounds together
        for _ in range(self.timing.rounds):
            best = min(best, timed(max(1, min(MOST_REPEATS, int(self.timing.round_seconds / best)))))
        return best
