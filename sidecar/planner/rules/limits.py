"""The rules that limit or undo what the earlier ones proposed."""

from sidecar.core.plans import Finding
from sidecar.core.readings import CLEAN_BELOW
from sidecar.core.units import GIB, MIB
from sidecar.planner.draft import Draft
from sidecar.planner.explain import holders_text, sentence, shortage_text
from sidecar.planner.kv import too_small_budget

_HEADROOM_KEPT_IN_DOUBT = 640 * MIB
_WORTH_A_CHANGE = 128 * MIB
_SAME_CARDS_WITHIN = 128 * MIB
_CHECK_MARGIN = {"estimated": 128 * MIB, "measured": 48 * MIB, "learned": 24 * MIB}  # by the overhead's source


def hold_context(draft: Draft) -> None:
    """A lower value is no use if the engine then lacks the KV cache to start."""
    sizing, kv, proposed = draft.sizing, draft.kv, draft.value
    if proposed >= min(draft.requested, draft.context_floor) or draft.args.kv_cache_bytes:
        return
    likely = draft.context_floor
    if kv is None or kv.context_bytes is None:
        may_guess = draft.why in ("refused", "ran_out") or draft.args.auto_length
        if may_guess and sizing.spendable(proposed) > too_small_budget(draft.inputs):
            return
    elif kv.source != "learned":
        likely = sizing.value_spending(kv.non_kv + kv.context_bytes)
    if draft.args.auto_length and not _can_hold_auto_length(draft):
        return
    if draft.why == "refused":
        value = max(proposed, _value_near_the_check(draft, likely))
    else:
        value = max(proposed, likely) if draft.why == "ran_out" else draft.context_floor
        if value > proposed and (draft.requested - value) * sizing.base(sizing.cards[0]) < _WORTH_A_CHANGE:
            _keep_for_context(draft)
            return
    draft.value, draft.squeezed = value, value > proposed


def _can_hold_auto_length(draft: Draft) -> bool:
    """The length that `auto` last gave is held only where that is safe: a shorter context beats a crash."""
    sizing, headroom, value = draft.sizing, draft.headroom, min(draft.context_floor, draft.requested)
    needed = max(headroom.least, (headroom.growth or headroom.estimate // 2) + CLEAN_BELOW)
    return draft.why in ("refused", "thin") and sizing.room(sizing.tightest(value), value) >= needed


def _value_near_the_check(draft: Draft, likely: float) -> float:
    """Part of the headroom is given up for doubt about the model's size, and the rest only for its likely size."""
    sizing = draft.sizing
    doubting = min(draft.context_floor, draft.value_leaving(max(_HEADROOM_KEPT_IN_DOUBT, draft.headroom.least)))
    is_certain = draft.kv is not None and draft.kv.source == "learned" and likely <= sizing.limit()
    margin = 0 if is_certain else max(_CHECK_MARGIN[card.overhead.source] for card in sizing.cards)
    return max(doubting, min(likely, sizing.limit(margin)))


def _keep_for_context(draft: Draft) -> None:
    card = draft.sizing.tightest(draft.requested)
    risk = f"It leaves only {shortage_text(draft, card)}, so heavy load may run out of memory."
    draft.squeezed = False
    reason = f"no lower value is known to hold the context. {risk} {holders_text(card)}"
    draft.choose(draft.requested, "kept_for_context", reason)


def await_leavers(draft: Draft) -> None:
    sizing = draft.sizing
    has_leavers = any(holder.kind == "leaving" for card in sizing.cards for holder in card.holders)
    if has_leavers and draft.value < draft.requested / 2:
        holders = holders_text(sizing.tightest(draft.requested))
        draft.squeezed = False
        draft.choose(draft.requested, "kept_for_leavers", f"the memory that it lacks is on its way back. {holders}")


def keep_last_value(draft: Draft) -> None:
    """Without this, a desktop that moves a little would give another value at each launch."""
    sizing, inputs = draft.sizing, draft.inputs
    if draft.value == draft.requested or draft.squeezed:
        return
    telling = (each for each in inputs.alike() if each[0].seen.ready_after is not None or each[0].seen.cause)
    record, plan = next(telling, (None, None))
    if not record or not plan or record.seen.ready_after is None or record.seen.cause == "out_of_memory":
        return
    last = plan.changes.utilization
    if last is None or (plan.utilization.requested, plan.mode) != (draft.requested, inputs.settings.mode):
        return
    usable = {card.index: card.available - card.reserve for card in plan.gpus}
    moved = max(abs(card.available - card.reserve - usable.get(card.index, 0)) for card in sizing.cards)
    forgone = (draft.value - last) * sizing.base(sizing.cards[0])
    is_near = -CLEAN_BELOW <= forgone <= (_WORTH_A_CHANGE if draft.may_raise else GIB)
    has_headroom = sizing.passes(last) and sizing.room(sizing.tightest(last), last) >= draft.headroom.least
    if moved <= _SAME_CARDS_WITHIN and is_near and has_headroom:
        draft.value = last


def give_up(draft: Draft) -> None:
    """The command then runs as written: a wrong refusal by the sidecar would never be put right."""
    if draft.why == "kept_for_leavers" or not draft.cannot_start(draft.value):
        return
    if draft.cannot_start(draft.requested):
        draft.choose(draft.requested, "no_value", "no value would start it.")
    else:
        _keep_for_context(draft)


def keep_unreachable_value(draft: Draft) -> None:
    launch = draft.inputs.launch
    if not launch.takes_value:
        draft.applies_value = False
        text = f"The value stays as written: {sentence(launch.obstacle or 'the value cannot be set from outside')}"
        draft.withheld.append(Finding("passthrough", "info" if draft.value == draft.requested else "warning", text))


def only_observe(draft: Draft) -> None:
    if draft.inputs.settings.mode == "observe":
        draft.applies_value = draft.applies_env = False
        draft.withheld.insert(0, Finding("observing", "info", "The mode is `observe`, so nothing is changed."))
