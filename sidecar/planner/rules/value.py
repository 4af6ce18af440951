"""The rules that propose a value. A lower one keeps memory free, and a higher one is for `max` mode alone."""

from sidecar.core.units import size_text
from sidecar.planner.blame import utc_text
from sidecar.planner.draft import Draft
from sidecar.planner.explain import figure_text, holders_text, room_text
from sidecar.state.learning import RAISE


def bound_learned_room(draft: Draft) -> None:
    """Learned room takes at most half of the KV cache that the launch has without it."""
    sizing, kv, own = draft.sizing, draft.kv, draft.requested
    if draft.args.kv_cache_bytes:
        return
    if not sizing.passes(own):
        own = min(own, draft.value_leaving(draft.engine.estimated_room))
    budget = sizing.spendable(own)
    cache = max(0, budget - kv.non_kv_high if kv else budget // 2)
    halfway = min(own, sizing.value_spending(budget - cache // 2))
    draft.bound_room(max(0, min(sizing.room(card, halfway) + card.reserve for card in sizing.cards)))
    if unmet := draft.headroom.unmet:
        text = (
            f"It ran out of memory, and the {size_text(unmet)} of room that this calls for would take over half of "
            "its KV cache. Make its load smaller instead: allow fewer batched tokens, or fewer sequences at once."
        )
        draft.note("room_bounded", "advice", text)


def forbid_risky_raise(draft: Draft) -> None:
    """The launch is then planned as in `fit`."""
    inputs = draft.inputs
    if not draft.may_raise:
        return
    if draft.omits(RAISE):
        draft.may_raise = False
    elif inputs.launch.guard_only and inputs.launch.takes_value:
        _do_not_raise(draft, "only the guard can set it, and the guard never raises a value")
    elif any(gpu.unified for gpu in inputs.gpus):
        _do_not_raise(draft, "the host itself needs the same memory")
    elif not draft.engine.budget_covers_activations and draft.headroom.growth is None:
        need = f"what {draft.engine.title} needs beyond its budget"
        _do_not_raise(draft, f"{need} is not known until it has been watched under load")
    elif not inputs.sharing.router_is_known:
        _do_not_raise(draft, "under a router that the sidecar does not know, any model may run beside it")
    elif inputs.beside is None:
        _do_not_raise(draft, "a model that may run beside it has no known size until it has been watched")
    elif inputs.beside and not draft.args.kv_cache_bytes:
        draft.reserve(inputs.beside)
        best = _highest_value(draft)
        holds_context = best >= min(draft.requested, draft.context_floor) or draft.args.auto_length
        if draft.cannot_start(best) or not holds_context:
            draft.release(inputs.beside)
            _do_not_raise(draft, "no value is known to hold it and leave room for the models that may run beside it")


def _do_not_raise(draft: Draft, cause: str) -> None:
    draft.may_raise = False
    draft.omitted.append(RAISE)
    draft.note("not_raised", "info", f"The value is not raised: {cause}.")


def _highest_value(draft: Draft) -> float:
    sizing = draft.sizing
    if not sizing.sizes_itself:
        return draft.value_leaving(draft.wanted.bytes)
    # It leaves its own margin, so only a reserve or a shortage limits it.
    room = max(sizing.margin, draft.headroom.least)
    limited = [card for card in sizing.cards if card.reserve or room > sizing.margin]
    return min((sizing.value_leaving(card, room) for card in limited), default=1.0)


def raise_to_max(draft: Draft) -> None:
    if not draft.may_raise or draft.args.kv_cache_bytes:
        return
    sizing, best = draft.sizing, _highest_value(draft)
    if sizing.spendable(best) > sizing.spendable(draft.requested):
        gpu = sizing.tightest(best).index
        draft.choose(best, "raised", f"the highest value that leaves {figure_text(draft.wanted)} of room on GPU{gpu}.")
    elif best < draft.requested and draft.inputs.beside:
        _keep_reserve(draft, best, "neighbours")


def pass_start_check(draft: Draft) -> None:
    sizing = draft.sizing
    if sizing.passes(draft.value):
        return
    if draft.args.kv_cache_bytes:  # the value then matters to the start check alone
        value = sizing.limit(draft.headroom.estimate // 4)
    else:
        value = min(draft.value, draft.value_leaving(draft.headroom.wanted().bytes))
    card = sizing.tightest(value)
    asked, free = size_text(sizing.budget(card, draft.value)), size_text(card.available)
    refusal = f"{draft.engine.title} would refuse to start, asking for {asked} where GPU{card.index} will have {free}."
    draft.choose(value, "refused", f"{refusal} {holders_text(card)}")


def keep_headroom(draft: Draft) -> None:
    sizing, least = draft.sizing, draft.headroom.least
    if draft.why != "fine" or draft.args.kv_cache_bytes:
        return
    for card in sizing.cards:
        usual = sizing.margin * bool(card.reserve) if sizing.sizes_itself else draft.usual_headroom(card)
        room = sizing.room(card, draft.requested)
        value = without_raising(draft, sizing.value_leaving(card, max(usual, least)))
        if room >= max(usual, least) or value >= draft.value:
            continue
        leaves, need = f"it would leave {room_text(draft, card)}", figure_text(draft.wanted)
        if room + card.reserve < least:
            draft.choose(value, "ran_out", f"{leaves}, and {_since_running_out(draft)}")
        elif room + card.reserve < usual:
            draft.choose(value, "thin", f"{leaves}, and load needs about {need}. {holders_text(card)}")
        else:
            _keep_reserve(draft, value, "reserved")


def without_raising(draft: Draft, value: float) -> float:
    """In place of an unset value, one above the engine's fallback would be a raise if the engine fell back.

    A watched launch shows that it does not, but the guard cannot know that.
    """
    inputs = draft.inputs
    was_seen = any(each.seen.sizes_itself for each in inputs.known.launches) and not inputs.launch.guard_only
    return value if draft.args.utilization is not None or was_seen else min(value, draft.sizing.fallback_value)


def _since_running_out(draft: Draft) -> str:
    headroom = draft.headroom
    text = f"since running out of memory on {utc_text(headroom.ran_out or 0)} it gets {figure_text(draft.wanted)}."
    if (count := headroom.lapses_in) is None:
        return text
    return f"{text} That lapses if it serves load without the extra room in {count} more launch{'es' * (count > 1)}."


def allow_for_desktop(draft: Draft) -> None:
    """A value that is changed anyway keeps its room when the desktop is at its usual peak."""
    sizing, proposed = draft.sizing, draft.value
    if proposed == draft.requested or draft.args.kv_cache_bytes:
        return
    room = sizing.room(sizing.tightest(proposed), proposed)
    rises = {card.index: draft.inputs.desktop_rise(card.index) for card in sizing.cards}
    most = max(room, draft.headroom.bound)
    value, gpu = min((sizing.value_leaving(c, min(room + rises[c.index], most)), c.index) for c in sizing.cards)
    if not rises[gpu] or value >= proposed:
        return
    if value <= draft.requested < proposed:
        draft.choose(draft.requested, "fine", "")
    else:
        draft.value = value
        draft.reason += f" The desktop on GPU{gpu} has lately held up to {size_text(rises[gpu])} more than now."


def _keep_reserve(draft: Draft, value: float, why: str) -> None:
    card = draft.sizing.tightest(value)
    draft.choose(value, why, f"that keeps {size_text(card.reserve)} on GPU{card.index} for others.")
