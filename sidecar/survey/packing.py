"""Checks what llama-swap's config lets run together against the cards, and works out what it could let."""

from msgspec import Struct, structs

from sidecar.core.plans import Shortfall
from sidecar.core.readings import Snapshot
from sidecar.planner.capacity import capacities, capacity_problems
from sidecar.planner.footprints import Footprint
from sidecar.planner.shares import SharedCard, Space, divide, pool_name
from sidecar.planner.together import Sets, fitting_sets, shortfall
from sidecar.survey.neighbours import Neighbours
from sidecar.swap.capacity import CapacityRouting
from sidecar.swap.routing import Combination

MOST_SETS = 200  # in each independent part of a printed matrix
_MOST_CHECKED = 20  # of a card's combinations that do not fit


class ModelShare(Struct):
    model: str
    bytes: int  # with its CUDA context and its room for load
    need: int


class CardUse(Struct, kw_only=True):
    """A card under its fullest allowed combination."""

    gpu: int
    total: int
    space: int  # what the models have between them
    fits: bool  # if not, each model is shown with its need
    models: list[ModelShare]


class Packing(Struct, kw_only=True):
    shortfalls: list[Shortfall] = []  # worst first
    unknown: list[str] = []  # models that may run beside another, and have no footprint yet
    cards: list[CardUse] = []
    problems: list[str] = []  # with the declared capacities


def check_packing(neighbours: Neighbours, snapshot: Snapshot, model: str | None = None) -> Packing:
    """Of all allowed combinations, or of those with `model`."""
    routing, space = neighbours.routing, neighbours.space(snapshot)
    models = [model, *sorted(routing.overlapping(model))] if model else list(neighbours.config.models)
    footprints = neighbours.footprints(models)
    cards = {gpu: neighbours.card(gpu, models, space, neighbours.met) for gpu in neighbours.totals}
    found = [short for gpu in cards for short in _shortfalls(neighbours, gpu, models, space, model)]
    worst = {tuple(short.models): short for short in sorted(found, key=lambda short: (short.bytes, -short.gpu))}
    packing = Packing(
        shortfalls=sorted(worst.values(), key=lambda short: -short.bytes),
        unknown=[name for name in models if name not in footprints and routing.overlapping(name)],
        cards=[] if model else [_use_of(card, cards, neighbours.totals[gpu], space) for gpu, card in cards.items()],
    )
    if isinstance(routing, CapacityRouting):
        checked = {name: each for name, each in footprints.items() if model in (None, name)}
        packing.problems = list(capacity_problems(routing, checked, neighbours.totals, space))
    return packing


def _shortfalls(
    neighbours: Neighbours, gpu: int, models: list[str], space: Space, model: str | None
) -> list[Shortfall]:
    """Models that are not companions yet are checked as written, since nothing holds the first of them back."""
    routing, found = neighbours.routing, list[Shortfall]()
    card = neighbours.card(gpu, models, space, None)
    companions = {name: routing.companions(name, neighbours.met) | {name} for name in card.members}
    for combination in card.fullest:
        if len(found) == _MOST_CHECKED:
            break
        members = [card.members[name] for name in sorted(combination)]
        if model and model not in combination:
            continue
        if short := shortfall(members, gpu, space):
            found.append(short)
        elif any(combination - companions[name] for name in combination) and (
            short := shortfall([member.as_written() for member in members], gpu, space)
        ):
            found.append(structs.replace(short, companions=False))
    return found


def _use_of(card: SharedCard, cards: dict[int, SharedCard], total: int, space: Space) -> CardUse:
    def most(model: str, gpu: int) -> int:
        share = cards[gpu].share_of(model)
        return share.bytes if share else space.of(gpu, [model])

    def size(member: Footprint) -> int:
        """One value serves all of a model's cards, so the card that holds it back most decides."""
        asks = {gpu: each.ask for gpu, each in member.cards.items() if gpu in cards and each.ask}
        part = min((most(member.model, gpu) / ask for gpu, ask in asks.items()), default=1)
        here = member.cards[card.gpu]
        return min(here.ask, max(here.sure, round(here.ask * part)))

    # A model that does not even fit alone has its own plan to say so.
    combination: Combination = next((each for each in card.fullest if len(each) > 1 or card.fits(each)), frozenset())
    members = [card.members[model] for model in sorted(combination)]
    needs, there = [member.cards[card.gpu].need for member in members], space.of(card.gpu, combination)
    fits = sum(member.cards[card.gpu].least for member in members) <= there
    sizes = [size(member) for member in members] if fits else needs
    if fits and sum(sizes) > there:  # the last to start will find less than it asks for, and make do
        sizes = divide(members, card.gpu, there)
    models = [ModelShare(member.model, *figures) for member, *figures in zip(members, sizes, needs, strict=True)]
    return CardUse(gpu=card.gpu, total=total, space=there, fits=fits, models=models)


def recommended_sets(neighbours: Neighbours, snapshot: Snapshot) -> tuple[Sets, list[str]]:
    """The sets that start in any order, and the models of unknown size."""
    footprints = neighbours.footprints(neighbours.config.models)
    space = neighbours.space(snapshot).free
    sets = fitting_sets(list(footprints.values()), neighbours.routing.persistent, space, MOST_SETS)
    return sets, [model for model in neighbours.config.models if model not in footprints]


def recommended_capacities(neighbours: Neighbours, snapshot: Snapshot) -> tuple[CapacityRouting, list[str]]:
    """The pools and each model's amounts, and the models of unknown size. Those declare all of their cards."""
    models, free = neighbours.config.models, neighbours.space(snapshot).free
    footprints = neighbours.footprints(models)
    routing = capacities(footprints, {gpu: free[gpu] for gpu in neighbours.totals})
    unknown = [model for model in models if model not in footprints]
    amounts = routing.amounts
    for model in unknown:
        pools = (pool_name(gpu) for gpu in neighbours.gpus_of(model))
        amounts[model] = {pool: routing.pools[pool] for pool in pools if pool in routing.pools}
    return CapacityRouting(routing.pools, {model: amounts[model] for model in models}, {}), unknown
