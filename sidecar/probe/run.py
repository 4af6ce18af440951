"""One run of the probe: its steps, and the memory after each."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass

from sidecar.core.probes import ProbeResult, RankProbe
from sidecar.core.units import MIB
from sidecar.probe.layout import Layout
from sidecar.probe.meter import Meter
from sidecar.probe.program import CheckAllReduce, Join, LoadNccl, OpenContext, TimeAllReduce
from sidecar.probe.ranks import RankProcesses
from sidecar.probe.safety import AllReduceError, NotNowError, ProbeError, TimeLimit, lack_of_memory

# NCCL picks its protocol by size and connects on first use, so its memory shows only after both.
SMALL = 8192
LARGE = 16 * MIB
MOST_REPEATS = 2000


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
        if [
            answer.uuid for answer in processes.ask("making the CUDA contexts", OpenContext(layout.uuids))
        ] != layout.uuids:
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
