"""The lines in which vLLM gives its sizes, its progress and its failures."""

from sidecar.engines.log_facts import (
    Found,
    LogFacts,
    LogFormat,
    StartMemory,
    count,
    gib,
    rule,
    take_context,
    take_kv_bytes,
    take_kv_tokens,
    take_load_start,
    take_ready,
    take_weights,
)
from sidecar.engines.vllm.versions import release_of_version


def _version(facts: LogFacts, found: Found, _rank: int | None) -> None:
    facts.version = found[1]


def _final_kv_bytes(facts: LogFacts, found: Found, _rank: int | None) -> None:
    size = gib(found[1])
    facts.kv_bytes = min(facts.kv_bytes or size, size) if facts.kv_is_final else size
    facts.kv_is_final = True


def _kv_tokens(facts: LogFacts, found: Found, rank: int | None) -> None:
    if facts.kv_is_final or release_of_version(facts.version).regime == "D":  # a later figure revises the first
        facts.kv_tokens = None
    take_kv_tokens(facts, found, rank)


def _first_context(facts: LogFacts, found: Found, _rank: int | None) -> None:
    facts.context = facts.context or count(found[1])  # a draft model's length follows


def _shortage(facts: LogFacts, found: Found, _rank: int | None) -> None:
    facts.context, facts.context_bytes, facts.kv_bytes = count(found[1]), gib(found[2]), gib(found[3])


def _start_memory(facts: LogFacts, found: Found, rank: int | None) -> None:
    said = found.groupdict()
    index = int(said["index"]) if said.get("index") else rank
    if index is not None:
        facts.start_memory[index] = StartMemory(gib(said["free"]), gib(said["total"]))
    if said.get("value"):
        facts.utilization = float(said["value"])


def _sleep(facts: LogFacts, found: Found, _rank: int | None) -> None:
    facts.asleep = found[0].startswith("Sleep")


_VERSION = r"([0-9][\w.+-]{0,63})"
_DEVICE = r"@ (?:cuda:(?P<index>[0-9]{1,3}) )?\((?P<free><x>)/(?P<total><x>) GiB\) on startup"

_RULES = (
    rule("LLM engine (v", rf"@{_VERSION}\) with config", _version, keep=False),
    rule(" version ", rf"(?:vLLM (?:API )?server|█\s)@{_VERSION}", _version, keep=False),
    rule("vLLM is using nccl==", "@", None),
    rule("Using max model len", "@ (<n>)", _first_context, keep=False),
    rule("init memory snapshot", r"@.{0,80} free_memory=(?P<free><x>)GiB, total_memory=(?P<total><x>)", _start_memory),
    rule("Free memory on device", _DEVICE + r".{1,60} utilization (?:is )?\((?P<value><x>),", _start_memory),
    rule("Starting to load model", "@", take_load_start, keep=False),
    rule("Model loading took", "@ (<x>) ?GiB", take_weights),
    rule("Total non KV cache memory", "@", None),
    rule("Available KV cache memory", "@: (-?<x>) GiB", take_kv_bytes),
    rule("memory for KV Cache as specified", "reserved (<x>) ?GiB @", take_kv_bytes),
    rule("Memory after warmup", r"@: <x> GiB free,.{0,600}; <n> KV cache blocks \((<x>) GiB\)", _final_kv_bytes),
    rule("KV cache size", "(?<!CPU )@: (<n>) tokens", _kv_tokens),
    rule("Maximum concurrency for", "@ (<n>) tokens per request", take_context),
    rule("Auto-fit max_model_len", "@: (?:full model context length |using max_model_len=)(<n>)", take_context),
    rule("Auto-fit max_model_len", "@: reduced from <n> to (<n>)", take_context),
    rule("max seq len", r"@ \((<n>)\), \((<x>) GiB KV cache is needed.{1,80} memory \((-?<x>) GiB\)", _shortage),
    rule("Graph capturing finished", "@", None),
    rule("CUDA graph ", "Estimated @memory: |@pool memory: ", None),
    rule("Sleep mode freed", "@", _sleep),
    rule("to wake up", "seconds @", _sleep, keep=False),
    rule("Application startup complete", "@", take_ready, keep=False),
    rule("Available routes are", "@", take_ready, keep=False),  # `--uvicorn-log-level` can silence the line above
)

FORMAT = LogFormat(
    _RULES,
    {
        "refused": r"on startup is less than desired GPU memory utilization",
        "memory_freed": r"Error in memory profiling",
        "kv_too_small": r"KV cache is needed, which is larger than|No available memory for the cache blocks"
        r"|Cannot auto-fit max_model_len|larger than the maximum number of tokens that can be stored in KV cache"
        r"|exceeds available Mamba cache blocks",
        "out_of_memory": r"Failed to load model - not enough GPU memory",
        "bad_flag": r"User-specified max_model_len|must be divisible by tensor parallel size"
        r"|invalid tool call parser|is larger than the number of available GPUs",
        "bad_model": r"Invalid repository ID or local directory|Cannot find any model weights"
        r"|are not supported for now",
        "timeout": r"Timed out waiting for engine",
    },
)
