"""Chooses the fraction. The first duty is to leave a launch that works alone."""

from typing import Literal

from msgspec import Struct

from sidecar.core.plans import GpuPlan
from sidecar.core.units import GIB, MIB
from sidecar.planner.kv import KvModel, too_small_budget
from sidecar.planner.room import RoomEvidence
from sidecar.planner.situation import Situation
from sidecar.planner.sizing import Sizing

Why = Literal[
    "fine",
    "refused",  # the start check would fail
    "thin",  # it would pass, with too little room
    "ran_out",  # this much room has failed before
    "reserved",
    "raised",
    "kept_for_context",
    "kept_for_leavers",
    "no_value",
]

CLEAN_BELOW = 64 * MIB
_SMALLEST_BUDGET = GIB  # for a model of unknown size
_SMALLEST_CACHE = 64 * MIB
_WORTH_A_CHANGE = 128 * MIB
_SAME_CARDS_WITHIN = 128 * MIB
_CHECK_MARGIN = {"estimated": 128 * MIB, "measured": 48 * MIB, "learned": 24 * MIB}


class Choice(Struct):
    value: float
    why: Why
    squeezed: bool = False  # the margin gave way to the context


class Question(Struct, kw_only=True):
    situation: Situation
    sizing: Sizing
    requested: float
    room: RoomEvidence
    kv: KvModel | None
    highest: bool  # `max` mode


def choose_value(question: Question) -> Choice:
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


def _by_room(question: Question) -> Choice:
    sizing, requested = question.sizing, question.requested
    if question.situation.launch.args.kv_cache_bytes:  # the value then serves the start check and nothing else
        fits = sizing.passes(requested)
        return Choice(requested, "fine") if fits else Choice(sizing.limit(question.room.estimate // 4), "refused")
    if sizing.rule == "self_sizing":
        return _for_self_sizing(question)
    if question.highest:
        best = min(sizing.value_leaving(card, question.room.wanted(closely=True).bytes) for card in sizing.cards)
        if best > requested:
            return Choice(best, "raised")
        if best < requested and question.situation.beside:
            return Choice(best, "reserved")
    wanted = question.room.wanted().bytes
    if not sizing.passes(requested):
        return Choice(min(requested, *(sizing.value_leaving(card, wanted) for card in sizing.cards)), "refused")
    choice = Choice(requested, "fine")
    for card in sizing.cards:
        expected = 0 if is_clean(card) else min(wanted, sizing.clean_room(card, requested))
        needed = max(expected, question.room.least)
        if sizing.room(card, requested) < needed and (value := sizing.value_leaving(card, needed)) < choice.value:
            choice = Choice(value, "ran_out" if sizing.room(card, requested) < question.room.least else "thin")
    return choice


def _for_self_sizing(question: Question) -> Choice:
    """The engine keeps its own margin, so only memory set aside for others calls for a value."""
    sizing, requested = question.sizing, question.requested
    ceiling = min((sizing.value_leaving(card, 0) for card in sizing.cards if card.reserve), default=1.0)
    if ceiling < requested:
        return Choice(ceiling, "reserved")
    return Choice(ceiling, "raised") if question.highest and ceiling > requested else Choice(requested, "fine")


def _mind_the_context(question: Question, choice: Choice) -> Choice:
    """The context outranks the margin: a lower value is no use if the engine then lacks the KV cache to start."""
    sizing, requested, kv = question.sizing, question.requested, question.kv
    launch = question.situation.launch
    if launch.args.kv_cache_bytes:
        return choice
    must_change = choice.why in ("refused", "ran_out")
    shortens_itself = launch.args.auto_length
    if kv is None or kv.context_bytes is None:
        failed = too_small_budget(question.situation)
        if sizing.spendable(choice.value) > failed and (must_change or shortens_itself or choice.why == "reserved"):
            return choice
        holding = 1.0
    else:
        is_sure = kv.source == "learned" or not must_change
        holding = sizing.value_spending((kv.non_kv_high if is_sure else kv.non_kv) + kv.context_bytes)
    if choice.value >= holding:
        return choice
    if choice.why == "refused":
        margin = max(_CHECK_MARGIN[card.overhead.source] for card in sizing.cards)
        if shortens_itself and holding > sizing.limit(margin):
            return choice
        holds_at_the_limit = kv is not None and kv.source == "learned" and holding <= sizing.limit()
        value = holding if holds_at_the_limit else max(choice.value, min(holding, sizing.limit(margin)))
        return Choice(value, "refused", squeezed=True)
    if shortens_itself and choice.why in ("ran_out", "reserved"):  # a shorter context beats another crash
        return choice
    is_in_vain = choice.why == "reserved" and question.highest  # part of a neighbour's room does not start it
    if not is_in_vain and (requested - holding) * sizing.base(sizing.cards[0]) >= _WORTH_A_CHANGE:
        return Choice(holding, choice.why, squeezed=True)
    return Choice(requested, "kept_for_context")


def _is_hopeless(question: Question, value: float) -> bool:
    sizing, kv, args = question.sizing, question.kv, question.situation.launch.args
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


def _steadied(question: Question, value: float) -> float:
    """The last launch's value, if it worked, the cards are as they were, and it is near enough."""
    sizing, situation = question.sizing, question.situation
    ended = ((record, plan) for record, plan in situation.alike() if record.seen.outcome != "cancelled")
    record, plan = next(ended, (None, None))
    if not record or not plan or record.seen.ready_after is None or record.seen.cause == "out_of_memory":
        return value
    last = plan.changes.utilization
    if last is None or (plan.utilization.requested, plan.mode) != (question.requested, situation.settings.mode):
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
