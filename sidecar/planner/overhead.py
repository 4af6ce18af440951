"""What a rank takes before the engine looks at free memory: its CUDA context and NCCL."""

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
_STEP_PAST_A_REFUSAL = 256 * MIB


def estimated_context(gpu: Gpu) -> int:
    return _estimates(gpu)[0]


def overhead_on(gpu: Gpu, inputs: PlanInputs) -> Figure:
    """Learned if an engine's log gave it, else measured, else estimated; and never at odds with past outcomes."""
    figure = _measured(gpu, inputs) or _estimated(gpu, inputs)
    if gpu.unified or not inputs.engine.logs_start_memory:
        return figure
    for record, plan in reversed(inputs.alike()):
        planned = next((each for each in plan.gpus if each.index == gpu.index), None)
        if planned and not record.seen.disturbed:
            figure = _corrected(figure, record.seen, plan, planned, _saved_by_tuning(plan, inputs))
    return figure


def nccl_after_the_snapshot(gpu: Gpu, inputs: PlanInputs) -> int:
    """Older engines set NCCL up later, and so charge it to their budget."""
    return 0 if _nccl_comes_first(inputs) or inputs.launch.args.ranks == 1 else _estimates(gpu)[1]


def _corrected(figure: Figure, seen: Seen, plan: Plan, planned: GpuPlan, saved: int) -> Figure:
    logged = next((each.overhead for each in seen.gpus if each.index == planned.index), None)
    if logged is not None and logged > 0:
        return Figure(logged + saved, "learned")
    value = plan.utilization.planned
    if value is None or plan.utilization.limit is None or seen.utilization not in (None, value):
        return figure
    strays = sum(stray.bytes for stray in seen.strays if stray.gpu == planned.index and not stray.late)
    spare = planned.free - strays - int(value * planned.total) + saved
    if seen.ready_after is not None and 0 <= spare < figure.bytes:
        return Figure(max(0, spare - MIB), "learned")
    was_unforeseen = seen.cause == "refused" and spare >= figure.bytes and not (seen.strays or seen.reported_free)
    if was_unforeseen and planned.index == plan.limiting_gpu and all(each.overhead is None for each in seen.gpus):
        return Figure(spare + _STEP_PAST_A_REFUSAL, "learned")
    return figure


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
