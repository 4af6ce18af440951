"""Chooses the fraction. The first duty is to leave a launch that works alone."""

from typing import Literal

from msgspec import Struct

from sidecar.core.plans import GpuPlan
from sidecar.core.readings import CLEAN_BELOW
from sidecar.core.units import GIB, MIB
from sidecar.planner.inputs import PlanInputs
from sidecar.planner.kv import KvModel, too_small_budget
from sidecar.planner.room import RoomEvidence
from sidecar.planner.sizing import Sizing

Why = Literal[
    "fine",
    "refused",  # the start check would fail
    "thin",  # it would pass, with too little room
    "ran_out",  # this much room has failed before
    "reserved",  # for the `reserve` setting, or for a stray that comes late
    "neighbours",  # `max` mode leaves room for the models that may run beside it
    "raised",
    "kept_for_context",
    "kept_for_leavers",
    "no_value",
]

_SMALLEST_BUDGET = GIB  # for a model of unknown size
_SMALLEST_CACHE = 64 * MIB
_ROOM_KEPT_IN_DOUBT = 640 * MIB
_WORTH_A_CHANGE = 128 * MIB
_SAME_CARDS_WITHIN = 128 * MIB
_CHECK_MARGIN = {"estimated": 128 * MIB, "measured": 48 * MIB, "learned": 24 * MIB}


class Choice(Struct):
    value: float
    why: Why
    squeezed: bool = False  # the margin gave way to the context


class SizingInputs(Struct, kw_only=True):
    inputs: PlanInputs
    sizing: Sizing
    requested: float
    room: RoomEvidence
    kv: KvModel | None
    highest: bool  # `max` mode


def choose_value(question: SizingInputs) -> Choice:
    choice = _by_room(question)
    if choice.value < question.requested:
        choice = _mind_the_context(question, choice)
    if choice.value < question.requested / 2 and _has_leavers(question.sizing):
        return Choice(question.requested, "kept_for_leavers")
    if choice.value != question.requested and not choice.squeezed:
        choice.value = _steadied(question, choice.value)
    if not _is_hopeless(question, choice.value):
        return choice
    return Choice(question.requested, "no_value" if _is_hopeless(question, question.requested) else "kept_for_context")


def is_clean(card: GpuPlan) -> bool:
    return card.total - card.free + card.strays.bytes + card.reserve < CLEAN_BELOW


def _by_room(question: SizingInputs) -> Choice:
    sizing, requested = question.sizing, question.requested
    if question.inputs.launch.args.kv_cache_bytes:  # the value then serves the start check and nothing else
        fits = sizing.passes(requested)
        return Choice(requested, "fine") if fits else Choice(sizing.limit(question.room.estimate // 4), "refused")
    if sizing.rule == "self_sizing":
        return _for_self_sizing(question)
    if question.highest:
        best = min(sizing.value_leaving(card, question.room.wanted(closely=True).bytes) for card in sizing.cards)
        if best > requested:
            return Choice(best, "raised")
        if best < requested and question.inputs.beside:
            return Choice(best, "neighbours")
    wanted = question.room.wanted().bytes
    if not sizing.passes(requested):
        return Choice(min(requested, *(sizing.value_leaving(card, wanted) for card in sizing.cards)), "refused")
    choice = Choice(requested, "fine")
    for card in sizing.cards:
        expected = 0 if is_clean(card) else min(wanted, sizing.clean_room(card, requested))
        needed = max(expected, question.room.least)
        if sizing.room(card, requested) < needed and (value := sizing.value_leaving(card, needed)) < choice.value:
            choice = Choice(value, _why_too_thin(question, card, expected))
    return choice


def _why_too_thin(question: SizingInputs, card: GpuPlan, expected: int) -> Why:
    unreserved = question.sizing.room(card, question.requested) + card.reserve
    if unreserved < question.room.least:
        return "ran_out"
    return "thin" if unreserved < expected else "reserved"


def _for_self_sizing(question: SizingInputs) -> Choice:
    """The engine keeps its own margin, so only memory set aside for others calls for a value."""
    sizing, requested = question.sizing, question.requested
    ceiling = min((sizing.value_leaving(card, 0) for card in sizing.cards if card.reserve), default=1.0)
    if ceiling < requested:
        return Choice(ceiling, "neighbours" if question.inputs.beside else "reserved")
    gains = question.highest and sizing.spendable(ceiling) > sizing.spendable(requested)
    return Choice(ceiling, "raised") if gains else Choice(requested, "fine")


def _mind_the_context(question: SizingInputs, choice: Choice) -> Choice:
    """The context outranks the margin: a lower value is no use if the engine then lacks the KV cache to start."""
    sizing, requested, kv, args = question.sizing, question.requested, question.kv, question.inputs.launch.args
    if args.kv_cache_bytes:
        return choice
    if kv is None or kv.context_bytes is None:
        may_change = choice.why in ("refused", "ran_out") or args.auto_length
        if may_change and sizing.spendable(choice.value) > too_small_budget(question.inputs):
            return choice
        surely = likely = 1.0
    else:
        surely = sizing.value_spending(kv.non_kv_high + kv.context_bytes)
        likely = surely if kv.source == "learned" else sizing.value_spending(kv.non_kv + kv.context_bytes)
    if choice.value >= surely or (args.auto_length and not _can_spare_room(question, choice, surely)):
        return choice
    if choice.why == "refused":
        return _squeezed_past_the_check(question, choice, surely, likely)
    holding = max(choice.value, likely) if choice.why == "ran_out" else surely
    if (requested - holding) * sizing.base(sizing.cards[0]) >= _WORTH_A_CHANGE or holding == choice.value:
        return Choice(holding, choice.why, squeezed=holding > choice.value)
    return Choice(requested, "kept_for_context")


def _can_spare_room(question: SizingInputs, choice: Choice, holding: float) -> bool:
    """For an automatic length, which is held where that is safe: a shorter context beats a crash."""
    sizing, room, value = question.sizing, question.room, min(holding, question.requested)
    needed = max(room.least, (room.growth or room.estimate // 2) + CLEAN_BELOW)
    return choice.why in ("refused", "thin") and sizing.room(sizing.tightest(value), value) >= needed


def _squeezed_past_the_check(question: SizingInputs, choice: Choice, surely: float, likely: float) -> Choice:
    """Part of the room goes to the doubt in the model's size, and the rest only to what it is likely to need."""
    sizing, kv = question.sizing, question.kv
    kept = max(_ROOM_KEPT_IN_DOUBT, question.room.least)
    doubting = min(surely, *(sizing.value_leaving(card, kept) for card in sizing.cards))
    is_certain = kv is not None and kv.source == "learned" and likely <= sizing.limit()
    highest = sizing.limit(0 if is_certain else max(_CHECK_MARGIN[card.overhead.source] for card in sizing.cards))
    value = max(choice.value, doubting, min(likely, highest))
    return Choice(value, "refused", squeezed=value > choice.value)


def _is_hopeless(question: SizingInputs, value: float) -> bool:
    sizing, kv, args = question.sizing, question.kv, question.inputs.launch.args
    if value <= 0 or not sizing.passes(value):
        return True
    if args.kv_cache_bytes:
        needed = args.kv_cache_bytes + (kv.non_kv_low if kv else 0)
        return any(needed > card.available for card in sizing.cards)
    if kv is None:
        return value < question.requested and sizing.spendable(value) < _SMALLEST_BUDGET
    cache = _SMALLEST_CACHE if args.auto_length else kv.context_bytes or 0
    return sizing.spendable(value) < kv.non_kv_low + cache


def _has_leavers(sizing: Sizing) -> bool:
    return any(holder.kind == "leaving" for card in sizing.cards for holder in card.holders)


def _steadied(question: SizingInputs, value: float) -> float:
    """The last launch's value, if it worked, the cards are as they were, and it is near enough."""
    sizing, inputs = question.sizing, question.inputs
    telling = (each for each in inputs.alike() if each[0].seen.ready_after is not None or each[0].seen.cause)
    record, plan = next(telling, (None, None))
    if not record or not plan or record.seen.ready_after is None or record.seen.cause == "out_of_memory":
        return value
    last = plan.changes.utilization
    if last is None or (plan.utilization.requested, plan.mode) != (question.requested, inputs.settings.mode):
        return value
    usable = {card.index: card.available - card.reserve for card in plan.gpus}
    if any(
        abs(card.available - card.reserve - usable.get(card.index, 0)) > _SAME_CARDS_WITHIN for card in sizing.cards
    ):
        return value
    forgone = (value - last) * sizing.base(sizing.cards[0])
    is_near = -CLEAN_BELOW <= forgone <= (_WORTH_A_CHANGE if question.highest else GIB)
    has_room = sizing.passes(last) and sizing.room(sizing.tightest(last), last) >= question.room.least
    return last if is_near and has_room else value
