"""The lines in which vLLM gives its sizes, its progress and its failures, and the cure for each."""

from sidecar.engines.log_facts import (
    Found,
    LogFacts,
    LogFormat,
    Speaker,
    StartMemory,
    count,
    gib,
    reaches,
    reads,
    rule,
    sets,
    take_kv_tokens,
    take_weights,
)
from sidecar.engines.vllm.versions import release_of_version

_CONCURRENCY_ROUNDING = 0.01
_CLEARLY_FEWER = 1.5  # a hybrid has two groups of layers at least


def _may_size_itself(facts: LogFacts) -> bool:
    return release_of_version(facts.version).regime == "D" if facts.sizes_itself is None else facts.sizes_itself


def _first_kv_bytes(facts: LogFacts, found: Found, speaker: Speaker) -> None:
    """For an engine that sizes itself this is address space, whatever is free. No cache is larger, though."""
    size = gib(found[1])
    if speaker.rank is not None:
        facts.kv_of_first_rank = speaker.rank == 0 and facts.kv_of_first_rank is not False
    if _may_size_itself(facts) and size > 0:
        facts.provisional_kv_bytes = min(facts.provisional_kv_bytes or size, size)
    else:
        facts.kv_bytes = size if facts.kv_bytes is None else min(facts.kv_bytes, size)


def _fixed_kv_bytes(facts: LogFacts, found: Found, _: Speaker) -> None:
    facts.kv_bytes, facts.fixed_cache = gib(found[1]), True


def _final_kv_bytes(facts: LogFacts, found: Found, _: Speaker) -> None:
    size = gib(found[1])
    facts.kv_bytes = min(facts.kv_bytes or size, size) if facts.sizes_itself else size
    facts.provisional_kv_bytes, facts.sizes_itself, facts.kv_of_first_rank = None, True, False


def _kv_tokens(facts: LogFacts, found: Found, speaker: Speaker) -> None:
    if _may_size_itself(facts):  # a later figure revises the first
        facts.kv_tokens = None
    take_kv_tokens(facts, found, speaker)


def _concurrency(facts: LogFacts, found: Found, _: Speaker) -> None:
    """Older releases divide a hybrid model's tokens by its groups of layers. The concurrency is always right."""
    length, requests = count(found[1]), float(found[2])
    facts.context = length
    is_undercounted = 0 < (facts.kv_tokens or 0) < (requests - _CONCURRENCY_ROUNDING) * length / _CLEARLY_FEWER
    if is_undercounted and release_of_version(facts.version).undercounts_hybrids:
        facts.kv_tokens = min(round(requests * length), 2**50)


def _first_context(facts: LogFacts, found: Found, _: Speaker) -> None:
    facts.context = facts.context or count(found[1])  # a draft model's length follows


def _shortage(facts: LogFacts, found: Found, _: Speaker) -> None:
    facts.context, facts.context_bytes, facts.kv_bytes = count(found[1]), gib(found[2]), gib(found[3])
    facts.kv_of_first_rank = False


def _start_memory(facts: LogFacts, found: Found, speaker: Speaker) -> None:
    said = found.groupdict()
    # With one GPU, the engine core is the rank.
    index = 0 if speaker.name in ("EngineCore", "EngineCore_0", "EngineCore_DP0") else speaker.rank
    if said.get("index"):
        index = int(said["index"])
    elif index is None and speaker.name == "Worker":  # several workers have their ranks in their names by now
        index = 0 if "weights" in facts.phases else None
    if index is not None:
        facts.start_memory[index] = StartMemory(gib(said["free"]), gib(said["total"]))
    if said.get("value"):
        facts.utilization = float(said["value"])


def _not_sizing_itself(facts: LogFacts, _found: Found, _: Speaker) -> None:
    if _may_size_itself(facts):
        facts.sizes_itself, facts.kv_bytes = False, facts.provisional_kv_bytes


def _ready(facts: LogFacts, found: Found, speaker: Speaker) -> None:
    if facts.provisional_kv_bytes and facts.kv_tokens:  # no final figure came, so the first one stood
        _not_sizing_itself(facts, found, speaker)
    facts.phases.add("ready")


_VERSION = r"([0-9][\w.+-]{0,63})"
_DEVICE = r"@ (?:cuda:(?P<index>[0-9]{1,3}) )?\((?P<free><x>)/(?P<total><x>) GiB\) on startup"
_VALUE = r".{1,90} (?:utilization|weights) (?:is )?\((?P<value><x>),"

_RULES = (
    rule("LLM engine (v", rf"@{_VERSION}\) with config", reads("version", str), keep=False, goes_on=True),
    rule(" version ", rf"(?:vLLM (?:API )?server|█\s)@{_VERSION}", reads("version", str), keep=False, goes_on=True),
    rule("Extensible KV cache off:", "@", _not_sizing_itself),
    rule("Disabling the extensible KV cache:", "@", _not_sizing_itself),
    rule("on startup is less than", "@", _not_sizing_itself),
    rule("vLLM is using nccl==", "@", None),
    rule("Using max model len", "@ (<n>)", _first_context, keep=False, goes_on=True),
    rule("init memory snapshot", r"@.{0,80} free_memory=(?P<free><x>)GiB, total_memory=(?P<total><x>)", _start_memory),
    rule("Free memory on device", _DEVICE + _VALUE, _start_memory),
    rule("Weights are held outside this process", "@", None),
    rule("Starting to load model", "@", reaches("context"), keep=False, goes_on=True),
    rule("Loading model from scratch", "@", reaches("context"), keep=False, goes_on=True),
    rule("Failed to load model - not enough", "@", sets("failed_in", "weights"), keep=False),
    rule("Model loading took", "@ (<x>) ?GiB", take_weights, goes_on=True),
    rule("Total non KV cache memory", "@", None),
    rule("Available KV cache memory", "@: (-?<x>) GiB", _first_kv_bytes, goes_on=True),
    rule("memory for KV Cache as specified", "reserved (<x>) ?GiB @", _fixed_kv_bytes, goes_on=True),
    rule("with num_gpu_blocks_override=", "@", sets("fixed_cache", True)),
    rule("Memory after warmup", r"@: <x> GiB free,.{0,600}; <n> KV cache blocks \((<x>) GiB\)", _final_kv_bytes),
    rule("Extended KV cache to", r"@ <n> blocks \((<x>) GiB\)", _final_kv_bytes),
    rule("KV cache size", "(?<!CPU )@: (<n>) tokens", _kv_tokens, goes_on=True),
    rule("Maximum concurrency for", "@ (<n>) tokens per request: (<x>)x", _concurrency),
    rule("Auto-fit max_model_len", "@: (?:full model context length |using max_model_len=)(<n>)", reads("context")),
    rule("Auto-fit max_model_len", "@: reduced from <n> to (<n>)", reads("context")),
    rule("auto reduced max_model_len", "@ from <n> to (<n>)", reads("context")),
    rule("max seq len", r"@ \((<n>)\), \((<x>) GiB KV cache is needed.{1,80} memory \((-?<x>) GiB\)", _shortage),
    rule("estimated maximum model length is", "@ ([0-9]{1,12})", reads("fitting_context"), keep=False),
    rule("can be stored in KV cache", r"@ \(([0-9]{1,12})\)", reads("fitting_context"), keep=False),
    rule("available Mamba cache blocks", r"@ \(([0-9]{1,9})\)", reads("fitting_sequences"), keep=False),
    rule("Graph capturing finished", "@", None, goes_on=True),
    rule("CUDA graph ", "Estimated @memory: |@pool memory: ", None),
    rule("Sleep mode freed", "@", sets("asleep", True)),
    rule("to wake up", "seconds @", sets("asleep", False), keep=False),
    rule("wake_up method failed", "@", sets("failed_in", "wake")),
    # From llama-swap's vllm-wrapper, which goes on to proxy. The sleeper's own log may no longer reach anyone.
    rule("/wake_up returned unexpected status 500", "@", sets("failed_in", "wake")),
    rule("Application startup complete", "@", _ready, keep=False),
    rule("Available routes are", "@", _ready, keep=False),  # `--uvicorn-log-level` can silence the line above
)
_MORE_HEADROOM = "Lower --gpu-memory-utilization, or lower --max-num-batched-tokens and --max-num-seqs."

FORMAT = LogFormat(
    _RULES,
    causes={
        "refused": r"on startup is less than (?:desired GPU memory utilization|the engine's budget)",
        "memory_freed": r"Error in memory profiling",
        "kv_too_small": r"KV cache is needed, which is larger than|No available memory for the cache blocks"
        r"|Cannot auto-fit max_model_len|larger than the maximum number of tokens that can be stored in KV cache"
        r"|exceeds available Mamba cache blocks|Externally held weights on device",
        "out_of_memory": r"Failed to load model - not enough GPU memory|GPU driver error 2\b",
        "bad_flag": r"User-specified max_model_len|must be divisible by tensor parallel size"
        r"|invalid tool call parser|is larger than the number of available GPUs|\(partitions\)=\d+ does not match",
        "bad_model": r"Invalid repository ID or local directory|Cannot find any model weights"
        r"|are not supported for now",
        "timeout": r"Timed out waiting for engine",
    },
    cures={
        "refused": "Lower --gpu-memory-utilization, or free memory on its GPUs.",
        "weights": "Free memory on its GPUs, or load fewer weights on each: use a smaller quantisation, more GPUs "
        "(--tensor-parallel-size) or --cpu-offload-gb. No value helps.",
        "sizing": "Lower --max-num-batched-tokens and --max-num-seqs, or free memory on its GPUs.",
        "warm_up": _MORE_HEADROOM + " --enforce-eager saves what CUDA graphs take.",
        "serving": _MORE_HEADROOM,
        "any_stage": _MORE_HEADROOM,
        "no_cache": "Raise --gpu-memory-utilization if more memory is free, lower --max-num-batched-tokens and "
        "--max-num-seqs, or load fewer weights. A shorter context cures nothing.",
        "sequences": "Set --max-num-seqs {sequences}, or give it more memory.",
        "context": "Lower --max-model-len, or give it more memory.",
        "known_context": "Set --max-model-len {context}, or give it more memory.",
    },
)
