"""Which models llama-swap lets run together, and which it stops to start another."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import compress

from msgspec import Struct

Combination = frozenset[str]
Met = Collection[Combination] | None  # the pairs that have been launched beside each other; None stands for all pairs


class Routing(ABC):
    """Models are given by ID. One that the config lacks is treated as one in no group or set."""

    is_known = True  # False: the sidecar cannot tell what this router does
    persistent: frozenset[str] = frozenset()
    preloaded: frozenset[str] = frozenset()

    @abstractmethod
    def overlapping(self, model: str) -> set[str]:
        """The other models that can run beside this one, when started in one order or the other."""

    @abstractmethod
    def evicted(self, requested: str, running: Collection[str]) -> set[str]:
        """The running models that a request stops. Never the requested one."""

    @abstractmethod
    def combinations(self, models: Sequence[str], met: Met, most: int) -> list[Combination] | None:
        """The allowed combinations of companions, cut down to `models`. None if there are over `most`."""

    @abstractmethod
    def heaviest(self, weights: Mapping[str, int]) -> dict[str, Combination]:
        """For each weighted model, the heaviest combination of weighted models that it may run in.

        With negative weights it is the lightest of the full ones. The time does not depend on how many there are.
        """

    def companions(self, model: str, met: Met = ()) -> set[str]:
        """The models that are meant to run beside this one."""
        return self.overlapping(model)


class UnknownRouting(Routing):
    """Any models may overlap, and none is known to be meant to."""

    is_known = False

    def __init__(self, models: Collection[str]) -> None:
        self._models = set(models)

    def overlapping(self, model: str) -> set[str]:
        return self._models - {model}

    def evicted(self, requested: str, running: Collection[str]) -> set[str]:
        return set()

    def companions(self, model: str, met: Met = ()) -> set[str]:
        return set()

    def combinations(self, models: Sequence[str], met: Met, most: int) -> list[Combination]:
        return [frozenset([model]) for model in models]

    def heaviest(self, weights: Mapping[str, int]) -> dict[str, Combination]:
        return dict.fromkeys(weights, frozenset(weights))


class Group(Struct, kw_only=True, eq=False):
    members: list[str]
    swap: bool = True
    exclusive: bool = True
    persistent: bool = False

    def choices(self) -> list[list[str]]:
        return [[member] for member in self.members] if self.swap else [self.members]

    def stops(self, other: "Group") -> bool:
        return self.swap if self is other else self.exclusive and not other.persistent


class GroupRouting(Routing):
    def __init__(self, groups: Sequence[Group], models: Collection[str]) -> None:
        self._group_of = {member: group for group in groups for member in group.members}
        self._default = Group(members=[model for model in models if model not in self._group_of])
        self._groups = [group for group in (*groups, self._default) if group.members]
        self.persistent = frozenset(member for group in groups if group.persistent for member in group.members)

    def _group(self, model: str) -> Group:
        return self._group_of.get(model, self._default)

    def overlapping(self, model: str) -> set[str]:
        own = self._group(model)
        groups = (group for group in self._groups if not (own.stops(group) and group.stops(own)))
        return {member for group in groups for member in group.members} - {model}

    def evicted(self, requested: str, running: Collection[str]) -> set[str]:
        return {model for model in running if model != requested and self._group(requested).stops(self._group(model))}

    @cached_property
    def _resident(self) -> frozenset[str]:
        return self.persistent | self.preloaded

    def companions(self, model: str, met: Met = ()) -> set[str]:
        """Models that may overlap only because a group is not exclusive count once they have met."""
        if met is None or model in self._resident:
            return self.overlapping(model)
        meant = self._resident.union(self._group(model).members, *(pair for pair in met if model in pair))
        return self.overlapping(model) & meant

    def combinations(self, models: Sequence[str], met: Met, most: int) -> list[Combination] | None:
        """The maximal cliques of companions, by Bron and Kerbosch's search with a pivot."""
        bits = {model: 1 << index for index, model in enumerate(models)}
        beside = {bit: sum(bits.get(other, 0) for other in self.companions(model, met)) for model, bit in bits.items()}
        found: list[int] = []
        pending = [(0, sum(beside), 0)]
        while pending and len(found) <= most:
            chosen, open_, done = pending.pop()
            if not open_:
                if not done:
                    found.append(chosen)
                continue
            pivot = beside[open_ & -open_]
            for bit in bits_of(open_ & ~pivot):
                pending.append((chosen | bit, open_ & beside[bit], done & beside[bit]))
                open_, done = open_ ^ bit, done | bit
        return None if len(found) > most else [models_in(mask, models) for mask in found if mask]

    def heaviest(self, weights: Mapping[str, int]) -> dict[str, Combination]:
        # Persistent groups can start first and non-exclusive ones last. Of the rest, one runs at a time.
        exclusive = [group for group in self._groups if group.exclusive and not group.persistent]
        slots = [group.choices() for group in self._groups if group.persistent or not group.exclusive]
        slots.append([choice for group in exclusive for choice in group.choices()])
        weighted = [[frozenset(weights.keys() & choice) for choice in choices] for choices in slots if choices]
        best = [max(choices, key=lambda choice: sum(weights[model] for model in choice)) for choices in weighted]
        whole = frozenset[str]().union(*best)
        return {
            model: whole - replaced | choice
            for choices, replaced in zip(weighted, best, strict=True)
            for choice in choices
            for model in choice
        }


def bits_of(mask: int) -> Iterator[int]:
    while mask:
        yield (lowest := mask & -mask)
        mask ^= lowest


def models_in(mask: int, models: Sequence[str]) -> Combination:
    """Bit N stands for `models[N]`. Its binary digits are the selectors, which is faster than a loop over the bits."""
    return frozenset(compress(models, f"{mask:b}"[::-1].encode().replace(b"0", b"\0")))
