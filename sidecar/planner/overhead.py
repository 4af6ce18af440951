"""What a rank takes before the engine looks at free memory: its CUDA context and NCCL."""

from msgspec import Struct

from sidecar.core.learned import LAPSES_AFTER
from sidecar.core.plans import Figure, GpuPlan, Plan
from sidecar.core.readings import Gpu
from sidecar.core.records import Seen
from sidecar.core.units import MIB
from sidecar.planner.inputs import PlanInputs

# By compute capability: a context, and NCCL's first communicator. They lean low, so that a guess alone does not
# condemn a value that works. The H100's are measured; the 3090's add up to the 400 MiB that its owners report.
_ESTIMATES = (((9, 0), 520 * MIB, 400 * MIB), ((8, 9), 390 * MIB, 100 * MIB), ((0, 0), 300 * MIB, 100 * MIB))
_FURTHER_COMMUNICATOR = 16 * MIB
_TORCH_KERNELS = 70 * MIB  # loaded by the engine's first all-reduce, which the probe does without torch
_CUBLAS_FROM_HOPPER = 190 * MIB  # measured on an H100; on older cards it is learned at the first launch
_STEP_PAST_A_REFUSAL = 256 * MIB


def estimated_context(gpu: Gpu) -> int:
    return _estimates(gpu)[0]


def stray_size(gpu: Gpu) -> int:
    """Of a CUDA context in which torch has made a stream."""
    return estimated_context(gpu) + _TORCH_KERNELS


def overhead_on(gpu: Gpu, inputs: PlanInputs, *, with_suspicion: bool = True) -> Figure:
    """Learned if an engine's log gave it, else measured, else estimated; and never at odds with past outcomes.

    One refusal that nothing explains is a suspicion, since another program may have caused it.
    """
    figure = _measured(gpu, inputs) or _estimated(gpu, inputs)
    if (gpu.capability or (0, 0)) >= (9, 0) and inputs.engine.cublas_before_snapshot(inputs.launch):
        figure = Figure(figure.bytes + _CUBLAS_FROM_HOPPER, figure.source)
    if gpu.unified or not inputs.engine.logs_start_memory:
        return figure
    starts = [
        _Start(record.seen, plan, card, _saved_by_tuning(plan, inputs))
        for record, plan in reversed(inputs.alike_but_for(inputs.engine.sized_flags))
        for card in plan.gpus
        if card.index == gpu.index and not record.seen.disturbed
    ]
    passed = min((start.spare or 0 for start in starts if start.has_passed), default=gpu.total)
    starts = [start for start in starts if not (start.was_refused_despite(figure) and passed <= (start.spare or 0))]
    if len(odd := [at for at, start in enumerate(starts) if start.was_refused_despite(figure)]) == 1:
        has_lapsed = sum(start.has_passed for start in starts[odd[0] :]) >= LAPSES_AFTER
        if has_lapsed or not with_suspicion:
            del starts[odd[0]]
    for start in starts:
        figure = start.corrected(figure, passed)
    return figure


def nccl_after_the_snapshot(gpu: Gpu, inputs: PlanInputs) -> int:
    """Older engines set NCCL up later, and so charge it to their budget."""
    return 0 if _nccl_comes_first(inputs) or inputs.launch.args.ranks == 1 else _estimates(gpu)[1]


class _Start(Struct):
    """An earlier start, on one card."""

    seen: Seen
    plan: Plan
    card: GpuPlan
    saved: int  # by a tuned setting

    def corrected(self, figure: Figure, most: int) -> Figure:
        """`most` is the most that any start which passed the check can have had."""
        logged = next((each.overhead for each in self.seen.gpus if each.index == self.card.index), None)
        if logged is not None and 0 < logged < self.card.total:
            return Figure(logged + self.saved, "learned")
        if (spare := self.spare) is None:
            return figure
        if self.has_passed and spare < figure.bytes:
            return Figure(max(0, spare - MIB), "learned")
        if self.was_refused_despite(figure):
            return Figure(min(spare + _STEP_PAST_A_REFUSAL, most - MIB), "learned")
        return figure

    @property
    def has_passed(self) -> bool:
        return self.seen.ready_after is not None and self.spare is not None and self.spare >= 0

    def was_refused_despite(self, figure: Figure) -> bool:
        """Whether it would have passed with that overhead, and nothing that was seen says why it did not."""
        seen, spare = self.seen, self.spare
        is_explained = seen.strays or seen.reported_free or any(each.overhead is not None for each in seen.gpus)
        is_suspect = seen.cause == "refused" and not is_explained and self.card.index == self.plan.limiting_gpu
        return is_suspect and spare is not None and spare >= figure.bytes

    @property
    def spare(self) -> int | None:
        """The most overhead with which it would pass the start check. None if there was no such check."""
        value, card = self.plan.utilization.planned, self.card
        if value is None or self.plan.utilization.limit is None or self.seen.utilization not in (None, value):
            return None
        strays = sum(stray.bytes for stray in self.seen.early_strays if stray.gpu == card.index)
        return card.free - strays - int(value * card.total) + self.saved


def _saved_by_tuning(plan: Plan, inputs: PlanInputs) -> int:
    trials = inputs.tuning.trials if inputs.tuning else ()
    return sum(trial.saved for trial in trials if trial.helps and trial.env.items() <= plan.changes.env.items())


def _measured(gpu: Gpu, inputs: PlanInputs) -> Figure | None:
    ranks = inputs.probe.ranks if inputs.probe else []
    own = [rank for rank in ranks if rank.gpu == gpu.index]
    if not own:
        return None
    if len(ranks) == 1 or not _nccl_comes_first(inputs):
        return Figure(sum(rank.context for rank in own), "measured")
    from_others = sum(rank.elsewhere.get(gpu.index, 0) for rank in ranks)
    return Figure(sum(rank.total + _TORCH_KERNELS for rank in own) + from_others, "measured")


def _estimated(gpu: Gpu, inputs: PlanInputs) -> Figure:
    context, nccl = _estimates(gpu)
    count = inputs.engine.communicators(inputs.launch) if _nccl_comes_first(inputs) else 0
    return Figure(context + (nccl + (count - 1) * _FURTHER_COMMUNICATOR if count else 0))


def _estimates(gpu: Gpu) -> tuple[int, int]:
    return next((context, nccl) for since, context, nccl in _ESTIMATES if (gpu.capability or (0, 0)) >= since)


def _nccl_comes_first(inputs: PlanInputs) -> bool:
    return inputs.engine.nccl_before_snapshot(inputs.launch)
