"""Divides each card among the models that are meant to run on it together."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache

from msgspec import Struct, structs

from sidecar.core.plans import CardShare
from sidecar.core.units import GIB, MIB
from sidecar.planner.footprints import CardFootprint, Footprint
from sidecar.swap.capacity import CapacityRouting
from sidecar.swap.routing import Combination, Met, Routing

MOST_PLACES = 2000  # models in all of a card's combinations; past that, shares come from a bound


class Space(Struct, kw_only=True):
    """What the models have between them."""

    free: dict[int, int]  # by GPU, less what outsiders and sleepers hold and what is reserved
    residue: dict[str, dict[int, int]] = {}  # of each sleeper, which has it back in a combination that it is in
    rise: dict[int, int] = {}  # how much more the desktop holds at its usual peak; only a divided card allows for it

    def of(self, gpu: int, models: Collection[str]) -> int:
        size = self.free.get(gpu, 0)
        for model, held in self.residue.items():
            if model in models:
                size += held.get(gpu, 0)
        return size


# Each step gives a member's floor and ceiling, from its sizes and whether its value is written. The first step
# whose floors fit is taken, so written values are the last to give way and doubt about a size the first.
_STEPS: tuple[Callable[[CardFootprint, bool], tuple[int, int]], ...] = (
    lambda card, written: (card.ask, card.ask) if written else (card.sure, card.most),
    lambda card, written: (card.ask, card.ask) if written else (card.need, card.sure),
    lambda card, written: (card.sure, card.most),
    lambda card, written: (card.least, card.sure),
)


def works_as_written(cards: Sequence[CardFootprint], space: int) -> bool:
    """Whether each can start after all the others, with none of them held to a share."""
    taken = sum(card.ask - card.spare for card in cards)
    return all(taken - (card.ask - card.spare) + card.last <= space for card in cards)


def divide(members: Sequence[Footprint], gpu: int, space: int) -> list[int]:
    """Each member's part of the card. None gets less than its least need, whatever the space."""
    return list(_divide(tuple((member.cards[gpu], member.written) for member in members), space))


@lru_cache(maxsize=MOST_PLACES)  # like cards with the same models on them are divided alike
def _divide(members: tuple[tuple[CardFootprint, bool], ...], space: int) -> list[int]:
    cards = [card for card, _ in members]
    needs, margin = [card.need for card in cards], max(card.margin for card in cards)
    for step in _STEPS:
        limits = [step(card, written) for card, written in members]
        if sum(floor for floor, _ in limits) <= space - margin:
            break
    parts = _fill(needs, limits, space - margin)
    # A member that starts last can make do with its need, so what it has beyond that serves as its margin.
    # The smallest margin stays free whichever starts last, so it is nobody's.
    lacking = max(card.margin - max(0, part - card.sure) for card, part in zip(cards, parts, strict=True))
    lacking = max(lacking, min(card.margin for card in cards))
    return _fill(needs, limits, space - lacking) if lacking < margin else parts


def _fill(needs: Sequence[int], limits: Sequence[tuple[int, int]], space: int) -> list[int]:
    """Gives each its need and one common amount more, within its limits, so that they add up to `space` at most."""
    edges = sorted(
        edge
        for need, (floor, ceiling) in zip(needs, limits, strict=True)
        if ceiling > floor
        for edge in ((floor - need, 1), (ceiling - need, -1))
    )
    left = max(0, space - sum(floor for floor, _ in limits))
    extra, growing = edges[0][0] if edges else 0, 0
    for at, change in edges:
        if growing * (at - extra) > left:
            extra += left // growing
            break
        left, extra, growing = left - growing * (at - extra), at, growing + change
    return [max(floor, min(need + extra, ceiling)) for need, (floor, ceiling) in zip(needs, limits, strict=True)]


def may_fit(footprints: Collection[Footprint], space: Space) -> bool:
    """Whether their least needs fit on every card that they use."""
    sums: dict[int, int] = {}
    for footprint in footprints:
        for gpu, card in footprint.cards.items():
            sums[gpu] = sums.get(gpu, 0) + card.least
    models = [footprint.model for footprint in footprints]
    return all(size <= space.of(gpu, models) for gpu, size in sums.items())


def pool_name(gpu: int) -> str:
    return f"gpu{gpu}"


def pool_unit(pool: int, total: int) -> float:
    """The bytes in one unit of a card's pool. The config does not state it: MiB, GiB, or else a part of the card."""
    return MIB if pool >= 1024 else GIB if 0.7 * total <= pool * GIB <= 1.1 * total else total / pool


def declared_bytes(routing: Routing, model: str, gpu: int, total: int, space: int) -> int | None:
    """The model's capacity in the pool that is named after the card, scaled down if the pool overstates the card."""
    name = pool_name(gpu)
    if not isinstance(routing, CapacityRouting) or not (amount := routing.amounts.get(model, {}).get(name)):
        return None
    pool = routing.pools[name]
    return int(amount * min(pool_unit(pool, total), space / pool))


class SharedCard:
    """One card, and the models on it."""

    def __init__(
        self, gpu: int, total: int, footprints: Mapping[str, Footprint], space: Space, routing: Routing, met: Met
    ) -> None:
        self.gpu, self._space, self._routing, self._met = gpu, space, routing, met
        here = {model: each for model, each in footprints.items() if gpu in each.cards}
        sizes = {model: declared_bytes(routing, model, gpu, total, space.of(gpu, [model])) for model in here}
        self._declared = {model: size for model, size in sizes.items() if size is not None}
        self._weighed: dict[tuple[int, ...], dict[str, tuple[int, Combination]]] = {}
        self.members = {model: self._within_capacity(each) for model, each in here.items()}

    def _within_capacity(self, footprint: Footprint) -> Footprint:
        """A declared capacity stands in for the ask, as far as the model can follow it."""
        if (declared := self._declared.get(footprint.model)) is None:
            return footprint
        card = footprint.cards[self.gpu]
        ask = min(card.ask, max(declared, card.sure))
        capped = structs.replace(card, ask=ask, most=min(card.most, ask), last=min(card.last, ask + card.margin))
        return structs.replace(footprint, cards=footprint.cards | {self.gpu: capped}, written=True)

    def _weights(self, size: Callable[[CardFootprint], int]) -> dict[str, int]:
        return {model: size(each.cards[self.gpu]) for model, each in self.members.items()}

    @cached_property
    def combinations(self) -> list[Combination] | None:
        """None if they are too many to go through."""
        largest = max((count for count, _ in self._heaviest(dict.fromkeys(self.members, 1)).values()), default=1)
        most = max(MOST_PLACES // largest, len(self.members))
        return self._routing.combinations(list(self.members), self._met, most)

    @cached_property
    def fullest(self) -> list[Combination]:
        """All combinations, or else each model's heaviest. The one that needs most is first."""
        needs = self._weights(lambda card: card.need)
        found = self.combinations or {chosen for _, chosen in self._heaviest(needs).values()}
        return sorted(found, key=lambda chosen: (-sum(map(needs.__getitem__, chosen)), sorted(chosen)))

    @cached_property
    def _least_parts(self) -> dict[str, tuple[int, Combination]]:
        found = {model: (size, frozenset[str]()) for model, size in self._declared.items()}
        least = self._weights(lambda card: card.need - card.spare)
        if all(self._declared.get(model, -1) >= size for model, size in least.items()):
            return found  # llama-swap itself keeps their sum within the pool
        for model, size, combination in self._bounded() if self.combinations is None else self._exact():
            if model not in found or size < found[model][0]:
                found[model] = size, combination
        return found

    def share_of(self, model: str) -> CardShare | None:
        """The model's least part over its combinations. None if nothing holds it back."""
        if model not in self._least_parts:
            return None
        size, combination = self._least_parts[model]
        return CardShare(gpu=self.gpu, bytes=size, beside=sorted(combination - {model}))

    def fits(self, models: Collection[str]) -> bool:
        """On every card that they use, since models that clash elsewhere never meet here."""
        return may_fit([self.members[model] for model in models], self._space)

    def _exact(self) -> Iterator[tuple[str, int, Combination]]:
        fitting: dict[Combination, None] = {}
        for combination in self.combinations or ():
            kept = [combination] if self.fits(combination) else self._beside_residents(combination, combination)
            fitting |= dict.fromkeys(kept)
        return self._divided(fitting)

    def _divided(self, combinations: Collection[Combination]) -> Iterator[tuple[str, int, Combination]]:
        for combination in combinations:
            members, space = [self.members[model] for model in combination], self._space.of(self.gpu, combination)
            if len(members) > 1 and not works_as_written([member.cards[self.gpu] for member in members], space):
                parts = divide(members, self.gpu, space - self._space.rise.get(self.gpu, 0))
                for member, part in zip(members, parts, strict=True):
                    yield member.model, part, combination

    def _beside_residents(self, combination: Combination, models: Collection[str]) -> Iterator[Combination]:
        """What is kept of a combination that does not fit: each of `models` with the resident members that do."""
        residents = combination & (self._routing.persistent | self._routing.preloaded)
        smallest_first = sorted(residents, key=lambda model: (self.members[model].cards[self.gpu].least, model))
        for model in sorted(models) if residents else ():
            chosen = frozenset([model])
            for resident in smallest_first:
                if self.fits(chosen | {resident}):
                    chosen |= {resident}
            yield chosen

    def _bounded(self) -> Iterator[tuple[str, int, Combination]]:
        """Shares that add up in every combination that fits, from each model's heaviest one alone."""
        space = self._space.of(self.gpu, ()) - max(each.cards[self.gpu].margin for each in self.members.values())
        as_written = self._heaviest(self._weights(lambda card: card.ask - card.spare))
        held = [model for model, (weight, chosen) in as_written.items() if weight > space and len(chosen) > 1]
        if not held:
            return
        space -= self._space.rise.get(self.gpu, 0)
        limits: dict[str, tuple[int, int]] = {}
        for step in _STEPS:
            at_step = {model: step(each.cards[self.gpu], each.written) for model, each in self.members.items()}
            heaviest = self._heaviest({model: floor for model, (floor, _) in at_step.items()})
            limits = {model: at_step[model] for model, (weight, _) in heaviest.items() if weight <= space} | limits
            if len(limits) == len(self.members):
                break
        least = self._weights(lambda card: card.least)
        floors = {model: limits[model][0] if model in limits else size for model, size in least.items()}
        growing = self._heaviest({model: int(limits.get(model, (0, 0))[1] > floors[model]) for model in floors})
        heaviest, lightest = self._heaviest(floors), self._heaviest({model: -size for model, size in least.items()})
        reduced: dict[Combination, None] = {}
        for model in held:
            weight, combination = heaviest[model]
            if model in limits:
                extra = max(0, space - weight) // max(1, growing[model][0])
                yield model, min(floors[model] + extra, limits[model][1]), combination
            elif self.fits(lightest[model][1]):  # and its heaviest does not, so one between may be very tight
                yield model, floors[model], lightest[model][1]
            else:
                reduced |= dict.fromkeys(self._beside_residents(combination, [model]))
        yield from self._divided(reduced)

    def _heaviest(self, weights: Mapping[str, int]) -> dict[str, tuple[int, Combination]]:
        key = tuple(weights.values())  # several steps often weigh the same
        if key not in self._weighed:
            found = self._routing.heaviest(weights)
            sums = {chosen: sum(map(weights.__getitem__, chosen)) for chosen in set(found.values())}
            self._weighed[key] = {model: (sums[chosen], chosen) for model, chosen in found.items()}
        return self._weighed[key]
