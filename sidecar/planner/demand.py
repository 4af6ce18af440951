"""The plan for an engine with no memory fraction: what it needs on each card, and what it does with what is free."""

from collections.abc import Iterator, Mapping

from msgspec import Struct, structs

from sidecar.core.demand import ESTIMATE_ERROR, Allocation, Demand, Usage
from sidecar.core.launches import Changes
from sidecar.core.plans import CardShare, Figure, Finding, GpuPlan, Need, Plan, Source
from sidecar.core.readings import CLEAN_BELOW
from sidecar.core.records import Seen
from sidecar.core.text import capitalised, sentence
from sidecar.core.units import MIB, size_text
from sidecar.engines.registry import engine_for
from sidecar.planner.blame import held_back, weigh_blame
from sidecar.planner.explain import holders_text, share_text
from sidecar.planner.inputs import PlanInputs
from sidecar.planner.overhead import estimated_context

_SPARE_AFTER_FITTING = 1024 * MIB  # beyond its margin; an engine that had to make do stops within a layer of that
_ENDLESS = 2**50


class Claim(Struct, kw_only=True):
    """Bytes by GPU, with the CUDA context."""

    need: dict[int, int]  # the least that it serves with
    ask: dict[int, int]  # as written, on these cards
    margin: dict[int, int]  # must be free as well when it starts, or it makes do with less
    elastic: bool  # it can be held between its need and its ask
    pooling: bool
    source: Source
    lower_bound: bool


class _Sizes:
    """The estimate, corrected by the latest watched launch that showed the model's whole size."""

    def __init__(self, inputs: PlanInputs, demand: Demand) -> None:
        self.demand = demand
        self.overheads = {gpu.index: estimated_context(gpu) for gpu in inputs.gpus}
        self.free = {gpu.index: gpu.free - self.overheads[gpu.index] for gpu in inputs.gpus}
        self._excess = self._learned_excess(inputs)
        self.source: Source = "estimated" if self._excess is None else "learned"
        self.lower_bound = self._excess is None and demand.unknown is not None
        self.need = self.corrected(demand.need(self.free))
        self.is_known = self.need.total > 0
        self.elastic = demand.can_be_held and inputs.launch.takes_env

    def corrected(self, usage: Usage) -> Usage:
        for gpu, excess in (self._excess or {}).items():
            card = usage.cards.setdefault(gpu, Allocation())
            for part in ("buffers", "cache", "weights"):  # the least certain first
                change = max(excess, -getattr(card, part))
                setattr(card, part, getattr(card, part) + change)
                excess -= change
        return usage

    @property
    def usable(self) -> dict[int, int]:
        """What is free for the estimate's own figures."""
        return {gpu: size - (self._excess or {}).get(gpu, 0) for gpu, size in self.free.items()}

    def with_overheads(self, usage: Usage) -> dict[int, int]:
        return {gpu: card.total + self.overheads[gpu] for gpu, card in sorted(usage.cards.items())}

    def _learned_excess(self, inputs: PlanInputs) -> dict[int, int] | None:
        """By GPU, how much more than the estimate it held. A launch that served load comes first."""
        demand = self.demand
        for record, plan in sorted(inputs.alike(), key=lambda pair: not pair[0].seen.served):
            if record.seen.ready_after is None or record.time < demand.changed:
                continue
            free = self.free | {gpu.index: gpu.free - self.overheads.get(gpu.index, 0) for gpu in plan.gpus}
            peaks = {gpu.index: gpu.peak for gpu in record.seen.gpus if gpu.peak and gpu.index in self.free}
            held = {gpu: peak - self.overheads[gpu] for gpu, peak in peaks.items()}
            if held and self._was_whole(record.seen, held, free):
                expected = {gpu: card.total for gpu, card in demand.need(free).cards.items()}
                return {gpu: max(0, held.get(gpu, 0)) - expected.get(gpu, 0) for gpu in expected | held}
        return None

    def _was_whole(self, seen: Seen, held: Mapping[int, int], free: Mapping[int, int]) -> bool:
        """False if the engine may have chosen its size by what was free, or the figure is less than the weights."""
        demand, expected = self.demand, self.demand.start(free)
        weights = sum(card.weights for card in demand.need(free).cards.values())
        if sum(size + self.overheads[gpu] for gpu, size in held.items()) <= weights:
            return False
        if not (demand.picks_context or demand.spills):
            return True
        spare = (gpu.free_at_peak - demand.margins[gpu.index] for gpu in seen.gpus if gpu.index in demand.margins)
        had_plenty = min(spare, default=0) > _SPARE_AFTER_FITTING
        if demand.unknown:
            return had_plenty
        if demand.picks_context and demand.need(free).kv_tokens != _unhindered(demand).kv_tokens:
            return False  # it ran with another context than its need counts
        is_complete = sum(held.values()) >= _resident(demand.need(free))
        return had_plenty or (is_complete and not expected.spilled and not demand.picks_context)


def _unhindered(demand: Demand) -> Usage:
    return demand.start(dict.fromkeys(demand.margins, _ENDLESS))


def _resident(usage: Usage) -> int:
    return sum(card.weights + card.cache for card in usage.cards.values())


def claim_of(inputs: PlanInputs) -> Claim | None:
    """None if nothing is known of its size."""
    if not (demand := inputs.launch.demand) or not (sizes := _Sizes(inputs, demand)).is_known:
        return None
    need = ask = sizes.with_overheads(sizes.need)
    if demand.picks_context and not demand.unknown:
        written = sizes.with_overheads(sizes.corrected(demand.start(sizes.usable)))
        ask = {gpu: max(size, written[gpu]) for gpu, size in need.items()}
    adapts = demand.picks_context or demand.spills
    return Claim(
        need=need,
        ask=ask,
        margin={gpu: demand.margins.get(gpu, 0) if adapts else 0 for gpu in need},
        elastic=sizes.elastic,
        pooling=demand.pooling,
        source=sizes.source,
        lower_bound=sizes.lower_bound,
    )


def watched_needs(inputs: PlanInputs) -> list[Need]:
    """For a launch that cannot be planned: what it last took with this set-up."""
    seen = next((record.seen for record, _ in inputs.alike() if record.seen.ready_after is not None), Seen())
    return [Need(gpu.index, gpu.peak, "learned") for gpu in seen.gpus if gpu.peak]


def plan_demand(plan: Plan, inputs: PlanInputs, demand: Demand) -> None:
    sizes = _Sizes(inputs, demand)
    if not sizes.is_known:
        text = f"Size unknown: {sentence(demand.unknown or 'none of it goes to a GPU')} The command runs as written."
        plan.findings.append(Finding("size_unknown", "info", text))
        return
    usage = as_written = sizes.corrected(demand.start(sizes.usable))
    reserve = inputs.settings.reserve
    shares = {share.gpu: share for share in inputs.sharing.shares if sizes.elastic and share.gpu in demand.margins}
    free = {gpu.index: gpu.free for gpu in inputs.gpus}
    beyond_share = {gpu: free[gpu] - demand.margins[gpu] - share.bytes for gpu, share in shares.items()}
    # What is to stay free for others, on top of the engine's own margin.
    leave = {gpu: size for gpu in demand.margins if (size := max(reserve.get(gpu, 0), beyond_share.get(gpu, 0))) > 0}
    if leave and sizes.elastic:
        limits = {gpu: sizes.free[gpu] - demand.margins[gpu] - size for gpu, size in leave.items()}
        env, held = demand.held_to(sizes.free, limits)
        blamed = {name: finding for name in env if (finding := held_back(weigh_blame(inputs), name, inputs.model))}
        if blamed:
            plan.omitted, plan.findings = list(blamed), [*plan.findings, *blamed.values()]
        elif env:
            if gpus := [gpu for gpu in shares if beyond_share[gpu] > reserve.get(gpu, 0)]:
                plan.findings.append(_sharing(plan, shares[gpus[0]], sizes.with_overheads(sizes.corrected(held))))
            plan.findings.append(_shortening(plan, env, sizes.corrected(held), as_written))
            if plan.mode != "observe":
                plan.changes, usage = Changes(env=env), held
    _write_cards(plan, sizes, usage, leave)
    outcome = _outcome(plan, sizes, usage)
    if outcome.code in ("will_not_fit", "may_not_fit") and inputs.started_with_no_more():
        text = "The sums say that it is too large, but it has started with no more free memory."
        outcome = Finding("has_served", "warning", text)
    plan.findings += [outcome, *_about_the_figures(sizes)]
    plan.verdict = "will_not_fit" if outcome.code == "will_not_fit" else "unchanged"
    if plan.changes.env:
        plan.verdict = "corrected"
    _write_context(plan, sizes, usage, as_written)


def _sharing(plan: Plan, share: CardShare, taken: Mapping[int, int]) -> Finding:
    text = share_text(share, taken.get(share.gpu, 0))
    if plan.mode == "observe":
        return Finding("shared", "warning", f"Not applied: {text}")
    return Finding("shared", "change", capitalised(text))


def _shortening(plan: Plan, env: Mapping[str, str], held: Usage, as_written: Usage) -> Finding:
    settings = " ".join(f"{name}={value}" for name, value in env.items())
    text = f"Sets {settings}, which leaves {size_text(as_written.total - held.total)} more for others"
    if held.context != as_written.context:
        text += f" and shortens the context from about {as_written.context:,} tokens to {held.context:,}"
    return Finding("context_shortened", "warning", f"{'Not applied: ' * (plan.mode == 'observe')}{text}.")


def _write_cards(plan: Plan, sizes: _Sizes, usage: Usage, leave: Mapping[int, int]) -> None:
    needs = sizes.with_overheads(sizes.need)
    plan.needs = [Need(gpu, size, sizes.source, sizes.lower_bound) for gpu, size in needs.items()]
    for at, card in enumerate(plan.gpus):
        if parts := usage.cards.get(card.index):
            plan.gpus[at] = structs.replace(
                card,
                overhead=Figure(sizes.overheads[card.index]),
                reserve=leave.get(card.index, 0),
                available=sizes.free[card.index],
                budget=parts.total,
                room=sizes.free[card.index] - parts.total,
                parts=parts,
            )
    plan.limiting_gpu = min((card for card in plan.gpus if card.parts), key=lambda card: card.room).index
    plan.weights = Figure(sum(card.weights for card in sizes.need.cards.values()))
    if not sizes.demand.may_hold_less:
        # A model that is larger than its empty cards is meant to run partly on the CPU.
        empty = {card.index: card.total - card.overhead.bytes for card in plan.gpus}
        plan.resident = min(_resident(sizes.demand.least(sizes.free)), _resident(sizes.demand.start(empty)))


def _write_context(plan: Plan, sizes: _Sizes, usage: Usage, as_written: Usage) -> None:
    if sizes.demand.unknown or not usage.kv_tokens or not usage.context:
        return
    plan.context, plan.kv_tokens_requested = usage.context, as_written.kv_tokens
    if plan.verdict != "will_not_fit":
        plan.kv_tokens, plan.full_requests = usage.kv_tokens, usage.kv_tokens * 100 // usage.context / 100
        plan.kv_tokens_range = (_tokens_with(-1, plan, sizes, usage), _tokens_with(1, plan, sizes, usage))
    error = ESTIMATE_ERROR if sizes.source == "estimated" else 0
    room = {card.index: sizes.usable[card.index] - card.reserve - error for card in plan.gpus}
    plan.max_context = sizes.demand.longest_context(room)


def _tokens_with(sign: int, plan: Plan, sizes: _Sizes, usage: Usage) -> int:
    """The cache that the engine would pick, were the estimate off by as much as it can be."""
    free = {}
    for gpu, card in usage.cards.items():
        seen = card.total + sizes.demand.margins.get(gpu, 0) if plan.changes.env else sizes.free[gpu]
        free[gpu] = seen + sign * (ESTIMATE_ERROR + card.buffers)
    return (max if sign > 0 else min)(sizes.demand.start(free).kv_tokens or 0, usage.kv_tokens or 0)


def _outcome(plan: Plan, sizes: _Sizes, usage: Usage) -> Finding:
    card = next(card for card in plan.gpus if card.index == plan.limiting_gpu)
    gpu, demand, fit = f"GPU{card.index}", sizes.demand, engine_for(plan.engine).fit_flag
    about = "at least " if sizes.lower_bound else "" if sizes.source == "learned" else "about "
    at_context = f" with a context of {usage.context:,}" if usage.context and not demand.unknown else ""
    if at_context and (usage.kv_tokens or 0) > (usage.context or 0):
        at_context += f" in a KV cache of {usage.kv_tokens:,} tokens"
    in_the_way = "".join(f" {holders_text(each)}" for each in plan.gpus if each.parts and _is_shared(each))
    if demand.spills and (usage.spilled or card.room < 0) and any(each.available > 0 for each in plan.gpus):
        moved = size_text(usage.spilled - sum(min(0, each.room) for each in plan.gpus))
        text = f"{fit} will move {about}{moved} of it to the CPU, so it starts but runs slowly"
        if demand.unknown:
            text = f"{about}{moved} of it must stay on the CPU"
        return Finding("spill", "warning", f"It will not fit on its GPUs{at_context}: {text}.{in_the_way}")
    if card.room < 0:
        size = sizes.need.cards[card.index].total if usage.spilled else card.budget
        needs = f"it needs {about}{size_text(size + card.overhead.bytes)} on {gpu}{at_context * (not usage.spilled)}"
        text = f"{needs}, and {size_text(card.free)} is free.{in_the_way}"
        if all(-each.room <= _doubt(each, sizes) for each in plan.gpus):
            return Finding("may_not_fit", "warning", f"It may not fit: {text}")
        return Finding("will_not_fit", "warning", f"It will not fit: {text}")
    if sizes.lower_bound:
        return Finding("fine", "info", f"What is known of it fits, with {size_text(card.room)} left on {gpu}.")
    whole = _unhindered(demand).context
    if at_context and usage.context != whole and not plan.changes.env:
        text = f"{fit} will leave a context of about {usage.context:,} tokens, of the model's {whole:,}.{in_the_way}"
        return Finding("fitted", "info", text)
    return Finding("fine", "info", f"It fits{at_context}, with {about}{size_text(card.room)} left on {gpu}.")


def _is_shared(card: GpuPlan) -> bool:
    return bool(card.holders) and card.total - card.free >= CLEAN_BELOW


def _doubt(card: GpuPlan, sizes: _Sizes) -> int:
    """By how much the figure may be too high. Newer builds need smaller buffers."""
    return card.parts.buffers if card.parts and sizes.source == "estimated" else CLEAN_BELOW


def _about_the_figures(sizes: _Sizes) -> Iterator[Finding]:
    if sizes.lower_bound:
        text = f"Its size is only a lower bound: {sentence(sizes.demand.unknown or '')}"
        yield Finding("lower_bound", "info", text)
