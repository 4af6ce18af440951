"""Which models fit on the cards together."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from msgspec import Struct

from sidecar.core.plans import Plan, Source
from sidecar.core.records import LaunchRecord
from sidecar.engines.registry import engine_for
from sidecar.planner.room import followed_its_plan

MOST_STEPS = 200_000  # of the search for combinations, which can be astronomically many


class Footprint(Struct, kw_only=True):
    """Bytes by GPU."""

    model: str
    takes: dict[int, int]  # when it starts first
    needs: dict[int, int]  # when it starts last; less for an engine that sizes itself to what is free
    source: Source


class Shortfall(Struct, kw_only=True):
    models: list[str]
    gpu: int
    bytes: int
    last: str | None  # the model whose start fails, if they do fit in another order
    source: Source


def planned_footprint(plan: Plan, history: Sequence[LaunchRecord]) -> Footprint | None:
    """From a plan for empty cards, and the model's launches with the same set-up, newest first."""
    is_sized = any(gpu.budget for gpu in plan.gpus)
    watched = next((record for record in history if record.seen.ready_after is not None and record.seen.gpus), None)
    if not is_sized:
        if not watched:
            return None
        takes = {gpu.index: gpu.peak for gpu in watched.seen.gpus if gpu.peak}
        return Footprint(model=plan.model, takes=takes, needs=takes, source="learned")
    growth = plan.lessons.growth or 0
    outside = {gpu.index: gpu.overhead.bytes + gpu.strays.bytes + growth for gpu in plan.gpus}
    takes = needs = {gpu.index: gpu.budget + outside[gpu.index] for gpu in plan.gpus}
    if plan.non_kv and engine_for(plan.engine).takes_what_is_free(plan.regime):
        cache = min(gpu.budget for gpu in plan.gpus) - plan.non_kv.bytes
        held = cache * min(1.0, (plan.context or 0) / plan.kv_tokens) if plan.kv_tokens else 0
        needs = {index: min(takes[index], plan.non_kv.bytes + int(held) + size) for index, size in outside.items()}
    is_learned = watched is not None and watched.plan is not None and followed_its_plan(watched, watched.plan)
    return Footprint(model=plan.model, takes=takes, needs=needs, source="learned" if is_learned else "estimated")


def shortfall(footprints: Sequence[Footprint], capacity: Mapping[int, int]) -> Shortfall | None:
    """The worst over the cards, and over which model starts last."""
    worst: Shortfall | None = None
    for gpu, size in capacity.items():
        here = [each for each in footprints if gpu in each.takes]
        if len(here) < 2:
            continue
        over = sum(each.takes[gpu] for each in here) - size
        gaps = {each.model: over - each.takes[gpu] + each.needs[gpu] for each in here}
        last = max(gaps, key=gaps.__getitem__)
        if gaps[last] > (worst.bytes if worst else 0):
            worst = Shortfall(
                models=sorted(gaps),
                gpu=gpu,
                bytes=gaps[last],
                last=last if min(gaps.values()) <= 0 else None,
                source="learned" if all(each.source == "learned" for each in here) else "estimated",
            )
    return worst


def shortfalls(
    footprints: Mapping[str, Footprint],
    capacity: Mapping[int, int],
    heaviest: Callable[[Mapping[str, int]], dict[str, frozenset[str]]],
    model: str | None = None,
) -> list[Shortfall]:
    """Worst first: on each card, each model's fullest combination if it does not fit. Or only those of `model`.

    `heaviest` gives each model's allowed combination that weighs most.
    """
    found = []
    for gpu, size in capacity.items():
        weights = {name: each.takes[gpu] for name, each in footprints.items() if gpu in each.takes}
        for together in {chosen for name, chosen in heaviest(weights).items() if model in (None, name)}:
            if short := shortfall([footprints[name] for name in sorted(together)], {gpu: size}):
                found.append(short)
    worst = {tuple(short.models): short for short in sorted(found, key=lambda short: (short.bytes, -short.gpu))}
    return sorted(worst.values(), key=lambda short: -short.bytes)


def independent_parts(footprints: Iterable[Footprint]) -> list[list[Footprint]]:
    """Models that share no card, even through others, never stand in each other's way."""
    parts: list[tuple[set[int], list[Footprint]]] = []
    for footprint in footprints:
        touching = [part for part in parts if not part[0].isdisjoint(footprint.takes)]
        parts = [part for part in parts if part[0].isdisjoint(footprint.takes)]
        cards = set(footprint.takes).union(*(cards for cards, _ in touching))
        parts.append((cards, [*(each for _, members in touching for each in members), footprint]))
    return [members for _, members in parts]


def fitting_sets(footprints: Sequence[Footprint], capacity: Mapping[int, int], most: int) -> list[list[str]]:
    """Up to `most` of the largest sets that fit in any order, and at least one for each model."""
    by_size = sorted(footprints, key=lambda each: (-sum(each.takes.values()), each.model))
    found = dict.fromkeys(_filled([first], by_size, capacity) for first in by_size)
    for chosen in _search(by_size, capacity):
        if len(found) >= most:
            break
        found[_filled(chosen, by_size, capacity)] = None
    return [list(models) for models in found]


def _filled(chosen: list[Footprint], others: Sequence[Footprint], capacity: Mapping[int, int]) -> tuple[str, ...]:
    chosen = list(chosen)
    for other in others:
        if all(other is not each for each in chosen) and not shortfall([*chosen, other], capacity):
            chosen.append(other)
    return tuple(sorted(each.model for each in chosen))


def _search(footprints: Sequence[Footprint], capacity: Mapping[int, int]) -> Iterator[list[Footprint]]:
    """The sets that fit and that no later model extends, until the steps run out."""
    pending: list[tuple[list[Footprint], int]] = [([], 0)]
    steps = 0
    while pending and steps < MOST_STEPS:
        chosen, start = pending.pop()
        steps += len(footprints) * (len(chosen) + 1)
        fitting = [at for at in range(start, len(footprints)) if not shortfall([*chosen, footprints[at]], capacity)]
        pending += [([*chosen, footprints[at]], at + 1) for at in reversed(fitting)]
        if chosen and not fitting:
            yield chosen
