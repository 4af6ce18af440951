"""Stray contexts: what is on record, and what will be left of them under the guard."""

from msgspec import Struct

from sidecar.core.launches import GuardLevel
from sidecar.core.plans import Figure, Plan, Source
from sidecar.core.records import Seen, Stray
from sidecar.core.units import MIB
from sidecar.planner.inputs import PlanInputs
from sidecar.state.learning import by_gpu, largest, showed_strays

RELEASED_ROLES = ("api_server", "engine_core")

_REMOVED_BY: dict[GuardLevel, set[str]] = {"off": set(), "pin": {"worker"}, "full": {"worker", *RELEASED_ROLES}}
_BEYOND_ROUNDING = 32 * MIB
_CAUSED_BY = ("engine", "plugins", "cards")


class StrayRecord(Struct, kw_only=True):
    most: dict[int, int] = {}  # bytes by GPU
    roles: list[str] = []
    late: dict[int, int] = {}
    latest: dict[GuardLevel, list[Stray]] = {}  # what the last watched start showed, under each level that was tried
    suspected: dict[int, int] = {}  # the part of that which rests on one refusal alone
    source: Source = "learned"


def stray_record(inputs: PlanInputs) -> StrayRecord:
    same, related = inputs.alike(), inputs.setups_alike(_CAUSED_BY)
    known = StrayRecord(
        most=largest(*(each.strays for each in related)),
        roles=sorted({role for each in related for role in each.stray_roles}),
        late=inputs.known.late_strays,
        source="learned" if any(showed_strays(record.seen) for record, _ in same) else "estimated",
    )
    launches = same if known.source == "learned" else inputs.alike(_CAUSED_BY)
    starts = [
        (record.seen, plan, _missed(record.seen, plan)) for record, plan in launches if showed_strays(record.seen)
    ]
    for seen, plan, missed in starts:
        level = plan.changes.guard
        if level in known.latest:
            continue
        # Memory that was missing once, with no stray in sight, may have been another program's.
        if missed and not seen.strays and not any(_are_alike(missed, other) for *_, other in starts):
            if any(other.ready_after is not None and its.changes.guard == level for other, its, _ in starts):
                continue
            known.suspected = largest(known.suspected, by_gpu(missed))
        known.latest[level] = [*seen.early_strays, *missed]
    return known


def _are_alike(missed: list[Stray], other: list[Stray]) -> bool:
    gap = sum(stray.bytes for stray in missed) - sum(stray.bytes for stray in other)
    return other is not missed and bool(other) and abs(gap) <= 2 * _BEYOND_ROUNDING


def strays_left(known: StrayRecord, guard: GuardLevel, *, has_plugins: bool, servers: int) -> dict[int, Figure]:
    """`servers` are the API servers that the guard cannot release. They start after their parent, which it can."""
    if guard in known.latest:
        return {gpu: Figure(size, known.source) for gpu, size in by_gpu(known.latest[guard]).items()}
    weaker = [level for level in ("pin", "off") if level in known.latest and _REMOVED_BY[level] < _REMOVED_BY[guard]]
    if not weaker:
        return {gpu: Figure(size) for gpu, size in known.most.items()}
    seen = known.latest[weaker[0]]
    # The guard is known to cure plugins' strays. Others', or those that have defied it once, must first be seen to go.
    is_curable = has_plugins and not any(stray.role in _REMOVED_BY[weaker[0]] for stray in seen)
    kept = sorted({stray.pid for stray in seen if stray.role == "api_server"}, reverse=True)[:servers]
    left = (stray for stray in seen if stray.pid in kept or not (is_curable and stray.role in _REMOVED_BY[guard]))
    return {gpu: Figure(size, known.source) for gpu, size in by_gpu(left).items()}


def _missed(seen: Seen, plan: Plan) -> list[Stray]:
    """A refused start can be over between two samples, but its log says how much was gone.

    That counts only until a launch has been seen whole, so a shortage that was someone else's is not kept.
    """
    if seen.cause != "refused" or seen.disturbed:
        return []
    caught = by_gpu(seen.early_strays)
    explained = {gpu.index for gpu in seen.gpus if gpu.overhead is not None}
    gaps = {
        gpu.index: gpu.free - gpu.overhead.bytes - caught.get(gpu.index, 0) - seen.reported_free[gpu.index]
        for gpu in plan.gpus
        if gpu.index in seen.reported_free and gpu.index not in explained
    }
    return [Stray(gpu, 0, "unseen", "other", size) for gpu, size in gaps.items() if size > _BEYOND_ROUNDING]
