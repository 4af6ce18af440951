"""Puts the chosen value into words: why, what it costs, and who is to thank for it."""

from collections.abc import Iterator

from sidecar.core.clock import date_text
from sidecar.core.plans import Finding, GpuPlan
from sidecar.core.readings import Holder
from sidecar.core.units import MIB, size_text
from sidecar.planner.kv import KvModel
from sidecar.planner.value import Choice, SizingInputs

_MOST_NAMED = 5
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
    parts = [holder_text(holder) for holder in named[:_MOST_NAMED]]
    if len(named) > _MOST_NAMED:
        parts.append(f"{len(named) - _MOST_NAMED} more")
    if card.strays.bytes:
        parts.append(f"the engine's own stray contexts take {size_text(card.strays.bytes)}")
    if card.reserve:
        parts.append(f"{size_text(card.reserve)} is reserved for others")
    if not parts:
        return f"On GPU{card.index}, the engine's context and NCCL take {size_text(card.overhead.bytes)}."
    return f"On GPU{card.index}: {'; '.join(parts)}."


def explain_value(question: SizingInputs, choice: Choice) -> Iterator[Finding]:
    if choice.why == "no_value":
        yield from _no_value(question)
        return
    yield _headline(question, choice)
    if choice.squeezed:
        card = question.sizing.tightest(choice.value)
        room = size_text(max(0, question.sizing.room(card, choice.value)))
        text = f"To hold the context, only {room} of room stays on GPU{card.index}; heavy load may run out of memory."
        yield Finding("thin_room", "warning", text)
    if choice.value != question.requested:
        yield from _cost(question, choice)
    yield from _context_warnings(question, choice.value)


def _headline(question: SizingInputs, choice: Choice) -> Finding:
    sizing, requested, value = question.sizing, question.requested, choice.value
    card = sizing.tightest(value)
    gpu, holders = f"GPU{card.index}", holders_text(card)
    room = size_text(max(0, sizing.room(card, requested)))
    wanted = question.room.wanted(closely=question.highest)
    need = f"{size_text(wanted.bytes)} ({wanted.source})"
    lowers = f"Lowers {requested:g} to {value:g}"
    match choice.why:
        case "refused":
            asked, free = size_text(sizing.budget(card, requested)), size_text(card.available)
            text = f"{lowers}: vLLM would refuse to start, asking for {asked} where {gpu} will have {free}. {holders}"
        case "thin":
            text = f"{lowers}: it would leave {room} on {gpu}, and load needs about {need}. {holders}"
        case "ran_out":
            when = date_text(question.room.ran_out or 0)
            text = (
                f"{lowers}: it would leave {room} on {gpu}, and since running out of memory on {when} it gets {need}."
            )
        case "reserved" | "neighbours":
            text = f"{lowers}, to keep {size_text(card.reserve)} on {gpu} for others."
        case "raised":
            text = f"Raises {requested:g} to {value:g}, the highest value that leaves {need} of room on {gpu}."
        case "kept_for_context":
            text = (
                f"Keeps {requested:g}, since no lower value is known to hold the context. It leaves only {room} on "
                f"{gpu}, so heavy load may run out of memory. {holders}"
            )
        case "kept_for_leavers":
            text = f"Keeps {requested:g}: the memory that it lacks is on its way back. {holders}"
        case _:
            return Finding("fine", "info", _why_fine(question, room, gpu))
    return Finding(choice.why, "warning" if value == requested else "change", text)


def _why_fine(question: SizingInputs, room: str, gpu: str) -> str:
    match question.sizing.rule:
        case "self_sizing":
            return "This vLLM sizes itself to the free memory, so the value is left alone."
        case "inclusive":
            return f"This vLLM takes others' memory out of its own budget, so {question.requested:g} stays."
        case "of_free":
            return f"SGLang takes {question.requested:g} of what is free, which leaves {room} on {gpu}."
    if question.inputs.launch.args.kv_cache_bytes:
        return f"{question.requested:g} passes the start check, and the KV cache has a fixed size."
    return f"{question.requested:g} passes the start check, with {room} of room on {gpu}."


def _cost(question: SizingInputs, choice: Choice) -> Iterator[Finding]:
    sizing, kv = question.sizing, question.kv
    if question.inputs.launch.args.kv_cache_bytes:
        return
    before, after = sizing.spendable(question.requested), sizing.spendable(choice.value)
    verb = "costs" if after < before else "adds"
    text = f"That {verb} {size_text(abs(before - after))} of KV cache a card"
    if kv and (was := kv.tokens(before)) is not None and (now := kv.tokens(after)) is not None:
        text += f", or {abs(was - now):,} tokens: {now:,} instead of {was:,} ({kv.source})"
    if (idle := sum(card.idle for card in sizing.at(choice.value))) >= _WORTH_NAMING:
        text += f". Every rank gets the same budget, so {size_text(idle)} stays idle on the other cards"
    yield Finding("cost", "info", text + ".")


def _context_warnings(question: SizingInputs, value: float) -> Iterator[Finding]:
    kv, args = question.kv, question.inputs.launch.args
    if kv is None:
        text = (
            "The model's files were not found here, so its KV cache and context are not known before a watched launch."
        )
        yield Finding("size_unknown", "info", text)
    elif args.kv_cache_bytes:
        card = question.sizing.tightest(value)
        if (short := args.kv_cache_bytes + kv.non_kv - card.available) > 0:
            text = (
                f"The KV cache that the command fixes may not fit: GPU{card.index} is about {size_text(short)} short."
            )
            yield Finding("fixed_kv", "warning", text)
    elif args.auto_length:
        tokens = kv.tokens(question.sizing.spendable(value))
        if tokens is not None and tokens < (longest := kv.context or kv.longest or 0) * 0.99:
            text = f"`--max-model-len auto` will give about {tokens:,} tokens of context instead of {longest:,}."
            yield Finding("context_shortened", "warning", text)
    elif _gap(kv, question.sizing.spendable(value)) > 0:
        yield Finding("context_doubtful", "warning", f"The context may not fit. {_gap_text(question, kv, value)}")


def _gap(kv: KvModel, budget: int) -> int:
    return (kv.context_bytes or 0) + kv.non_kv - budget


def _gap_text(question: SizingInputs, kv: KvModel, value: float) -> str:
    budget = question.sizing.spendable(value)
    length = f"{kv.context:,} tokens need" if kv.context else "It needs"
    text = (
        f"{length} {size_text(kv.context_bytes)} of KV cache, and {value:g} leaves "
        f"{size_text(max(0, budget - kv.non_kv))} ({kv.source}): {size_text(_gap(kv, budget))} short."
    )
    likely, surely = kv.tokens(budget), kv.tokens_in(budget - kv.non_kv_high)
    if likely and kv.source == "estimated":
        text += f" About {likely:,} tokens would fit."
    return f"{text} `--max-model-len {surely}` is safe." if surely else text


def _no_value(question: SizingInputs) -> Iterator[Finding]:
    sizing, kv = question.sizing, question.kv
    safe = min(sizing.value_leaving(card, question.room.wanted().bytes) for card in sizing.cards)
    value = question.requested if sizing.passes(question.requested) else max(0, min(safe, question.requested))
    card = min(sizing.cards, key=lambda each: each.available)
    has = f"GPU{card.index} ({card.name}) has {size_text(max(0, card.available))} for a rank"
    if fixed := question.inputs.launch.args.kv_cache_bytes:
        text = f"The model and its fixed KV cache of {size_text(fixed)} will not fit: {has}."
    elif kv and kv.non_kv >= card.available:
        text = f"No fraction helps: {has}, which needs {size_text(kv.non_kv)} before any KV cache ({kv.source})."
    elif kv and kv.context_bytes and sizing.spendable(value) > kv.non_kv:
        text = f"The context will not fit. {_gap_text(question, kv, value)}"
    elif kv:
        budget = size_text(max(0, sizing.spendable(value)))
        text = f"No KV cache is left: {value:g} gives {budget}, and a rank needs {size_text(kv.non_kv)} ({kv.source})."
    else:
        text = f"No fraction helps: {has}."
    yield Finding("will_not_fit", "warning", f"{text} {holders_text(card)} The value is left as written.")
    if kv and not fixed:
        holding = sizing.value_spending(kv.non_kv_high + (kv.context_bytes or 0))
        if question.requested < holding <= safe:
            text = f"A value of {holding:g} would hold it, and there is room for that; `mode: max` would raise it."
            yield Finding("raise_it", "advice", text)
