"""What an engine's log can tell, and the form in which each engine's folder lists its lines."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from msgspec import Struct

from sidecar.core.guard import GuardSeen
from sidecar.core.records import Cause, FailedIn, OutsideCause
from sidecar.core.units import GIB
from sidecar.engines.cures import ShortageKind


class StartMemory(Struct, frozen=True):
    """A device at the engine's snapshot, to the 0.01 GiB that the log gives."""

    free: int
    total: int


class LogFacts(Struct, kw_only=True):
    """Sizes are bytes for one rank. A field that `Seen` has too means the same there."""

    version: str | None = None
    sizes_itself: bool | None = None
    weights: int | None = None  # on the fullest rank
    kv_bytes: int | None = None  # the least of any rank that says
    kv_of_first_rank: bool | None = None
    kv_by_process: dict[str, int] = {}  # where a rank logs its cache in parts
    provisional_kv_bytes: int | None = None  # from an engine that sizes itself, before it has
    fixed_cache: bool | None = None
    kv_tokens: int | None = None
    context: int | None = None
    context_bytes: int | None = None
    fitting_context: int | None = None
    fitting_sequences: int | None = None
    least_value: float | None = None
    start_memory: dict[int, StartMemory] = {}  # by index among the visible devices
    utilization: float | None = None
    cause: Cause | None = None  # to be believed only if the engine then failed
    detail: str | None = None  # the line that says most about a failure, even one with no known cause; masked
    outside_cause: OutsideCause | None = None
    failed_in: FailedIn | None = None
    failed_device: int | None = None
    failed_allocation: int | None = None
    failed_free: int | None = None
    lines: list[str] = []  # masked
    phases: set[str] = set()  # of "context", "weights", "kv_cache" and "ready"
    asleep: bool = False
    guard: GuardSeen | None = None


# The facts that `Seen` keeps: those that hold whatever the outcome, and those that hold only if the engine then failed.
SIZE_FACTS = (
    "weights",
    "kv_bytes",
    "kv_of_first_rank",
    "kv_tokens",
    "context",
    "context_bytes",
    "utilization",
    "sizes_itself",
    "fixed_cache",
)
FAILURE_FACTS = (
    *("detail", "outside_cause", "failed_in", "failed_device", "failed_allocation", "failed_free"),
    *("fitting_context", "fitting_sequences", "least_value"),
)


class Speaker(NamedTuple):
    """The process that wrote a line."""

    key: str = ""  # tells it from the launch's other processes; empty if the line does not say
    name: str = ""
    rank: int | None = None


Found = re.Match[str]
Take = Callable[[LogFacts, Found, Speaker], None]


class Rule(NamedTuple):
    sign: str  # plain text that every such line holds, and that is quicker to find than the pattern
    pattern: re.Pattern[str]
    take: Take | None
    keep: bool  # worth showing to people
    goes_on: bool  # the process that wrote it has survived its earlier errors


class LogFormat(NamedTuple):
    rules: tuple[Rule, ...]
    causes: Mapping[Cause, str]  # patterns for its own wordings. Those that engines share are in `failures`.
    cures: Mapping[ShortageKind, str]  # in its own flags. They may name the figures `{context}` and `{sequences}`.


def rule(sign: str, pattern: str, take: Take | None, *, keep: bool = True, goes_on: bool = False) -> Rule:
    """In a pattern, `@` stands for the sign, `<x>` for a decimal number and `<n>` for a count."""
    pattern = pattern.replace("<x>", r"[0-9]{1,6}(?:\.[0-9]{1,20})?").replace("<n>", r"[0-9][0-9,]{0,14}")
    return Rule(sign, re.compile(pattern.replace("@", re.escape(sign))), take, keep, goes_on)


def gib(text: str) -> int:
    return round(float(text) * GIB)


def count(text: str) -> int:
    return int(text.replace(",", ""))


def reaches(*phases: str) -> Take:
    return lambda facts, _found, _speaker: facts.phases.update(phases)


def sets(name: str, value: object) -> Take:
    return lambda facts, _found, _speaker: setattr(facts, name, value)


def reads(name: str, convert: Callable[[str], object] = count) -> Take:
    """Sets a fact from the pattern's first group."""
    return lambda facts, found, _speaker: setattr(facts, name, convert(found[1]))


def take_weights(facts: LogFacts, found: Found, _: Speaker) -> None:
    facts.weights = max(facts.weights or 0, gib(found[1]))
    facts.phases |= {"context", "weights"}


def take_kv_tokens(facts: LogFacts, found: Found, _: Speaker) -> None:
    """Each rank may give a line, and the least counts."""
    facts.kv_tokens = min(facts.kv_tokens or count(found[1]), count(found[1]))
    facts.phases.add("kv_cache")
