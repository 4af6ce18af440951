"""Routing by a matrix. Its sets are never multiplied out: a few lines can stand for 2^100 combinations."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property, reduce
from itertools import accumulate
from operator import or_

from sidecar.swap.expressions import Term
from sidecar.swap.routing import Routing

# The search keeps this many rival outcomes for each term. It is exact unless more than six models are running.
_OUTCOMES = 40


class MatrixRouting(Routing):
    """Sets of models are bit masks. `terms` has each term after its parts, and `roots` are the sets among them."""

    def __init__(
        self, terms: Sequence[Term], roots: Sequence[int], costs: Mapping[str, int], models: Collection[str]
    ) -> None:
        self._terms, self._roots, self._costs = terms, roots, costs
        self._bits = {model: 1 << index for index, model in enumerate(models)}
        self._mentions: list[int] = []
        for term in terms:
            mentions = (self._mentions[part] for part in term.parts)
            self._mentions.append(reduce(or_, mentions) if term.model is None else self._bits[term.model])

    @cached_property
    def _companions(self) -> dict[str, int]:
        """For each model in a set, all that an `&` above it puts beside it."""
        beside = [0] * len(self._terms)
        companions = {}
        for index, term in reversed(list(enumerate(self._terms))):
            if term.model is not None:
                companions[term.model] = beside[index]
            mentions = [self._mentions[part] if term.together else 0 for part in term.parts]
            before = accumulate(mentions, or_, initial=0)
            after = list(accumulate(reversed(mentions), or_, initial=0))[-2::-1]
            for part, earlier, later in zip(term.parts, before, after, strict=False):
                beside[part] |= beside[index] | earlier | later
        return companions

    def may_overlap(self, first: str, second: str) -> bool:
        return first != second and bool(self._companions.get(first, 0) & self._bits.get(second, 0))

    def evicted(self, requested: str, running: Collection[str]) -> set[str]:
        if requested in running:
            return set()
        costs = {
            self._bits[model]: self._costs.get(model, 1) for model in running if self.may_overlap(requested, model)
        }
        kept = self._best(self._bits[requested], costs) if costs else 0
        return {model for model in running if not kept & self._bits.get(model, 0)}

    def _best(self, required: int, worth: Mapping[int, int]) -> int:
        """Of the combinations that hold `required`, the one that keeps the most worth; the first of equals."""
        relevant = reduce(or_, worth, required)

        @cache
        def rank(outcome: int) -> tuple[int, int]:
            return (outcome & required).bit_count(), sum(worth[bit] for bit in _bits_of(outcome & ~required))

        def strongest(candidates: Iterable[int]) -> list[int]:
            found = dict.fromkeys(candidates)
            kept: set[int] = set()
            for outcome in sorted(found, key=rank, reverse=True) if len(found) > 1 else found:
                if len(kept) < _OUTCOMES and all(outcome & ~other for other in kept):
                    kept.add(outcome)
            return [outcome for outcome in found if outcome in kept]

        outcomes: list[list[int]] = []
        for term, mentions in zip(self._terms, self._mentions, strict=True):
            if term.model is not None or not mentions & relevant:
                outcomes.append([mentions & relevant])
            elif term.together:
                joined = [0]
                for part in term.parts:
                    joined = strongest(left | right for left in joined for right in outcomes[part])
                outcomes.append(joined)
            else:
                outcomes.append(strongest(outcome for part in term.parts for outcome in outcomes[part]))
        holding = (outcome for root in self._roots for outcome in outcomes[root] if outcome & required == required)
        return max(holding, key=rank, default=required)

    def heaviest(self, weights: Mapping[str, int], beside: str | None = None) -> set[str]:
        worth = {
            self._bits[model]: weight
            for model, weight in weights.items()
            if model in self._companions and (beside is None or self.may_overlap(beside, model))
        }
        best = self._best(self._bits[beside] if beside else 0, worth) if worth else 0
        return {model for model in weights if best & self._bits.get(model, 0) and model != beside}


def _bits_of(mask: int) -> Iterator[int]:
    while mask:
        yield (lowest := mask & -mask)
        mask ^= lowest
