"""How much must stay free beyond the budget. Evidence is kept as room, so it holds whoever else is on the card."""

from msgspec import Struct

from sidecar.core.plans import SAME_VALUE, Figure, Plan
from sidecar.core.records import LaunchRecord, Seen
from sidecar.core.units import MIB
from sidecar.planner.inputs import PlanInputs

MARGIN = 256 * MIB  # beyond the growth that was seen
LEAST_FITTED_ROOM = 820 * MIB  # a light first load says little about the next; only `max` goes closer
AFTER_RUNNING_OUT = 512 * MIB
_CROWDING = 128 * MIB


class RoomEvidence(Struct, kw_only=True):
    least: int = 0  # called for by running out of memory
    ran_out: float | None = None
    growth: int | None = None
    served: list[int] = []  # each room in which load was served
    estimate: int

    def wanted(self, *, closely: bool = False) -> Figure:
        if self.growth is None:
            return Figure(self.least, "learned") if self.least > self.estimate else Figure(self.estimate)
        room = self.growth + MARGIN
        if not closely:
            enough = [served for served in self.served if served >= self.growth]
            room = min([max(room, LEAST_FITTED_ROOM), *enough])
        return Figure(max(room, self.least), "learned")


def followed_its_plan(record: LaunchRecord, plan: Plan) -> bool:
    """False if the budgets on record are not the ones that the engine had."""
    planned, reported = plan.utilization.planned, record.seen.utilization
    has_budgets = any(gpu.budget for gpu in plan.gpus)
    return has_budgets and (planned is None or reported is None or abs(planned - reported) < SAME_VALUE)


def room_evidence(inputs: PlanInputs, overheads: dict[int, int]) -> RoomEvidence:
    """`overheads` are today's figures. Past rooms are worked out with them, so that an error in them cancels."""
    estimate = inputs.engine.estimated_room
    evidence = RoomEvidence(estimate=estimate)
    if any(gpu.unified for gpu in inputs.gpus):  # the host's own use moves too much to learn from
        return evidence
    for record, plan in inputs.alike():
        _note_failure(evidence, plan.lessons.least_room, plan.lessons.ran_out)
        _note_growth(evidence, plan.lessons.growth)
        seen, budgets = record.seen, {gpu.index: gpu.budget for gpu in plan.gpus}
        used = [gpu for gpu in seen.gpus if gpu.peak and gpu.index in budgets and gpu.index in overheads]
        if not followed_its_plan(record, plan) or not (used or _ran_out_beyond_its_budget(seen)):
            continue
        # Where the driver gives no sizes by process, the plan's own figure for the room is all there is.
        grown = [gpu.peak - overheads[gpu.index] - budgets[gpu.index] for gpu in used] or [0]
        rooms = [growth + gpu.free_at_peak for growth, gpu in zip(grown, used, strict=False)]
        room = max(0, min(rooms or [gpu.room for gpu in plan.gpus]))
        demand = max(grown) + (seen.failed_allocation or 0)
        was_crowded_out = seen.intruded >= _CROWDING and demand <= min(gpu.room for gpu in plan.gpus)
        if _ran_out_beyond_its_budget(seen) and was_crowded_out:
            evidence.estimate = max(evidence.estimate, demand + MARGIN)  # another program took the memory
        elif _ran_out_beyond_its_budget(seen):
            # The crash cut the peak short, so the true need is unknown.
            needed = max(2 * room, room + (seen.failed_allocation or 0) + AFTER_RUNNING_OUT)
            _note_failure(evidence, needed, record.time)
        elif seen.served:
            evidence.served.append(room)
            _note_growth(evidence, max(0, *grown))
        elif seen.ready_after is not None:
            evidence.estimate = max(evidence.estimate, max(grown) + estimate // 2)
    if evidence.growth is None:
        for _, plan in inputs.alike(("model",))[:1]:  # from another set-up, so no more than an estimate
            evidence.estimate = max(evidence.estimate, plan.lessons.least_room, (plan.lessons.growth or 0) + MARGIN)
    return evidence


def _ran_out_beyond_its_budget(seen: Seen) -> bool:
    """Running out before the KV cache is sized means that the weights do not fit, which no room cures."""
    was_sized = seen.ready_after is not None or seen.kv_tokens is not None or seen.kv_bytes is not None
    return seen.cause == "out_of_memory" and was_sized


def _note_failure(evidence: RoomEvidence, needed: int, when: float | None) -> None:
    if needed > evidence.least:
        evidence.least, evidence.ran_out = needed, when


def _note_growth(evidence: RoomEvidence, growth: int | None) -> None:
    if growth is not None:
        evidence.growth = max(evidence.growth or 0, growth)
