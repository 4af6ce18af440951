"""Routing by capacity: models run together while their declared amounts fit every pool."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import reduce
from itertools import combinations
from operator import le, sub

from sidecar.swap.routing import Combination, Met, Routing

_Amounts = tuple[int, ...]  # of each pool

_EXACT_UP_TO = 12  # running models in the way; beyond that, evictions are predicted greedily
_STEPS_PER_COMBINATION = 4


class CapacityRouting(Routing):
    def __init__(self, pools: dict[str, int], amounts: dict[str, dict[str, int]], costs: Mapping[str, int]) -> None:
        """`amounts` has every model, with what it declares of each pool."""
        self.pools, self.amounts, self._costs = pools, amounts, costs
        self._whole: _Amounts = tuple(pools.values())
        self._takes = {model: tuple(each.get(pool, 0) for pool in pools) for model, each in amounts.items()}

    def _overfull(self, models: Iterable[str]) -> list[str]:
        sums = map(sum, zip(*(self._takes[model] for model in models if model in self._takes), strict=True))
        return [pool for (pool, size), taken in zip(self.pools.items(), sums, strict=False) if taken > size]

    def _fitting(self, models: Iterable[str], left: _Amounts) -> list[str]:
        return [model for model in models if all(map(le, self._takes.get(model, ()), left))]

    def _less(self, model: str, left: _Amounts) -> _Amounts:
        return tuple(map(sub, left, self._takes[model])) if model in self._takes else left

    def overlapping(self, model: str) -> set[str]:
        return set(self._fitting(self.amounts, self._less(model, self._whole))) - {model}

    def evicted(self, requested: str, running: Collection[str]) -> set[str]:
        """The set of lowest cost, then of fewest models, then of lowest IDs."""
        together = {requested, *running}
        if requested in running or not (overfull := self._overfull(together)):
            return set()
        in_the_way = sorted(m for m in running if any(self.amounts.get(m, {}).get(pool) for pool in overfull))
        if len(in_the_way) > _EXACT_UP_TO:
            dearest_first = sorted(in_the_way, key=lambda model: -self._costs.get(model, 0))
            return set(in_the_way) - self._filled(requested, dearest_first)
        sets = (chosen for count in range(len(in_the_way)) for chosen in combinations(in_the_way, count + 1))
        enough = (chosen for chosen in sets if not self._overfull(together.difference(chosen)))
        return set(min(enough, key=lambda chosen: (sum(self._costs.get(m, 0) for m in chosen), len(chosen), chosen)))

    def _filled(self, first: str, others: Iterable[str]) -> Combination:
        chosen, left = {first}, self._less(first, self._whole)
        for model in others:
            if model != first and all(map(le, self._takes.get(model, ()), left)):
                chosen.add(model)
                left = self._less(model, left)
        return frozenset(chosen)

    def combinations(self, models: Sequence[str], met: Met, most: int) -> list[Combination] | None:
        found: list[Combination] = []
        pending: list[tuple[list[str], list[str], list[str], _Amounts]] = [([], list(models), [], self._whole)]
        for _ in range(most * _STEPS_PER_COMBINATION):
            if not pending or len(found) > most:
                break
            chosen, undecided, skipped, left = pending.pop()
            if self._overfull(whole := chosen + undecided):
                first, *rest = undecided
                pending.append((chosen, rest, [*skipped, first], left))
                left = self._less(first, left)
                pending.append(([*chosen, first], self._fitting(rest, left), skipped, left))
            elif whole and not self._fitting(skipped, reduce(lambda rest, m: self._less(m, rest), undecided, left)):
                found.append(frozenset(whole))
        return None if pending or len(found) > most else found

    def heaviest(self, weights: Mapping[str, int]) -> dict[str, Combination]:
        """Filled greedily, by weight for the part of the pools that a model takes."""

        def density(model: str) -> float:
            part = max((amount / self.pools[pool] for pool, amount in self.amounts.get(model, {}).items()), default=0)
            return weights[model] / (part or 1e-9)

        by_density = sorted(weights, key=density, reverse=True)
        return {model: self._filled(model, by_density) for model in weights}
