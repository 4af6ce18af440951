"""Sizes for llama-swap's capacity router, and what is wrong with the declared ones."""

import re
from collections.abc import Iterator, Mapping

from msgspec import structs

from sidecar.core.units import MIB, size_text
from sidecar.planner.footprints import CardFootprint, Footprint
from sidecar.planner.shares import Space, declared_bytes, divide, pool_name, pool_unit
from sidecar.swap.capacity import CapacityRouting

_MOST_COMBINATIONS = 400  # on a card; with more, some are so full that each model is left with about its need
_OVERSTATED = 1.03  # a pool of 24 GiB for a card of that name is near enough


def capacities(footprints: Mapping[str, Footprint], space: Mapping[int, int]) -> CapacityRouting:
    """In MiB. Each model declares what it is sure to need, and as much more as keeps no other model out."""
    pools = {gpu: size // MIB for gpu, size in space.items() if size >= MIB}
    members = {
        model: structs.replace(
            each, cards={gpu: _in_pool(card, pools[gpu]) for gpu, card in each.cards.items() if gpu in pools}
        )
        for model, each in footprints.items()
    }
    named = {pool_name(gpu): size for gpu, size in pools.items()}
    needs = {model: {pool_name(gpu): card.need for gpu, card in each.cards.items()} for model, each in members.items()}
    by_need = CapacityRouting(named, needs, {})
    amounts = {model: dict(each) for model, each in needs.items()}
    for gpu, size in pools.items():
        parts: dict[str, int] = {}
        here = [model for model, each in members.items() if gpu in each.cards]
        for combination in by_need.combinations(here, None, _MOST_COMBINATIONS) or ():
            chosen = [members[model] for model in combination]
            for member, part in zip(chosen, divide(chosen, gpu, size), strict=True):
                parts[member.model] = min(part, parts.get(member.model, part))
        for model, part in parts.items():
            amounts[model][pool_name(gpu)] = part
    return CapacityRouting(named, amounts, {})


def _in_pool(card: CardFootprint, pool: int) -> CardFootprint:
    """llama-swap only adds, so the margin must be part of the amount."""
    need, most, ask = (min(pool, -(-(size + card.margin) // MIB)) for size in (card.sure, card.most, card.ask))
    return CardFootprint(least=need, need=need, sure=need, most=most, ask=ask, last=ask)


def capacity_problems(
    routing: CapacityRouting, footprints: Mapping[str, Footprint], totals: Mapping[int, int], space: Space
) -> Iterator[str]:
    """Only a pool that is named after a card says which memory it means."""
    for name, size in routing.pools.items():
        if not re.fullmatch(r"gpu(0|[1-9][0-9]{0,3})", name):
            continue
        if (gpu := int(name[3:])) not in totals:
            yield f"The pool {name} is named after a card that this host lacks."
            continue
        pool, there = int(size * pool_unit(size, totals[gpu])), space.of(gpu, footprints)
        if pool > there * _OVERSTATED:
            yield f"The pool {name} declares {size_text(pool)}, but GPU{gpu} has {size_text(there)} for models."
        for model, footprint in footprints.items():
            if not (card := footprint.cards.get(gpu)):
                continue
            declared = declared_bytes(routing, model, gpu, totals[gpu], pool)
            needs = f"{size_text(card.need)} ({footprint.source})"
            if declared is None:
                yield f"{model} declares nothing of {name}, but needs {needs} there."
            elif declared < card.need - card.spare:
                yield f"{model} declares {size_text(declared)} of {name}, but needs {needs}."
