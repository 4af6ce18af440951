"""The log lines in which vLLM, SGLang and llama.cpp give their sizes and their progress."""

import re
from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct

from sidecar.core.records import Cause
from sidecar.core.units import GIB
from sidecar.engines.roles import rank_of
from sidecar.engines.vllm.rules import regime_of_version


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


class Rule(NamedTuple):
    sign: str  # plain text that every such line holds, and that is quicker to find than the pattern
    pattern: re.Pattern[str]
    take: Callable[[LogFacts, Found, str], None] | None  # also gets the name of the process that wrote the line
    keep: bool  # worth showing to people


def _gib(text: str) -> int:
    return round(float(text) * GIB)


def _count(text: str) -> int:
    return int(text.replace(",", ""))


def _version(facts: LogFacts, found: Found, _: str) -> None:
    facts.version = found[1]


def _load_start(facts: LogFacts, _found: Found, _: str) -> None:
    facts.phases.add("context")


def _weights(facts: LogFacts, found: Found, _: str) -> None:
    facts.weights = max(facts.weights or 0, _gib(found[1]))
    facts.phases |= {"context", "weights"}


def _kv_bytes(facts: LogFacts, found: Found, _: str) -> None:
    if not facts.kv_is_final:
        size = sum(map(_gib, found.groups()))
        facts.kv_bytes = size if facts.kv_bytes is None else min(facts.kv_bytes, size)


def _final_kv_bytes(facts: LogFacts, found: Found, _: str) -> None:
    size = _gib(found[1])
    facts.kv_bytes = min(facts.kv_bytes or size, size) if facts.kv_is_final else size
    facts.kv_is_final = True


def _kv_tokens(facts: LogFacts, found: Found, _: str) -> None:
    tokens = _count(found[1])
    # Old releases give a line for each rank, of which the least counts. New ones revise a first figure.
    revised = facts.kv_is_final or regime_of_version(facts.version) == "D"
    facts.kv_tokens = tokens if revised else min(facts.kv_tokens or tokens, tokens)
    facts.phases.add("kv_cache")


def _context(facts: LogFacts, found: Found, _: str) -> None:
    facts.context = _count(found[1])


def _first_context(facts: LogFacts, found: Found, _: str) -> None:
    facts.context = facts.context or _count(found[1])  # a draft model's length follows


def _shortage(facts: LogFacts, found: Found, _: str) -> None:
    facts.context, facts.context_bytes, facts.kv_bytes = _count(found[1]), _gib(found[2]), _gib(found[3])


def _start_memory(facts: LogFacts, found: Found, speaker: str) -> None:
    said = found.groupdict()
    index = 0 if speaker in ("EngineCore", "EngineCore_0", "EngineCore_DP0") else rank_of(speaker)
    if said.get("index"):
        index = int(said["index"])
    if index is not None:
        facts.start_memory[index] = StartMemory(_gib(said["free"]), _gib(said["total"]))
    if said.get("value"):
        facts.utilization = float(said["value"])


def _ready(facts: LogFacts, _found: Found, _: str) -> None:
    facts.phases.add("ready")


def _sleep(facts: LogFacts, found: Found, _: str) -> None:
    facts.asleep = found[0].startswith("Sleep")


def _rule(sign: str, pattern: str, take: Callable[[LogFacts, Found, str], None] | None, *, keep: bool = True) -> Rule:
    """In a pattern, `@` stands for the sign, `<x>` for a decimal number and `<n>` for a count."""
    pattern = pattern.replace("<x>", r"[0-9]{1,6}(?:\.[0-9]{1,20})?").replace("<n>", r"[0-9][0-9,]{0,14}")
    return Rule(sign, re.compile(pattern.replace("@", re.escape(sign))), take, keep)


_VERSION = r"([0-9][\w.+-]{0,63})"
_DEVICE = r"@ (?:cuda:(?P<index>[0-9]{1,3}) )?\((?P<free><x>)/(?P<total><x>) GiB\) on startup"

RULES = (
    _rule("LLM engine (v", rf"@{_VERSION}\) with config", _version, keep=False),
    _rule(" version ", rf"(?:vLLM (?:API )?server|█\s)@{_VERSION}", _version, keep=False),
    _rule("vLLM is using nccl==", "@", None),
    _rule("Using max model len", "@ (<n>)", _first_context, keep=False),
    _rule("init memory snapshot", r"@.{0,80} free_memory=(?P<free><x>)GiB, total_memory=(?P<total><x>)", _start_memory),
    _rule("Free memory on device", _DEVICE + r".{1,60} utilization (?:is )?\((?P<value><x>),", _start_memory),
    _rule("Starting to load model", "@", _load_start, keep=False),
    _rule("Model loading took", "@ (<x>) ?GiB", _weights),
    _rule("Total non KV cache memory", "@", None),
    _rule("Available KV cache memory", "@: (-?<x>) GiB", _kv_bytes),
    _rule("memory for KV Cache as specified", "reserved (<x>) ?GiB @", _kv_bytes),
    _rule("Memory after warmup", r"@: <x> GiB free,.{0,600}; <n> KV cache blocks \((<x>) GiB\)", _final_kv_bytes),
    _rule("KV cache size", "(?<!CPU )@: (<n>) tokens", _kv_tokens),
    _rule("Maximum concurrency for", "@ (<n>) tokens per request", _context),
    _rule("Auto-fit max_model_len", "@: (?:full model context length |using max_model_len=)(<n>)", _context),
    _rule("Auto-fit max_model_len", "@: reduced from <n> to (<n>)", _context),
    _rule("max seq len", r"@ \((<n>)\), \((<x>) GiB KV cache is needed.{1,80} memory \((-?<x>) GiB\)", _shortage),
    _rule("Graph capturing finished", "@", None),
    _rule("CUDA graph ", "Estimated @memory: |@pool memory: ", None),
    _rule("Sleep mode freed", "@", _sleep),
    _rule("to wake up", "seconds @", _sleep, keep=False),
    _rule("Application startup complete", "@", _ready, keep=False),
    _rule("Available routes are", "@", _ready, keep=False),  # `--uvicorn-log-level` can silence the line above
    # SGLang, whose GB are GiB
    _rule("Load weight begin", "@", _load_start),
    _rule("Load weight end", r"@\..{0,300}mem usage=(<x>) GB", _weights),
    _rule("KV Cache is allocated", r"@\..{0,80}K size: (<x>) GB, V size: (<x>) GB", _kv_bytes),
    _rule("KV Cache is allocated", r"@\..{0,80}KV size: (<x>) GB", _kv_bytes),
    _rule("max_total_num_tokens=", "@([0-9]{1,12})", _kv_tokens),
    _rule("max_total_num_tokens=", "@[0-9].{0,300} context_len=([0-9]{1,12})", _context),
    _rule("The memory capacity is unbalanced", "@", None),
    # llama.cpp
    _rule(" buffer size = ", "CUDA[0-9]{1,2} +(?:model|KV|compute)@", None),
    _rule("server is listening on", "@", _ready, keep=False),
)
