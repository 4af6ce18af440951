"""The rules that limit or undo what the earlier ones proposed."""

from sidecar.core.plans import SAME_VALUE, Finding
from sidecar.core.readings import CLEAN_BELOW, size_of
from sidecar.core.text import sentence
from sidecar.core.units import MIB
from sidecar.planner.draft import LEAST_SLACK, Draft
from sidecar.planner.explain import holders_text, room_text
from sidecar.planner.kv import too_small_budget
from sidecar.planner.overhead import overhead_on

_HEADROOM_KEPT_IN_DOUBT = 640 * MIB
_WORTH_A_CHANGE = 128 * MIB
_SAME_CARDS_WITHIN = 128 * MIB
_NEAR = 0.0095
_CHECK_MARGIN = {"estimated": 128 * MIB, "measured": 48 * MIB, "learned": 24 * MIB}  # by the overhead's source


def hold_context(draft: Draft) -> None:
    """A value that would pass is lowered only as far as is sure to start."""
    sizing, proposed = draft.sizing, draft.value
    if proposed >= draft.requested or not sizing.passes(draft.requested) or draft.args.kv_cache_bytes:
        return
    floor = draft.safe_floor
    if draft.args.auto_length and _can_hold_auto_length(draft):
        floor = max(floor, draft.context_floor)
    if floor <= proposed:
        return
    if sizing.spendable(draft.requested) - sizing.spendable(floor) < _WORTH_A_CHANGE:
        _keep_for_context(draft)
    else:
        _take_back_to(draft, floor)


def trade_room_for_context(draft: Draft) -> None:
    """A value that would be refused must fall, so it gives up headroom before it gives up the context."""
    sizing, kv, proposed = draft.sizing, draft.kv, draft.value
    if sizing.passes(draft.requested) or draft.args.kv_cache_bytes:
        return
    likely = sure = draft.context_floor
    if kv is None or kv.context_bytes is None:
        if sizing.spendable(proposed) > too_small_budget(draft.inputs):
            return
    elif kv.source != "learned":
        likely = sizing.value_spending(kv.non_kv + kv.context_bytes)
    if not draft.args.auto_length:
        sure = draft.safe_floor
    elif not _can_hold_auto_length(draft):
        return
    # Part of the headroom goes for doubt and slack, and the rest only for the model's likely size.
    doubting = min(sure, draft.value_leaving(max(_HEADROOM_KEPT_IN_DOUBT, draft.headroom.least)))
    below_check = sizing.limit(max(_CHECK_MARGIN[card.overhead.source] for card in sizing.cards))
    value = max(doubting, likely if draft.is_learned and likely <= sizing.limit() else min(likely, below_check))
    # So near a miss may pass, so slack comes first.
    if draft.is_learned and sizing.limit(-LEAST_SLACK) >= draft.requested:
        value = max(value, min(sure, below_check))
    if value > proposed:
        _take_back_to(draft, value)


def retry_lone_refusal(draft: Draft) -> None:
    """A value may yet pass if all that speaks against it is one refusal, which another program may have caused."""
    sizing, inputs = draft.sizing, draft.inputs
    if draft.why != "refused" or draft.args.kv_cache_bytes or draft.value >= (floor := draft.safe_floor):
        return
    suspected = {}
    for gpu, card in zip(inputs.gpus, sizing.cards, strict=True):
        overhead = draft.overheads[gpu.index].bytes - overhead_on(gpu, inputs, with_suspicion=False).bytes
        strays = min(card.strays.bytes, draft.strays.suspected.get(gpu.index, 0))
        suspected[card.index] = overhead + strays
    if not sizing.with_more_available(suspected).passes(draft.requested):
        return
    if sizing.passes(floor):
        _take_back_to(draft, floor)
    else:
        draft.squeezed = False
        reason = "it was refused only once, for a cause that was not seen, and no lower value is sure to start."
        draft.choose(draft.requested, "retried", reason, on_trial=True)


def _take_back_to(draft: Draft, value: float) -> None:
    sizing = draft.sizing
    draft.value, draft.squeezed = value, sizing.room(sizing.tightest(value), value) < draft.headroom.wanted().bytes


def _can_hold_auto_length(draft: Draft) -> bool:
    """The length that `auto` last gave is held only where that is safe: a shorter context beats a crash."""
    sizing, headroom, value = draft.sizing, draft.headroom, min(draft.context_floor, draft.requested)
    needed = max(headroom.least, (headroom.growth or headroom.estimate // 2) + CLEAN_BELOW)
    return draft.why in ("refused", "thin") and sizing.room(sizing.tightest(value), value) >= needed


def _keep_for_context(draft: Draft) -> None:
    card = draft.sizing.tightest(draft.requested)
    risk = f"It leaves only {room_text(draft, card)}, so heavy load may run out of memory."
    draft.squeezed = False
    reason = f"no lower value is known to hold the context. {risk} {holders_text(card)}"
    draft.choose(draft.requested, "kept_for_context", reason)


def await_leavers(draft: Draft) -> None:
    """A value halved for memory that is on its way back would waste the card for the whole run."""
    sizing, requested = draft.sizing, draft.requested
    leaving = {card.index: size_of(each for each in card.holders if each.kind == "leaving") for card in sizing.cards}
    if not any(leaving.values()) or draft.value >= requested / 2:
        return
    later = sizing.with_more_available(leaving)
    if all(later.room(card, requested) >= 0 for card in later.cards):
        holders = holders_text(sizing.tightest(requested))
        draft.squeezed = False
        reason = f"the memory that it lacks is on its way back. {holders}"
        draft.choose(requested, "kept_for_leavers", reason, on_trial=True)


def keep_last_value(draft: Draft) -> None:
    """Without this, a desktop that moves a little would give another value at each launch."""
    sizing, inputs = draft.sizing, draft.inputs
    if draft.value == draft.requested or draft.squeezed:
        return
    telling = (each for each in inputs.alike() if each[0].seen.ready_after is not None or each[0].seen.cause)
    record, plan = next(telling, (None, None))
    if not record or not plan or record.seen.ready_after is None or record.seen.cause == "out_of_memory":
        return
    last = plan.changes.value
    if last is None or (plan.utilization.requested, plan.mode) != (draft.requested, inputs.settings.mode):
        return
    if plan.lessons.least_room > draft.headroom.least + _SAME_CARDS_WITHIN:  # it made room for what has lapsed
        return
    usable = {card.index: card.available - card.reserve for card in plan.gpus}
    moved = max(abs(card.available - card.reserve - usable.get(card.index, 0)) for card in sizing.cards)
    forgone = (draft.value - last) * sizing.base(sizing.cards[0])
    is_near = -CLEAN_BELOW <= forgone <= _WORTH_A_CHANGE or (not draft.may_raise and 0 < draft.value - last < _NEAR)
    is_same_change = (last > draft.requested) == (draft.value > draft.requested)
    has_headroom = sizing.passes(last) and sizing.room(sizing.tightest(last), last) >= draft.headroom.least
    has_slack = draft.kv is None or last >= min(draft.value, draft.safe_floor)
    if moved <= _SAME_CARDS_WITHIN and is_near and is_same_change and has_headroom and has_slack:
        draft.value = last


def give_up(draft: Draft) -> None:
    """The command then runs as written: a wrong refusal by the sidecar would never be put right."""
    if draft.on_trial or not draft.cannot_start(draft.value):
        return
    if draft.cannot_start(draft.requested):
        draft.choose(draft.requested, "no_value", "no value would start it.")
    else:
        _keep_for_context(draft)


def trust_served_launch(draft: Draft) -> None:
    """A start that was seen to work outweighs any sum that says it cannot."""
    if draft.why != "no_value":
        return
    for record, plan in draft.inputs.started_with_no_more():
        value = record.seen.utilization or plan.utilization.planned or draft.requested
        if value <= draft.requested + SAME_VALUE:
            draft.squeezed = False
            reason = "the sums say that it is too large, but it has started with that value and no more free memory."
            draft.choose(min(value, draft.requested), "has_served", reason)
            return


def keep_unreachable_value(draft: Draft) -> None:
    launch = draft.inputs.launch
    lacks_guard = launch.guard_only and not draft.rescue and draft.value != draft.requested
    if not launch.takes_value or lacks_guard:
        draft.applies_value = False
        usual = "only the guard could set it" if lacks_guard else "the value cannot be set from outside"
        text = f"The value stays as written: {sentence(launch.obstacle or usual)}"
        draft.withheld.append(Finding("passthrough", "info" if draft.value == draft.requested else "warning", text))


def only_observe(draft: Draft) -> None:
    if draft.inputs.settings.mode == "observe":
        draft.applies_value = draft.applies_env = False
        draft.withheld.insert(0, Finding("observing", "info", "The mode is `observe`, so nothing is changed."))
