"""Which models fit on the cards together, and by how much the others do not."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import Struct

from sidecar.core.plans import Shortfall
from sidecar.planner.footprints import Footprint
from sidecar.planner.shares import Space, may_fit

MOST_STEPS = 50_000  # of the search for sets, which can be astronomically many


def shortfall(footprints: Sequence[Footprint], gpu: int, space: Space) -> Shortfall | None:
    """None unless they overfill the card even on the most hopeful figures."""
    cards = {each.model: each.cards[gpu] for each in footprints}
    size = space.of(gpu, cards)
    if len(cards) < 2 or (over := sum(card.least for card in cards.values()) - size) <= 0:
        return None
    # An engine that takes what is free needs less when it starts last.
    gaps = {model: over - max(0, card.least - card.last) for model, card in cards.items()}
    return Shortfall(
        models=sorted(cards),
        gpu=gpu,
        bytes=sum(card.need - card.spare for card in cards.values()) - size,
        last=max(gaps, key=gaps.__getitem__) if min(gaps.values()) <= 0 else None,
        source="learned" if all(each.source == "learned" for each in footprints) else "estimated",
    )


class _Load(Struct, frozen=True):
    """Models that are sure to start in any order, and what they take of each card."""

    models: tuple[str, ...] = ()
    taken: dict[int, int] = {}
    margins: dict[int, int] = {}

    def admits(self, footprint: Footprint, space: Mapping[int, int]) -> bool:
        """A model that is alone on a card runs there as it always did, however tight."""
        return footprint.model not in self.models and all(
            self.taken[gpu] + card.sure + max(self.margins[gpu], card.margin) <= space.get(gpu, 0)
            for gpu, card in footprint.cards.items()
            if gpu in self.taken
        )

    def plus(self, footprint: Footprint) -> "_Load":
        taken = {gpu: self.taken.get(gpu, 0) + card.sure for gpu, card in footprint.cards.items()}
        margins = {gpu: max(self.margins.get(gpu, 0), card.margin) for gpu, card in footprint.cards.items()}
        return _Load((*self.models, footprint.model), self.taken | taken, self.margins | margins)

    def filled(self, others: Iterable[Footprint], space: Mapping[int, int]) -> "_Load":
        load = self
        for other in others:
            load = load.plus(other) if load.admits(other, space) else load
        return load


class Sets(Struct, kw_only=True):
    """What may run together: `kept`, and one set from each of `parts`, which have no card in common."""

    kept: list[str]  # the persistent models
    parts: list[list[list[str]]]
    evicting: dict[str, list[str]]  # each model that does not fit beside all of `kept`, with those that it does
    too_large: list[str]  # even alone; an engine that spills to the CPU still starts, so they stay in the sets


def fitting_sets(
    footprints: Sequence[Footprint], persistent: frozenset[str], space: Mapping[int, int], most: int
) -> Sets:
    """In each part, up to `most` of the largest sets, and at least one for each model."""
    by_size = sorted(footprints, key=lambda each: (-sum(card.sure for card in each.cards.values()), each.model))
    kept = _Load().filled((each for each in reversed(by_size) if each.model in persistent), space)
    residents = [each for each in reversed(by_size) if each.model in kept.models]
    parts = _independent_parts(each for each in by_size if kept.admits(each, space))
    return Sets(
        kept=sorted(kept.models),
        parts=[_largest_sets(part, kept, space, most) for part in parts],
        evicting={
            each.model: sorted(_Load().plus(each).filled(residents, space).models[1:])
            for each in by_size
            if each.model not in kept.models and not kept.admits(each, space)
        },
        too_large=[each.model for each in by_size if not may_fit([each], Space(free=dict(space)))],
    )


def _independent_parts(footprints: Iterable[Footprint]) -> list[list[Footprint]]:
    """Models that share no card, even through others, never stand in each other's way."""
    parts: list[tuple[set[int], list[Footprint]]] = []
    for footprint in footprints:
        touching = [part for part in parts if not part[0].isdisjoint(footprint.cards)]
        parts = [part for part in parts if part[0].isdisjoint(footprint.cards)]
        cards = set(footprint.cards).union(*(cards for cards, _ in touching))
        parts.append((cards, [*(each for _, members in touching for each in members), footprint]))
    return [members for _, members in parts]


def _largest_sets(part: Sequence[Footprint], kept: _Load, space: Mapping[int, int], most: int) -> list[list[str]]:
    def completed(load: _Load) -> tuple[str, ...]:
        return tuple(sorted(load.filled(part, space).models[len(kept.models) :]))

    found = dict.fromkeys(completed(kept.plus(first)) for first in part)
    for load in _search(part, kept, space):
        if len(found) >= most:
            break
        found[completed(load)] = None
    return [list(models) for models in found]


def _search(footprints: Sequence[Footprint], kept: _Load, space: Mapping[int, int]) -> Iterator[_Load]:
    """The sets that fit and that no later model extends, until the steps run out."""
    pending = [(kept, 0)]
    for _ in range(MOST_STEPS // len(footprints)):
        if not pending:
            return
        load, start = pending.pop()
        fitting = [at for at in range(start, len(footprints)) if load.admits(footprints[at], space)]
        pending += [(load.plus(footprints[at]), at + 1) for at in reversed(fitting)]
        if not fitting:
            yield load
