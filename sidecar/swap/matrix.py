"""Routing by a matrix. Its sets are never multiplied out: a few lines can stand for 2^100 combinations."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property, reduce
from itertools import accumulate
from operator import or_

from sidecar.swap.expressions import Term
from sidecar.swap.routing import Routing

# The search keeps this many rival outcomes for each term. It is exact unless more than six models are running.
_OUTCOMES = 40
# Listing leaves a set after this many steps that found no new combination, and ends after a few such sets.
_FRUITLESS_STEPS = 50_000
_ABANDONED_SETS = 4

_Pending = tuple[int, "_Pending"] | None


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

    def combinations(self) -> Iterator[frozenset[str]]:
        models = list(self._bits)
        yield from (frozenset([model]) for model in models if model not in self._companions)
        seen: set[int] = set()
        fruitless = abandoned = 0
        for root in self._roots:
            for chosen in self._walk(root):
                fruitless += 1
                if chosen and chosen not in seen:
                    fruitless += len(self._terms)
                    if (largest := self._grown(chosen, models)) not in seen:
                        fruitless = 0
                        yield frozenset(models[bit.bit_length() - 1] for bit in _bits_of(largest))
                    seen |= {chosen, largest}
                if fruitless > _FRUITLESS_STEPS + 8 * len(self._terms):
                    fruitless, abandoned = 0, abandoned + 1
                    break
            if abandoned == _ABANDONED_SETS:
                return

    def _walk(self, root: int) -> Iterator[int]:
        """Each combination of a set, and a 0 for every step in between, so that the caller can give up."""
        stack: list[tuple[_Pending, int]] = [((root, None), 0)]
        while stack:
            pending, chosen = stack.pop()
            yield 0 if pending else chosen
            if not pending:
                continue
            index, rest = pending
            term = self._terms[index]
            if term.model is not None or not self._mentions[index] & ~chosen:
                stack.append((rest, chosen | self._mentions[index]))
            elif term.together:
                for part in reversed(term.parts):
                    rest = (part, rest)
                stack.append((rest, chosen))
            else:
                stack += [((part, rest), chosen) for part in reversed(term.parts)]

    def _grown(self, chosen: int, models: Sequence[str]) -> int:
        """A largest combination that holds `chosen`."""
        others = ~chosen
        for bit in _bits_of(chosen):
            others &= self._companions[models[bit.bit_length() - 1]]
        return self._best(chosen, dict.fromkeys(_bits_of(others), 1)) if others else chosen


def _bits_of(mask: int) -> Iterator[int]:
    while mask:
        yield (lowest := mask & -mask)
        mask ^= lowest
