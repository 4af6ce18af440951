"""What a model takes on each of its cards: the least that it serves with, and what it takes as written."""

from bisect import bisect_left

from msgspec import Struct, structs

from sidecar.core.demand import ESTIMATE_ERROR
from sidecar.core.plans import GpuPlan, Source
from sidecar.core.units import MIB
from sidecar.planner.demand import claim_of
from sidecar.planner.draft import Draft
from sidecar.planner.inputs import PlanInputs
from sidecar.planner.plan import apply_rules
from sidecar.planner.rules.sharing import needed_values, room_for_load, size_at, spare_room


class CardFootprint(Struct, frozen=True, kw_only=True):
    """A model on one card, in bytes, with its CUDA context and its room for load."""

    least: int  # its need at the hopeful end of its size, less `spare`
    need: int  # the least that it serves with
    sure: int  # its need at the pessimistic end
    most: int  # the most that it has a use for
    ask: int  # what it takes as written, on empty cards
    room: int = 0  # the part of each size that only load takes
    spare: int = 0  # the part of that room which is a precaution
    margin: int = 0  # must be free as well when it starts, but is never held
    last: int  # what must be free for it to start as written, after the others

    @classmethod
    def fixed(cls, size: int, *, margin: int = 0) -> "CardFootprint":
        return cls(least=size, need=size, sure=size, most=size, ask=size, margin=margin, last=size + margin)

    def as_written(self) -> "CardFootprint":
        ask = self.ask
        return structs.replace(self, least=ask - self.spare, need=ask, sure=ask, most=ask)


class Footprint(Struct, kw_only=True):
    model: str
    cards: dict[int, CardFootprint]
    source: Source = "estimated"
    written: bool = False  # its ask is the user's own figure

    def as_written(self) -> "Footprint":
        """The same model where the sidecar does not hold it to a share."""
        return structs.replace(self, cards={gpu: card.as_written() for gpu, card in self.cards.items()})


def footprint_of(inputs: PlanInputs) -> Footprint | None:
    """`inputs` are for empty cards in `fit` mode. None if nothing tells the model's size."""
    launch = inputs.launch
    if launch.gpus == [] or inputs.engine.maps_cache_on_demand(launch):
        return Footprint(model=inputs.model, cards={})
    draft = apply_rules(inputs)
    if draft and (footprint := _from_value(draft)):
        return footprint if draft.applies_value else footprint.as_written()
    return _from_claim(inputs) or _from_peaks(inputs)


def _from_value(draft: Draft) -> Footprint | None:
    sizing, kv, args, size = draft.sizing, draft.kv, draft.args, draft.inputs.launch.size
    value, is_written = draft.value if draft.applies_value else draft.requested, args.utilization is not None
    values = needed_values(draft)
    if draft.inputs.assumes_value or (not values and (args.kv_cache_bytes or not is_written)):
        return None
    room, spare = room_for_load(draft), spare_room(draft)
    cards = {}
    for card in sizing.cards:
        outside = card.overhead.bytes + card.strays.bytes + card.reserve + room
        ask = min(card.total, outside + sizing.budget(card, value))
        least, need, sure = (size_at(draft, card, each) for each in values) if values else (ask,) * 3
        # No value makes it take less than it needs, but a script may set a shorter length than its command shows.
        if args.kv_cache_bytes or (least - room > ask and not draft.inputs.rests_on_hints):
            ask = need
        need, sure = min(need, ask), min(sure, ask)
        margin = _margin(draft, card, sure - outside, room) if values and not args.kv_cache_bytes else 0
        cards[card.index] = CardFootprint(
            least=min(least, ask) - spare,
            need=need,
            sure=sure,
            most=sure if size and size.pooling and not is_written else ask,
            ask=ask,
            room=room,
            spare=spare,
            margin=margin,
            last=ask - spare if sizing.checks_at_start or args.kv_cache_bytes else min(sure + margin, card.total),
        )
    return Footprint(model=draft.inputs.model, cards=cards, source=kv.source if kv else "estimated", written=is_written)


def _margin(draft: Draft, card: GpuPlan, budget: int, room: int) -> int:
    """An engine that takes a fraction of what is free leaves the rest unused, even when it starts last."""

    def budget_with(extra: int) -> int:
        fuller = structs.replace(card, available=budget + room + extra)
        return structs.replace(draft.sizing, cards=[fuller]).budget(fuller, draft.requested)

    if budget_with(0) >= budget:
        return 0
    extras = range(0, max(0, card.available - budget - room), 16 * MIB)
    return bisect_left(extras, budget, key=budget_with) * extras.step


def _from_claim(inputs: PlanInputs) -> Footprint | None:
    """For an engine with no fraction."""
    if not (claim := claim_of(inputs)) or claim.lower_bound:
        return None
    doubt = ESTIMATE_ERROR if claim.source == "estimated" else 0
    cards = {}
    for gpu, need in claim.need.items():
        sure, margin = need + doubt, claim.margin[gpu]
        ask = claim.ask[gpu] + doubt
        most = sure if claim.pooling else ask
        cards[gpu] = CardFootprint(
            least=need - doubt, need=sure, sure=sure, most=most, ask=ask, spare=doubt, margin=margin, last=need + margin
        )
    footprint = Footprint(model=inputs.model, cards=cards, source=claim.source)
    return footprint if claim.elastic or claim.ask == claim.need else footprint.as_written()


def _from_peaks(inputs: PlanInputs) -> Footprint | None:
    """Any engine takes what it was last seen to take."""
    watched = next((each for each in inputs.history if each.seen.ready_after is not None and each.seen.gpus), None)
    if not watched:
        return None
    cards = {gpu.index: CardFootprint.fixed(gpu.peak) for gpu in watched.seen.gpus if gpu.peak}
    is_current = watched in inputs.known.launches
    return Footprint(model=inputs.model, cards=cards, source="learned" if is_current else "estimated")
