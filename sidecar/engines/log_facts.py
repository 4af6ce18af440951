"""What an engine's log can tell, and the form in which each engine's folder lists its lines."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from msgspec import Struct

from sidecar.core.records import Cause
from sidecar.core.units import GIB


class StartMemory(Struct, frozen=True):
    """A device at the engine's snapshot, to the 0.01 GiB that the log gives."""

    free: int
    total: int


class LogFacts(Struct, kw_only=True):
    """Sizes are bytes for one rank."""

    version: str | None = None
    weights: int | None = None  # on the fullest rank
    kv_bytes: int | None = None  # the least of any rank that says
    kv_is_final: bool = False  # measured after the warm-up, by a vLLM that sizes itself
    kv_tokens: int | None = None
    context: int | None = None
    context_bytes: int | None = None  # the KV cache that the context needs, from a start that had too little
    start_memory: dict[int, StartMemory] = {}  # by index among the visible devices
    utilization: float | None = None
    failed_allocation: int | None = None
    cause: Cause | None = None  # to be believed only if the engine then failed
    detail: str | None = None  # the line that says most about a failure, even one with no known cause; masked
    lines: list[str] = []  # masked
    phases: set[str] = set()  # of "context", "weights", "kv_cache" and "ready"
    asleep: bool = False


Found = re.Match[str]
Take = Callable[[LogFacts, Found, int | None], None]  # also gets the rank that wrote the line, if its name shows that


class Rule(NamedTuple):
    sign: str  # plain text that every such line holds, and that is quicker to find than the pattern
    pattern: re.Pattern[str]
    take: Take | None
    keep: bool  # worth showing to people


class LogFormat(NamedTuple):
    rules: tuple[Rule, ...]
    causes: Mapping[Cause, str]  # patterns for its own wordings. Those that engines share are in `failures`.


def rule(sign: str, pattern: str, take: Take | None, *, keep: bool = True) -> Rule:
    """In a pattern, `@` stands for the sign, `<x>` for a decimal number and `<n>` for a count."""
    pattern = pattern.replace("<x>", r"[0-9]{1,6}(?:\.[0-9]{1,20})?").replace("<n>", r"[0-9][0-9,]{0,14}")
    return Rule(sign, re.compile(pattern.replace("@", re.escape(sign))), take, keep)


def gib(text: str) -> int:
    return round(float(text) * GIB)


def count(text: str) -> int:
    return int(text.replace(",", ""))


def take_load_start(facts: LogFacts, _found: Found, _rank: int | None) -> None:
    facts.phases.add("context")


def take_weights(facts: LogFacts, found: Found, _rank: int | None) -> None:
    facts.weights = max(facts.weights or 0, gib(found[1]))
    facts.phases |= {"context", "weights"}


def take_context(facts: LogFacts, found: Found, _rank: int | None) -> None:
    facts.context = count(found[1])


def take_ready(facts: LogFacts, _found: Found, _rank: int | None) -> None:
    facts.phases.add("ready")


def take_kv_bytes(facts: LogFacts, found: Found, _rank: int | None) -> None:
    if not facts.kv_is_final:
        size = sum(map(gib, found.groups()))
        facts.kv_bytes = size if facts.kv_bytes is None else min(facts.kv_bytes, size)


def take_kv_tokens(facts: LogFacts, found: Found, _rank: int | None) -> None:
    """Each rank may give a line, and the least counts."""
    facts.kv_tokens = min(facts.kv_tokens or count(found[1]), count(found[1]))
    facts.phases.add("kv_cache")
