"""The rules for a card that several models use. `planner.shares` works the shares out."""

from collections.abc import Iterator

from sidecar.core.demand import NEEDED_CONTEXT
from sidecar.core.plans import Finding, GpuPlan, Need
from sidecar.core.text import listed
from sidecar.core.units import size_text
from sidecar.engines.sizing import round_down
from sidecar.planner.draft import Draft
from sidecar.planner.explain import share_text
from sidecar.planner.rules.value import without_raising


def room_for_load(draft: Draft) -> int:
    return max(draft.headroom.wanted().bytes, draft.sizing.margin)


def _least_room(draft: Draft) -> int:
    """Half of that room at least, and all that load was seen to take or to lack."""
    room, evidence = room_for_load(draft), draft.headroom
    return min(room, max(room // 2, evidence.growth or 0, evidence.lacked))


def spare_room(draft: Draft) -> int:
    """The part of that room which is only a precaution."""
    return room_for_load(draft) - _least_room(draft)


def needed_values(draft: Draft) -> tuple[float, float, float] | None:
    """The least value that it serves with: at the hopeful end of its size, the likely one, and one that is sure."""
    kv, args, sizing = draft.kv, draft.args, draft.sizing
    if kv is None:
        return None
    cache = args.kv_cache_bytes or kv.context_bytes
    if not args.kv_cache_bytes and (args.auto_length or not draft.engine.must_hold_context):
        length = args.max_model_len or min(NEEDED_CONTEXT, kv.longest or NEEDED_CONTEXT)
        cache = kv.size.cache.needed_for(length) if kv.size else int(length * kv.per_token) if kv.per_token else None
    if cache is None:
        return None
    low, likely, high = (sizing.value_spending(size + cache) for size in (kv.non_kv_low, kv.non_kv, kv.non_kv_high))
    if args.kv_cache_bytes:
        return low, likely, high
    # An engine that takes a fraction of what is free is as unsure as its overhead.
    doubt = sizing.spendable(high) - draft.spendable_range(high)[0] if kv.source != "learned" else 0
    return low, likely, sizing.value_spending(kv.non_kv_high + cache + draft.slack + doubt)


def size_at(draft: Draft, card: GpuPlan, value: float) -> int:
    """All that the model takes of a card at that value, whether or not so much is free."""
    return draft.sizing.asked(card, value) + _beside_the_budget(draft, card)


def _beside_the_budget(draft: Draft, card: GpuPlan) -> int:
    strays = card.strays.bytes + draft.strays.late.get(card.index, 0)
    return card.overhead.bytes + strays + room_for_load(draft)


def needs_of(draft: Draft) -> list[Need]:
    if not (draft.kv and (values := needed_values(draft))):
        return []
    return [Need(card.index, size_at(draft, card, values[1]), draft.kv.source) for card in draft.sizing.cards]


def _with_slack(draft: Draft, value: float) -> float:
    return round_down(value + draft.slack / min(map(draft.sizing.base, draft.sizing.cards)))


def _fails_unaided(draft: Draft, hopeful: float) -> bool:
    """Whether it could not have started without the sidecar. `hopeful` is the least value that it may start with."""
    sizing, freed = draft.sizing, draft.inputs.sharing.freed
    unaided = sizing.with_more_available({gpu: -size for gpu, size in freed.items()})
    is_too_small = bool(freed) and unaided.spendable(draft.requested) < sizing.spendable(hopeful)
    return is_too_small or not unaided.passes(draft.requested)


def spare_running_models(draft: Draft) -> None:
    """A launch that starts only thanks to the sidecar must not cost a model that is serving its room for load.

    It gives up the doubt about its size first, since a start with too little cache harms no one and shows that size.
    """
    sizing, growth = draft.sizing, {each.gpu: each for each in draft.inputs.sharing.growth}
    cards = [card for card in sizing.cards if card.index in growth]
    if not cards or draft.args.kv_cache_bytes or not (values := needed_values(draft)):
        return
    hopeful, likely, _ = values
    if draft.on_trial or draft.cannot_start(draft.value) or not _fails_unaided(draft, hopeful):
        return

    def leaving(card: GpuPlan, room: int = 0) -> float:
        return sizing.value_asking(card, card.available - growth[card.index].bytes - room)

    card, room = min(cards, key=leaving), _least_room(draft)
    # An estimate may be too high, so what is left is tried wherever the model is close to fitting.
    on_trial = not draft.is_learned and not draft.cannot_start(leaving(card))
    floor = 0 if on_trial else _with_slack(draft, likely) if draft.is_learned else hopeful
    value = max(without_raising(draft, leaving(card, room)), floor)
    if not sizing.passes(draft.requested):  # if this is too little, it is refused as it would have been anyway
        value = min(value, leaving(card))
    if sizing.budget(card, value) >= sizing.budget(card, draft.value):
        return
    their_room = f"the room that {listed(growth[card.index].beside)} may need under load"
    if value < likely and draft.inputs.started_with_no_more():
        draft.note("crowds_running", "warning", f"It has started with no more free memory, but takes {their_room}.")
        return
    if draft.cannot_start(value) and not on_trial:
        text = f"A lower value might start it, but would take {their_room}. `share: false` allows that."
        draft.note("spares_running", "warning", text)
    draft.choose(value, "shared", share_text(growth[card.index], size_at(draft, card, value)), on_trial=on_trial)
    draft.reserve({gpu: each.bytes for gpu, each in growth.items()})
    draft.squeezed = value > leaving(card, room)


def hold_to_share(draft: Draft) -> None:
    """Leaving room for a model that may never come must not break this launch, so it keeps what it is sure to need.

    Beside one that is running, doubt about its size gives way too, since that memory is the other's room for load. But
    it does so only where the launch would have had no more without the sidecar.
    """
    sizing, shares = draft.sizing, {share.gpu: share for share in draft.inputs.sharing.shares}
    cards = [card for card in sizing.cards if card.index in shares]
    if not cards or draft.args.kv_cache_bytes or not (values := needed_values(draft)):
        return

    def cap(card: GpuPlan, more: int = 0) -> float:
        return sizing.value_asking(card, shares[card.index].bytes + more - _beside_the_budget(draft, card))

    card = min(cards, key=cap)
    hopeful, likely, floor = values
    if _fails_unaided(draft, hopeful) and any(holder.kind in ("model", "starting") for holder in card.holders):
        floor = min(floor, max(_with_slack(draft, likely), cap(card, spare_room(draft))))
        # An estimate that is too high would spend its own room for load on cache that it does not need.
        if draft.inputs.sharing.freed.get(card.index) and not draft.is_learned:
            floor = min(floor, max(hopeful, sizing.value_asking(card, card.available - _least_room(draft))))
    value = max(cap(card), floor)
    if sizing.budget(card, value) >= sizing.budget(card, draft.value):
        return
    value = max(without_raising(draft, value), floor)
    if not draft.is_learned and (crowding := _crowding_companions(draft, value)):
        text = (
            f"It leaves no room for {listed(crowding)} until it has been watched: the least value that is sure to "
            "start would then leave too little room for load."
        )
        draft.note("not_shared", "warning", text)
        return
    draft.squeezed = False
    draft.choose(value, "shared", share_text(shares[card.index], size_at(draft, card, value)))
    draft.reserve({each.index: max(0, sizing.room(each, value) - room_for_load(draft)) for each in cards})


def _crowding_companions(draft: Draft, value: float) -> list[str]:
    """Those that the value would let start, and that would take the room which doubt about its size has cut into."""
    cards = {card.index: card for card in draft.sizing.cards}
    for left in draft.inputs.sharing.beside_fixed:
        if left.gpu in cards and size_at(draft, cards[left.gpu], value) - spare_room(draft) > left.bytes:
            return left.beside
    return []


def beyond_its_share(draft: Draft) -> Iterator[Finding]:
    """A warning where what it is sure to need takes more of the others' room than was only a precaution."""
    cards = {card.index: card for card in draft.sizing.cards}
    shares = [share for share in draft.inputs.sharing.shares if share.beside and share.gpu in cards]
    if draft.why != "shared" or not draft.applies_value or not shares:
        return
    if not (values := needed_values(draft)) or draft.value < values[2]:  # it has given up being sure
        return
    excess = {share.gpu: size_at(draft, cards[share.gpu], draft.value) - share.bytes for share in shares}
    share = max(shares, key=lambda each: excess[each.gpu])
    if excess[share.gpu] > spare_room(draft):
        text = f"To be sure to start, it takes {size_text(excess[share.gpu])} more than its share of GPU{share.gpu}"
        yield Finding("beyond_share", "warning", f"{text}, so {listed(share.beside)} may run short.")
