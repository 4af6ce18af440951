"""The rules that propose a value. A lower one keeps memory free, and a higher one is for `max` mode alone."""

from sidecar.core.clock import date_text
from sidecar.core.units import size_text
from sidecar.planner.blame import RAISE
from sidecar.planner.draft import Draft
from sidecar.planner.explain import figure_text, holders_text, shortage_text


def forbid_risky_raise(draft: Draft) -> None:
    """The launch is then planned as in `fit`."""
    inputs = draft.inputs
    if not draft.may_raise:
        return
    if draft.omits(RAISE):
        draft.may_raise = False
    elif any(gpu.unified for gpu in inputs.gpus):
        _do_not_raise(draft, "the host itself needs the same memory")
    elif not draft.engine.budget_covers_activations and draft.headroom.growth is None:
        need = f"what {draft.engine.title} needs beyond its fraction"
        _do_not_raise(draft, f"{need} is not known until it has been watched under load")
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
    if sizing.sizes_itself:  # it keeps its own margin, so only a reserve limits it
        return min((sizing.value_leaving(card, 0) for card in sizing.cards if card.reserve), default=1.0)
    return draft.value_leaving(draft.wanted.bytes)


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
    if draft.why != "fine" or draft.args.kv_cache_bytes or sizing.sizes_itself:
        return
    for card in sizing.cards:
        usual, room = draft.usual_headroom(card), sizing.room(card, draft.requested)
        value = sizing.value_leaving(card, max(usual, least))
        if room >= max(usual, least) or value >= draft.value:
            continue
        leaves, need = f"it would leave {shortage_text(draft, card)}", figure_text(draft.wanted)
        if room + card.reserve < least:
            when = date_text(draft.headroom.ran_out or 0)
            draft.choose(value, "ran_out", f"{leaves}, and since running out of memory on {when} it gets {need}.")
        elif room + card.reserve < usual:
            draft.choose(value, "thin", f"{leaves}, and load needs about {need}. {holders_text(card)}")
        else:
            _keep_reserve(draft, value, "reserved")


def cap_self_sizing(draft: Draft) -> None:
    if draft.sizing.sizes_itself and not draft.args.kv_cache_bytes and (value := _highest_value(draft)) < draft.value:
        _keep_reserve(draft, value, "reserved")


def _keep_reserve(draft: Draft, value: float, why: str) -> None:
    card = draft.sizing.tightest(value)
    draft.choose(value, why, f"that keeps {size_text(card.reserve)} on GPU{card.index} for others.")
