"""Which models llama-swap lets run together, and which it stops to start another."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct


class Routing(ABC):
    """Models are given by ID. One that the config lacks is treated as one in no group or set."""

    @abstractmethod
    def may_overlap(self, first: str, second: str) -> bool:
        """Whether two models can run together, when started in one order or the other. False for one and the same."""

    @abstractmethod
    def evicted(self, requested: str, running: Collection[str]) -> set[str]:
        """The running models that a request stops. Never the requested one."""

    @abstractmethod
    def heaviest(self, weights: Mapping[str, int], beside: str | None = None) -> set[str]:
        """Of the weighted models, those that weigh most among all that may run together, and beside that model."""


class Group(Struct, kw_only=True, eq=False):
    members: list[str]
    swap: bool = True
    exclusive: bool = True
    persistent: bool = False

    def choices(self) -> list[list[str]]:
        return [[member] for member in self.members] if self.swap else [self.members]


class GroupRouting(Routing):
    def __init__(self, groups: Sequence[Group], models: Collection[str]) -> None:
        self._group_of = {member: group for group in groups for member in group.members}
        self._default = Group(members=[model for model in models if model not in self._group_of])
        self._groups = [group for group in (*groups, self._default) if group.members]

    def _stops(self, requested: str, running: str) -> bool:
        own, other = (self._group_of.get(model, self._default) for model in (requested, running))
        return own.swap if own is other else own.exclusive and not other.persistent

    def may_overlap(self, first: str, second: str) -> bool:
        return first != second and not (self._stops(first, second) and self._stops(second, first))

    def evicted(self, requested: str, running: Collection[str]) -> set[str]:
        return {model for model in running if model != requested and self._stops(requested, model)}

    def heaviest(self, weights: Mapping[str, int], beside: str | None = None) -> set[str]:
        # Persistent groups can start first and non-exclusive ones last. Of the rest, one runs at a time.
        exclusive = [group for group in self._groups if group.exclusive and not group.persistent]
        slots = [group.choices() for group in self._groups if group.persistent or not group.exclusive]
        slots.append([choice for group in exclusive for choice in group.choices()])
        chosen = set()
        for choices in filter(None, slots):
            chosen |= set(max(choices, key=lambda choice: (beside in choice, sum(weights.get(m, 0) for m in choice))))
        return {model for model in chosen if model in weights and model != beside}
