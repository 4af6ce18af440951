"""Routing by capacity: models run together while their declared amounts fit every pool."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import combinations

from sidecar.swap.routing import Combination, Met, Routing

_EXACT_UP_TO = 12  # running models in the way; beyond that, evictions are predicted greedily
_STEPS_PER_COMBINATION = 8


class CapacityRouting(Routing):
    def __init__(self, pools: dict[str, int], amounts: dict[str, dict[str, int]], costs: Mapping[str, int]) -> None:
        """`amounts` has every model, with what it declares of each pool."""
        self.pools, self.amounts, self._costs = pools, amounts, costs

    def _overfull(self, models: Iterable[str]) -> list[str]:
        declared = [self.amounts.get(model, {}) for model in models]
        return [pool for pool, size in self.pools.items() if sum(each.get(pool, 0) for each in declared) > size]

    def _fits(self, model: str, left: Mapping[str, int]) -> bool:
        return all(amount <= left[pool] for pool, amount in self.amounts.get(model, {}).items())

    def _less(self, model: str, left: dict[str, int]) -> dict[str, int]:
        return left | {pool: left[pool] - amount for pool, amount in self.amounts.get(model, {}).items()}

    def overlapping(self, model: str) -> set[str]:
        left = self._less(model, self.pools)
        return {other for other in self.amounts if other != model and self._fits(other, left)}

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
        chosen, left = {first}, self._less(first, self.pools)
        for model in others:
            if model != first and self._fits(model, left):
                chosen.add(model)
                left = self._less(model, left)
        return frozenset(chosen)

    def combinations(self, models: Sequence[str], met: Met, most: int) -> list[Combination] | None:
        found: list[Combination] = []
        pending: list[tuple[list[str], list[str], list[str], dict[str, int]]] = [([], list(models), [], self.pools)]
        for _ in range(most * _STEPS_PER_COMBINATION):
            if not pending or len(found) > most:
                break
            chosen, undecided, skipped, left = pending.pop()
            undecided = [model for model in undecided if self._fits(model, left)]
            if self._overfull(whole := chosen + undecided):
                first, *rest = undecided
                pending.append((chosen, rest, [*skipped, first], left))
                pending.append(([*chosen, first], rest, skipped, self._less(first, left)))
            elif whole and all(self._overfull([*whole, model]) for model in skipped):
                found.append(frozenset(whole))
        return None if pending or len(found) > most else found

    def heaviest(self, weights: Mapping[str, int]) -> dict[str, Combination]:
        """Filled greedily, by weight for the part of the pools that a model takes."""

        def density(model: str) -> float:
            part = max((amount / self.pools[pool] for pool, amount in self.amounts.get(model, {}).items()), default=0)
            return weights[model] / (part or 1e-9)

        by_density = sorted(weights, key=density, reverse=True)
        return {model: self._filled(model, by_density) for model in weights}
