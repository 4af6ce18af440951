"""How much must stay free beyond the budget. Evidence is kept as room, so it holds whoever else is on the card."""

from msgspec import Struct

from sidecar.core.learned import LAPSES_AFTER, LearnedSetup, Shortage
from sidecar.core.plans import Figure
from sidecar.core.units import MIB
from sidecar.planner.inputs import PlanInputs
from sidecar.state.learning import beyond_budget, served_as_written

MARGIN = 256 * MIB  # beyond the growth that was seen
LEAST_FITTED_ROOM = 820 * MIB  # a light first load says little about the next; only `max` goes closer
UNBOUNDED = 2**60


class RoomEvidence(Struct, kw_only=True):
    estimate: int
    least: int = 0  # called for by running out of memory
    lacked: int = 0  # the part of that which is sure: what load was seen to ask for, or all of it after a second time
    ran_out: float | None = None
    lapses_in: int | None = None  # good launches, while it has run out only once
    growth: int | None = None
    served: list[int] = []  # each room in which the user's own value served load lately
    bound: int = UNBOUNDED  # on all that is learned
    unmet: int = 0  # what a launch that ran out called for, where that is beyond the bound

    def wanted(self, *, closely: bool = False) -> Figure:
        if self.growth is None:
            return Figure(self.least, "learned") if self.least > self.estimate else Figure(self.estimate)
        room = self.growth + MARGIN
        if not closely:
            enough = [served for served in self.served if served >= self.growth]
            room = min([max(room, LEAST_FITTED_ROOM), *enough])
        return Figure(max(min(room, self.bound), self.least), "learned")


def room_evidence(inputs: PlanInputs, overheads: dict[int, int], bound: int = UNBOUNDED) -> RoomEvidence:
    """`overheads` are today's figures. Past rooms are worked out with them, so that an error in them cancels."""
    estimate = inputs.engine.estimated_room
    evidence = RoomEvidence(estimate=estimate, bound=bound)
    if any(gpu.unified for gpu in inputs.gpus):  # the host's own use moves too much to learn from
        return evidence
    evidence.growth = _growth(inputs.known, overheads)
    _weigh_shortages(evidence, inputs.known.shortages, overheads)
    guesses = [0]
    for record, plan in inputs.alike():
        seen, beyond = record.seen, beyond_budget(record, plan)
        grown = {gpu: size - overheads[gpu] for gpu, size in beyond.items() if gpu in overheads}
        if grown and served_as_written(seen, plan):
            evidence.served.append(min(grown[gpu.index] + gpu.free_at_peak for gpu in seen.gpus if gpu.index in grown))
        elif grown and seen.ready_after is not None:
            guesses.append(max(grown.values()) + estimate // 2)
    if evidence.growth is None:  # another set-up's figures are no more than an estimate
        for other in [each for each in inputs.setups_alike(("model",)) if each.setup != inputs.setup][:1]:
            earlier = RoomEvidence(estimate=0, bound=bound)
            _weigh_shortages(earlier, other.shortages, overheads)
            guesses += [earlier.least, (_growth(other, overheads) or 0) + MARGIN]
    evidence.estimate = max(estimate, min(max(guesses), bound))
    return evidence


def _growth(known: LearnedSetup, overheads: dict[int, int]) -> int | None:
    sizes = (max(0, size - _on(gpu, overheads)) for gpu, size in known.most_beyond_budget.items())
    return max(sizes, default=None)


def _on(gpu: int, overheads: dict[int, int]) -> int:
    return overheads.get(gpu, max(overheads.values()))


def _weigh_shortages(evidence: RoomEvidence, shortages: list[Shortage], overheads: dict[int, int]) -> None:
    """The first is a suspicion, and lapses; later ones last. One that the bound cannot cure gets advice, not room."""
    curable = [each for each in shortages if each.lacked - _on(each.gpu, overheads) <= evidence.bound]
    for shortage in shortages:
        lasts = shortage in curable[1:]
        if shortage.unused >= LAPSES_AFTER and not lasts:
            continue
        room = shortage.wants - _on(shortage.gpu, overheads)
        if room > evidence.bound:
            evidence.unmet = max(evidence.unmet, room)
        if shortage in curable:
            sure = room if lasts else shortage.lacked - _on(shortage.gpu, overheads)
            evidence.lacked = max(evidence.lacked, min(sure, evidence.bound))
        if shortage in curable and min(room, evidence.bound) >= evidence.least:
            evidence.least, evidence.ran_out = min(room, evidence.bound), shortage.time
            evidence.lapses_in = None if lasts else LAPSES_AFTER - shortage.unused
