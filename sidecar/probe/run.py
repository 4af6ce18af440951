"""One run of the probe: its steps, and the memory after each."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass

from sidecar.core.probes import ProbeResult, RankProbe
from sidecar.core.units import MIB
from sidecar.probe.layout import Layout
from sidecar.probe.meter import Meter
from sidecar.probe.safety import AllReduceError, Limit, NotNowError, ProbeError, lack_of_memory
from sidecar.probe.team import Team

# NCCL picks its protocol by size and connects on first use, so its memory shows only after both.
SMALL = 8192
LARGE = 16 * MIB
MOST_REPEATS = 2000


@dataclass(frozen=True)
class Timing:
    """The work spent on each of latency and bandwidth. The best round counts."""

    sample_loop: int
    round_seconds: float


QUICK = Timing(sample_loop=1, round_seconds=0.01)
STEADY = Timing(sample_loop=7, round_seconds=0.06)


@dataclass(frozen=True)
class Run:
    limit: Limit
    timing: Timing
    progress: Callable[[str], None]
    lock: int | None

    def measure(self, layout: Layout, patience: float | None = None) -> ProbeResult:
        """Returns or raises only when the processes are gone and their memory is back."""
        self.limit.check("starting the ranks")
        with ExitStack() as cleanup:
            meter = cleanup.enter_context(closing(Meter(layout, self.limit)))
            team = cleanup.enter_context(closing(Team(layout, self.limit, self.lock)))
            self.progress("starting the ranks")
            pids = [answer.pid for answer in team.collect("loading CUDA")]
            if reason := lack_of_memory(layout.gpus, meter.begin(pids).gpus):
                raise NotNowError(reason)
            return self._steps(layout, team, meter, patience)

    def _steps(self, layout: Layout, team: Team, meter: Meter, patience: float | None) -> ProbeResult:
        self.progress("making the CUDA contexts")
        if [answer.uuid for answer in team.ask("making the CUDA contexts", "context")] != layout.uuids:
            raise ProbeError("the ranks report other GPUs than the model's")
        usage = meter.usage()
        ranks = [
            RankProbe(rank=rank, gpu=gpu, context=usage[rank].own, total=0) for rank, gpu in enumerate(layout.gpus)
        ]
        result = ProbeResult(time=time.time(), ranks=ranks)
        if layout.communicators:
            self._use_nccl(layout, team, meter, patience, result)
            usage = meter.usage()
        for rank, used in zip(ranks, usage, strict=True):
            rank.total, rank.elsewhere = used.own, used.elsewhere
        return result

    def _use_nccl(self, layout: Layout, team: Team, meter: Meter, patience: float | None, result: ProbeResult) -> None:
        first = team.ask("loading NCCL", "load_nccl", path=layout.nccl_library, communicators=layout.communicators)[0]
        if len(first.ids) != layout.communicators:
            raise ProbeError("rank 0 gave no IDs for the communicators")
        for number, unique_id in enumerate(first.ids, 1):
            self.progress(f"communicator {number} of {len(first.ids)}, with a checked all-reduce")
            team.ask("making a communicator", "join", unique_id=unique_id)
            after_init = meter.usage() if number == 1 else None
            answers = team.ask("running an all-reduce", "all_reduce", patience=patience, sizes=[SMALL, LARGE])
            if not all(answer.correct for answer in answers):
                raise AllReduceError("the all-reduce gave a wrong result")
            if after_init:
                for rank, before, after in zip(result.ranks, after_init, meter.usage(), strict=True):
                    rank.after_init, rank.after_all_reduce = before.own, after.own
                self.progress("timing the all-reduce")
                result.latency = self._seconds_for(SMALL, team, patience)
                result.bandwidth = LARGE / self._seconds_for(LARGE, team, patience)
        result.nccl, result.transport = first.nccl, team.transport

    def _seconds_for(self, size: int, team: Team, patience: float | None) -> float:
        def timed(repeats: int) -> float:
            answers = team.ask(
                "timing the all-reduce", "time_all_reduce", patience=patience, size=size, repeats=repeats
            )
            seconds = min(answer.seconds for answer in answers)  # the others began earlier, and waited for this one
            if seconds <= 0:
                raise ProbeError("a rank gave no time for the all-reduce")
            return seconds

        best = timed(1)
        if best > self.timing.sample_loop * self.timing.round_seconds:
            return best  # one is as long as all the rounds together
        for _ in range(self.timing.sample_loop):
            best = min(best, timed(max(1, min(MOST_REPEATS, int(self.timing.round_seconds / best)))))
        return best
