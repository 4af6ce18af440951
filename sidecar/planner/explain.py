"""Puts the chosen value into words: the reason, what it costs, and who holds the memory."""

from collections.abc import Iterator

from sidecar.core.plans import OVER_ITS_SHARE, CardShare, Figure, Finding, GpuPlan, Shortfall
from sidecar.core.readings import Holder
from sidecar.core.text import listed
from sidecar.core.units import MIB, size_text
from sidecar.planner.draft import Draft
from sidecar.planner.inputs import PlanInputs
from sidecar.planner.kv import KvModel

OTHERS_COST = "others_cost"
MOST_MODELS_NAMED = 8

_WORTH_A_WARNING = 256 * MIB  # of KV cache, over all cards
_MOST_HOLDERS_NAMED = 5
_WORTH_NAMING = 16 * MIB


def holder_text(holder: Holder) -> str:
    if holder.kind == "unattributed":
        return f"{size_text(holder.bytes)} unattributed"
    what = {
        "desktop": "desktop",
        "model": f"model {holder.model}",
        "starting": f"{holder.model}, still starting",
        "sleeper": f"{holder.model}, asleep",
        "leaving": f"{holder.model or 'a probe'}, still leaving",
        "orphan": f"orphan of {holder.model}",
    }.get(holder.kind)
    details = ", ".join(filter(None, (f"pid {holder.pid}" if holder.pid else None, what)))
    return f"{holder.name} ({details}) holds {size_text(holder.bytes)}"


def holders_text(card: GpuPlan) -> str:
    named = [holder for holder in card.holders if holder.bytes is None or holder.bytes >= _WORTH_NAMING]
    parts = [holder_text(holder) for holder in named[:_MOST_HOLDERS_NAMED]]
    if len(named) > _MOST_HOLDERS_NAMED:
        parts.append(f"{len(named) - _MOST_HOLDERS_NAMED} more")
    if card.strays.bytes:
        parts.append(f"the engine's own stray CUDA contexts take {size_text(card.strays.bytes)}")
    if card.reserve:
        parts.append(f"{size_text(card.reserve)} is reserved for others")
    if not parts:
        return f"On GPU{card.index}, the engine's CUDA context and NCCL take {size_text(card.overhead.bytes)}."
    return f"On GPU{card.index}: {'; '.join(parts)}."


def room_text(draft: Draft, card: GpuPlan) -> str:
    """The headroom that the user's own value leaves on a card."""
    return f"{size_text(max(0, draft.sizing.room(card, draft.requested)))} on GPU{card.index}"


def figure_text(figure: Figure) -> str:
    return f"{size_text(figure.bytes)} ({figure.source})"


def explain_value(draft: Draft) -> Iterator[Finding]:
    sizing, requested, value = draft.sizing, draft.requested, draft.value
    if own := draft.exceeded_length:
        text = (
            f"{draft.args.max_model_len:,} tokens are more than the {own:,} that the model's config.json allows. "
            f"{draft.engine.title} refuses such a length, whatever fits in memory."
        )
        yield Finding("beyond_own_length", "warning", text)
    if draft.why == "no_value":
        yield from _no_value(draft)
        return
    if draft.why == "fine" and draft.args.kv_cache_bytes and sizing.checks_at_start:
        yield Finding("fine", "info", f"{value:g} passes the start check, and the KV cache has a fixed size.")
    elif draft.why == "fine":
        yield Finding("fine", "info", sizing.why_fine(value))
    elif value == requested:
        yield Finding(draft.why, "warning", f"Keeps {requested:g}: {draft.reason}")
    else:
        verb = "Lowers" if value < requested else "Raises"
        if draft.inputs.launch.guard_only and draft.inputs.launch.takes_value:
            verb = "Asks the guard to lower"
        old = "the value" if sizing.sizes_itself and draft.args.utilization is None else f"{requested:g}"
        yield Finding(draft.why, "change", f"{verb} {old} to {value:g}: {draft.reason}")
        if draft.squeezed:
            card = sizing.tightest(value)
            left = f"only {size_text(max(0, sizing.room(card, value)))} of room stays on GPU{card.index}"
            yield Finding("thin_room", "warning", f"To hold the context, {left}; heavy load may run out of memory.")
        yield from _cost(draft)
    if draft.why != "has_served":
        yield from _context_warnings(draft, value)
    if draft.why in ("fine", "raised"):
        yield from _cost_of_others(draft)


def _cost(draft: Draft) -> Iterator[Finding]:
    sizing, kv = draft.sizing, draft.kv
    if draft.args.kv_cache_bytes:
        return
    before, after = sizing.spendable(draft.requested), sizing.spendable(draft.value)
    verb = "costs" if after < before else "adds"
    text = f"That {verb} {size_text(abs(before - after))} of KV cache a card"
    if kv and (was := kv.tokens(before)) is not None and (now := kv.tokens(after)) is not None:
        text += f", or {abs(was - now):,} tokens: {now:,} instead of {was:,} ({kv.source})"
    if (idle := sum(card.idle for card in sizing.at(draft.value))) >= _WORTH_NAMING:
        text += f". Every rank gets the same cache, so {size_text(idle)} stays idle on the other cards"
    yield Finding("cost", "info", text + ".")


def _cost_of_others(draft: Draft) -> Iterator[Finding]:
    """An engine that follows the free memory is refused nothing, and says nothing of what it lost."""
    sizing, value = draft.sizing, draft.value
    clean = sizing.on_clean_cards()
    lost = clean.spendable(value) - sizing.spendable(value)
    is_unified = any(gpu.unified for gpu in draft.inputs.gpus)
    if lost * len(sizing.cards) < _WORTH_A_WARNING or draft.args.kv_cache_bytes or is_unified:
        return
    card = sizing.tightest(value)
    text = f"What else is on GPU{card.index} costs {size_text(lost)} of KV cache{' a card' * (len(sizing.cards) > 1)}"
    now, could = draft.tokens_with(sizing), draft.tokens_with(clean)
    if draft.kv and now is not None and could:
        text += f": {now:,} tokens instead of {could:,} ({draft.kv.source})"
    if (idle := sum(each.idle for each in sizing.at(value))) >= _WORTH_NAMING:
        text += f". Every rank gets the same cache, so {size_text(idle)} stays idle on the other cards"
    yield Finding(OTHERS_COST, "warning", f"{text}. {holders_text(card)}")


def _context_warnings(draft: Draft, value: float) -> Iterator[Finding]:
    kv, args = draft.kv, draft.args
    if kv is None:
        text = "No files that give its size were found here, so its KV cache is not known before a watched launch."
        yield Finding("size_unknown", "info", text)
    elif args.kv_cache_bytes:
        card = draft.sizing.tightest(value)
        if (short := args.kv_cache_bytes + kv.non_kv - card.preloaded - card.available) > 0:
            text = (
                f"The KV cache that the command fixes may not fit: GPU{card.index} is about {size_text(short)} short."
            )
            yield Finding("fixed_kv", "warning", text)
        if not args.auto_length and args.kv_cache_bytes < (kv.context_bytes or 0) and not draft.inputs.known.last_ready:
            text = (
                f"The context may not fit. It needs {size_text(kv.context_bytes)} of KV cache ({kv.source}), and the "
                f"command fixes the cache at {size_text(args.kv_cache_bytes)}.{_safe_length(draft, value)}"
            )
            yield Finding("context_doubtful", "warning", text)
    elif not draft.engine.must_hold_context:
        yield from _small_cache(draft, kv, value)
    elif args.auto_length:
        tokens = kv.tokens(draft.sizing.spendable(value))
        if tokens is not None and tokens < (longest := kv.context or kv.longest or 0) * 0.99:
            text = (
                f"`{draft.engine.length_flag} auto` will give about {tokens:,} tokens "
                f"of context instead of {longest:,}."
            )
            yield Finding("context_shortened", "warning", text)
    elif kv.context_bytes and draft.spendable_range(value)[0] - kv.non_kv_high < kv.context_bytes:
        yield Finding("context_doubtful", "warning", f"The context may not fit. {_gap_text(draft, kv, value)}")


def _small_cache(draft: Draft, kv: KvModel, value: float) -> Iterator[Finding]:
    """For an engine that starts with any cache at all, and refuses the requests that it cannot hold."""
    budget, asked = draft.sizing.spendable(value), draft.args.max_model_len or 0
    least = draft.spendable_range(value)[0] - kv.non_kv_high
    if least <= 0:
        text = (
            f"It may not start: {value:g} gives {size_text(budget)}, and a rank needs {size_text(kv.non_kv)} "
            f"({kv.source}) before any KV cache."
        )
        yield Finding("may_not_fit", "warning", text)
    elif (tokens := kv.tokens(budget)) is not None and (kv.tokens_in(least) or 0) < asked:
        verb = "will" if tokens < asked else "may"
        text = f"The KV cache holds about {tokens:,} tokens, so requests of the full {asked:,} {verb} be refused."
        yield Finding("context_shortened", "warning", text)


def _gap_text(draft: Draft, kv: KvModel, value: float) -> str:
    budget, needed = draft.sizing.spendable(value), kv.context_bytes or 0
    cache, least = budget - kv.non_kv, draft.spendable_range(value)[0] - kv.non_kv_high
    subject = f"{kv.context:,} tokens need" if kv.context else "It needs"
    if kv.size and kv.size.cache.least >= needed:
        subject = f"One state block for each of `{draft.engine.sequences_flag}` comes to"
    left = f"{_value_text(draft, value)} leaves {size_text(max(0, cache))} ({kv.source})"
    text = f"{subject} {size_text(needed)} of KV cache, and {left}"
    if cache >= needed:
        text += f", but perhaps only {size_text(max(0, least))}."
    else:
        text += f": {size_text(needed - cache)} short."
        if (likely := kv.tokens(budget)) and kv.source == "estimated" and likely < (kv.context or 0):
            text += f" About {likely:,} tokens would fit."
    return text + _safe_length(draft, value)


def _safe_length(draft: Draft, value: float) -> str:
    length = draft.max_context(value)
    return f" `{draft.engine.length_flag} {length}` is safe." if length else ""


def _value_text(draft: Draft, value: float) -> str:
    is_unset = draft.sizing.sizes_itself and draft.args.utilization is None and value == draft.requested
    return "the free memory" if is_unset else f"{value:g}"


def _no_value(draft: Draft) -> Iterator[Finding]:
    sizing, kv = draft.sizing, draft.kv
    safe = draft.value_leaving(draft.headroom.wanted().bytes)
    value = draft.value_without_context
    card = min(sizing.cards, key=lambda each: sizing.for_limiting_stage(each, each.available))
    has = f"GPU{card.index} ({card.name}) has {size_text(max(0, card.available))} for a rank"
    if fixed := draft.args.kv_cache_bytes:
        text = f"The model and its fixed KV cache of {size_text(fixed)} will not fit: {has}."
    elif kv and kv.non_kv - card.preloaded >= card.available and not kv.stages:
        text = f"No value helps: {has}, which needs {size_text(kv.non_kv)} before any KV cache ({kv.source})."
    elif kv and kv.context_bytes and sizing.spendable(value) > kv.non_kv:
        text = f"The context will not fit. {_gap_text(draft, kv, value)}"
    elif kv:
        gives = f"{_value_text(draft, value)} gives {size_text(max(0, sizing.spendable(value)))}"
        text = f"No KV cache is left: {gives}, and a rank needs {size_text(kv.non_kv)} ({kv.source})."
    else:
        text = f"No value helps: {has}."
    yield Finding("will_not_fit", "warning", f"{text} {holders_text(card)} The value is left as written.")
    for model in dict.fromkeys(draft.inputs.sharing.over_share):
        text = f"{model} holds more than its share. Unload it: at its next start it leaves room for this model."
        yield Finding("companion_over_share", "advice", text)
    if kv and not fixed:
        holding = sizing.value_spending(kv.non_kv_high + (kv.context_bytes or 0))
        if draft.requested < holding <= safe:
            text = f"A value of {holding:g} would hold it, and there is room for that; `mode: max` would raise it."
            yield Finding("raise_it", "advice", text)


def share_text(share: CardShare, taken: int) -> str:
    """Completes "Lowers 0.9 to 0.45: "."""
    why = f"to leave room for {listed(share.beside)}" if share.beside else "for the capacity that it declares"
    if not share.beside and taken > share.bytes * OVER_ITS_SHARE:
        why = f"the least that it needs, though it declares only {size_text(share.bytes)}"
    return f"it is held to {size_text(taken)} of GPU{share.gpu}, {why}. `share: false` undoes this."


def about_the_companions(inputs: PlanInputs) -> Iterator[Finding]:
    sharing = inputs.sharing
    if sharing.short:
        yield Finding("companions_short", "info", shortfall_text(sharing.short))
    if inputs.model in sharing.unknown:
        text = f"It leaves no room for {listed(sharing.companions)}, since its own size is not known."
        yield Finding("not_shared", "info", text)
    elif sharing.unknown:
        text = f"No room is left for {listed(sharing.unknown)}, whose size is not known until it has been watched."
        yield Finding("companion_unknown", "info", text)


def shortfall_text(short: Shortfall) -> str:
    order = f" when {short.last} starts last" if short.last else ""
    lack = f"GPU{short.gpu} is {size_text(short.bytes)} short{order} ({short.source})"
    models = " + ".join(short.models) if len(short.models) <= MOST_MODELS_NAMED else listed(short.models)
    if short.companions:
        return f"{models} may run together, but {lack}."
    return (
        f"{models} may run together, but at their own values {lack}. They get shares once they have been launched "
        "together, or at once in a group with `swap: false`."
    )
