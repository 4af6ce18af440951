"""What an engine with no memory fraction takes. Sizes are bytes, by GPU, and leave out the CUDA context."""

from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar

from msgspec import Struct

from sidecar.core.units import MIB

T = TypeVar("T")

NEEDED_CONTEXT = 8192  # what an automatic length counts as in a model's need
ESTIMATE_ERROR = 256 * MIB  # the most that an estimate is off on each card, besides the buffers


class SizeUnknown(Exception):
    """Its text says why a model cannot be sized."""


class Cache(Protocol):
    """Keeps what was read from files for later commands. It never raises."""

    def get(self, key: str, kind: type[T]) -> T | None: ...

    def put(self, key: str, value: object) -> None: ...


class EngineFiles(Struct, kw_only=True):
    """How to reach the files that an engine sees."""

    env: Mapping[str, str]
    on_host: Callable[[str], str | None]  # turns one of its paths, which may be relative, into one of this host's
    cache: Cache
    model_path: str | None = None  # on this host, from the model's settings


class Allocation(Struct):
    weights: int = 0
    cache: int = 0  # KV and recurrent state
    buffers: int = 0  # for computing; the only rough part

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.buffers


class Usage(Struct, kw_only=True):
    cards: dict[int, Allocation]
    kv_tokens: int | None = None  # over all requests; None if no cache grows with the context
    context: int | None = None  # the longest request
    spilled: int = 0  # weights and cache that the engine moves to the CPU for lack of memory

    @property
    def total(self) -> int:
        return sum(card.total for card in self.cards.values())


class Demand(Protocol):
    """A command's memory as a function of what is free when the engine looks. It reads no file once it is made."""

    unknown: str | None  # why the figures are only a lower bound, which may be zero
    changed: float  # when the model's files last changed
    picks_context: bool  # it shortens the context to fit
    spills: bool  # it moves layers to the CPU to fit
    margins: dict[int, int]  # what it leaves free when it does either, on each GPU that it uses
    can_be_held: bool  # `held_to` can shorten its context
    may_hold_less: bool  # by intent: it sleeps when it is idle, or has flags that cannot be seen
    pooling: bool  # it gives embeddings or scores, so it has no use for a large cache

    def least(self, free: Mapping[int, int]) -> Usage:
        """With nothing spilled, and the shortest context that it would pick."""

    def need(self, free: Mapping[int, int]) -> Usage:
        """With nothing spilled, and an automatic context counted as `NEEDED_CONTEXT`."""

    def start(self, free: Mapping[int, int]) -> Usage:
        """What it takes, or tries to."""

    def longest_context(self, free: Mapping[int, int]) -> int:
        """The longest request that the command could fix with nothing spilled; 0 if there is none."""

    def held_to(self, free: Mapping[int, int], limits: Mapping[int, int]) -> tuple[dict[str, str], Usage]:
        """Variables that keep it within the limits as far as its need allows, and what it then takes."""
