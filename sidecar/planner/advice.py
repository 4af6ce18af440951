"""What else the user should know, and what would give memory back."""

from collections.abc import Iterator

from sidecar.core.launches import GuardLevel
from sidecar.core.plans import Finding, GpuPlan
from sidecar.core.readings import WORTH_MOVING, Holder
from sidecar.core.units import size_text
from sidecar.engines.sizing import Sizing
from sidecar.planner.draft import Draft
from sidecar.planner.explain import holder_text
from sidecar.planner.inputs import PlanInputs
from sidecar.planner.overhead import estimated_context
from sidecar.planner.strays import StrayRecord

GUARD_DOES = {
    "pin": "Adds the guard (pin): each worker selects its own GPU before other plugins run.",
    "full": "Adds the guard (full): workers select their own GPU first, and the API server and engine core drop "
    "CUDA contexts that hold nothing.",
}


def returned_by_guard(cards: list[GpuPlan], strays: StrayRecord) -> int:
    """Over all cards: what the tightest one gains, every rank can use."""
    freed = {card.index: max(0, strays.most.get(card.index, 0) - card.strays.bytes) for card in cards}
    unguarded = min(card.available - freed[card.index] for card in cards)
    return max(sum(freed.values()), (min(card.available for card in cards) - unguarded) * len(cards))


def _tokens_gained(draft: Draft, before: GuardLevel, after: GuardLevel) -> int:
    """None are, where the budget is a share of the total: strays then cost room, or the start itself."""
    was, now = (draft.tokens_with(draft.sizing_under(guard)) or 0 for guard in (before, after))
    return 0 if draft.args.kv_cache_bytes else max(0, now - was)


def about_the_guard(draft: Draft, returned: int) -> Iterator[Finding]:
    inputs, guard, strays = draft.inputs, draft.guard, draft.strays
    launch, first = inputs.launch, inputs.gpus[0]
    plugins = ", ".join(launch.installation.plugins) if launch.installation else ""
    parts = [GUARD_DOES[guard]] if guard != "off" else []
    if plugins:
        parts.append(f"Third-party plugins: {plugins}.")
    if strays.most:
        where = ", ".join(f"{size_text(size)} on GPU{gpu}" for gpu, size in sorted(strays.most.items()))
        parts.append(f"Stray CUDA contexts on record: {where} ({', '.join(strays.roles).replace('_', ' ')}).")
        if returned:
            tokens = f", or {gained:,} tokens" if (gained := _tokens_gained(draft, "off", guard)) else ""
            parts.append(f"The guard gives back {size_text(returned)} over the model's cards{tokens}.")
        if guard == "full" and (servers := inputs.engine.unreleased_servers(launch)):
            parts.append(f"It cannot release the CUDA contexts of the {servers} API servers.")
    elif count := draft.possible_strays:
        size = count * estimated_context(first)
        parts.append(
            f"If one touches CUDA as it loads, up to {count} stray CUDA context{'s' * (count > 1)} may land on "
            f"GPU{first.index}: about "
            f"{size_text(size)}, which would cost {size_text(size * len(inputs.gpus))} over the model's cards."
        )
    if parts:
        yield Finding("guard" if guard != "off" else "strays", "change" if guard != "off" else "info", " ".join(parts))
    is_held_back = inputs.settings.guard in ("off", "pin") and launch.takes_guard and not inputs.guard_obstacle
    if is_held_back and not inputs.engine.release_obstacle(launch) and (gained := _tokens_gained(draft, guard, "full")):
        text = f"`guard: full` would remove stray CUDA contexts, and give back {gained:,} tokens."
        yield Finding("guard_would_help", "advice", text)


def about_the_host(inputs: PlanInputs) -> Iterator[Finding]:
    orphans = [holder for gpu in inputs.gpus for holder in gpu.holders if holder.kind == "orphan"]
    if orphans:
        pids = " ".join(dict.fromkeys(str(holder.pid) for holder in orphans if holder.pid))
        cure = f" `kill {pids}` would give that back." if pids else ""
        yield Finding("orphans", "warning", f"Left behind: {'; '.join(map(holder_text, orphans))}.{cure}")
    if any(gpu.unified for gpu in inputs.gpus):
        text = "Memory is shared with the host, so this plan holds for now only, and no shortage is remembered."
        yield Finding("unified", "info", text)
    elif inputs.snapshot.wsl or inputs.snapshot.foreign_pids:
        cause = "Under WSL2" if inputs.snapshot.wsl else "Without the host's PID namespace"
        yield Finding("holders_unknown", "info", f"{cause}, the cards' totals are known, but not who holds what.")


def about_the_launch(inputs: PlanInputs, sizing: Sizing) -> Iterator[Finding]:
    launch, probe, engine = inputs.launch, inputs.probe, inputs.engine
    if engine.assumed_version and engine.regime(launch) is None:
        text = f"{engine.title}'s version was not found; {engine.assumed_version} is assumed."
        yield Finding("version_unknown", "info", text)
    if any(card.overhead.source == "estimated" for card in sizing.cards):
        cause = f"the probe could not run ({probe.error})" if probe and probe.error else "there is no probe result"
        yield Finding("estimated", "info", f"The CUDA context and NCCL are estimates: {cause}.")
    if launch.size and launch.size.from_parameters and not any(record.seen.weights for record in inputs.history):
        yield Finding("no_weights", "info", "No weight files were found, so their size comes from the parameter count.")
    yield from engine.findings(launch, sizing.cards)


def in_the_way(card: GpuPlan) -> list[Holder]:
    """The card's holders, but for the one that keeps the model's own weights for it."""
    own = min(card.holders, key=lambda holder: abs((holder.bytes or 0) - card.preloaded), default=None)
    return [holder for holder in card.holders if not (card.preloaded and holder is own)]


def ways_back(inputs: PlanInputs, sizing: Sizing, value: float) -> Iterator[Finding]:
    """For a launch that is short of room."""
    tightest = sizing.tightest(value)
    ours = inputs.gpus
    usable = [gpu for gpu in inputs.snapshot.gpus if not (gpu.error or gpu.mig)]
    spare = {gpu.index: gpu.free - inputs.settings.reserve.get(gpu.index, 0) for gpu in usable}
    best = sorted(usable, key=lambda gpu: (-spare[gpu.index], gpu not in ours))[: len(ours)]
    gain = spare[best[-1].index] - min(spare[gpu.index] for gpu in ours)
    if gain >= WORTH_MOVING and not tightest.preloaded:
        indexes = ",".join(str(index) for index in sorted(gpu.index for gpu in best))
        line = f"CUDA_VISIBLE_DEVICES={indexes}"
        if inputs.launch.container:
            line = f"Moving the container to {', '.join(f'GPU{index}' for index in indexes.split(','))}"
        elif len({gpu.name for gpu in usable}) > 1:
            line = f"CUDA_DEVICE_ORDER=PCI_BUS_ID {line}"
        yield Finding("better_gpus", "advice", f"{line} would give each rank {size_text(gain)} more.")
    movable = [each for each in in_the_way(tightest) if each.kind != "orphan" and (each.bytes or 0) >= WORTH_MOVING]
    size = inputs.launch.size
    if movable and not (size and size.non_kv_low > tightest.total):
        held = size_text(sum(holder.bytes or 0 for holder in movable))
        names = ", ".join(dict.fromkeys(holder.model or holder.name for holder in movable))
        text = (
            f"Others hold {held} of GPU{tightest.index} ({names}). No value gives that memory back; freeing it would."
        )
        yield Finding("free_the_card", "advice", text)
    largest = max(sizing.cards, key=lambda card: card.available)
    is_lopsided = largest.available > 2 * tightest.available
    if size and is_lopsided and size.non_kv + size.weights * (len(ours) - 1) < largest.available:
        text = f"GPU{largest.index} alone, with no tensor parallelism, has room for the weights."
        yield Finding("one_card", "advice", text)
