"""What vLLM's flags mean for memory."""

from collections.abc import Sequence

from msgspec.structs import replace

from sidecar.core.launches import EngineArgs
from sidecar.engines.flags import ReadFile
from sidecar.engines.options import MOST_RANKS, Options
from sidecar.engines.vllm.dialect import VLLM


def read_vllm_arguments(words: Sequence[str], read_file: ReadFile) -> EngineArgs:
    options = Options(words, VLLM, read_file)
    auto_length = (options.text("max-model-len") or "").strip().lower() in ("auto", "-1")
    if auto_length:
        options.respell("max-model-len", "auto")
    kv_cache_bytes = options.integer("kv-cache-memory-bytes", least=0) or None
    replicas, replicas_elsewhere = _local_replicas(options)
    if (options.integer("prefill-context-parallel-size", most=MOST_RANKS) or 1) > 1:
        options.complain("the layout of context-parallel prefill is not known")
    args = replace(
        options.common_arguments(),
        tp=options.integer("tensor-parallel-size", most=MOST_RANKS),
        pp=options.integer("pipeline-parallel-size", most=MOST_RANKS),
        dp=replicas,
        device_ids=_device_ids(options),
        max_model_len=None if auto_length else options.integer("max-model-len"),
        auto_length=auto_length,
        kv_cache_bytes=kv_cache_bytes,
        fixed_sizing=bool(
            kv_cache_bytes
            or options.has("num-gpu-blocks-override")
            or options.switch("enable-extensible-kv-cache") is False
            or options.switch("enable-elastic-ep")
        ),
        max_batched_tokens=options.integer("max-num-batched-tokens"),
        max_seqs=options.integer("max-num-seqs"),
        speculative_tokens=_speculative_tokens(options),
        executor="ray" if _ray_places_replicas(options) else options.text("distributed-executor-backend"),
        eager=bool(options.switch("enforce-eager")),
        sleep_mode=bool(options.switch("enable-sleep-mode")),
        kv_connector=options.has("kv-transfer-config") or options.has("kv-offloading-size"),
        multi_host=replicas_elsewhere or (options.integer("nnodes") or 1) > 1 or bool(options.switch("headless")),
    )
    args.multi_host |= args.executor == "ray"  # Ray may put a worker on any GPU of its cluster
    args.memory_flags, args.problem = options.memory_flags(), options.problem
    return args


def _ray_places_replicas(options: Options) -> bool:
    return options.text("data-parallel-backend") == "ray"


def _local_replicas(options: Options) -> tuple[int | None, bool]:
    """The data-parallel replicas that this command starts, and whether there are others."""
    total = options.integer("data-parallel-size", most=MOST_RANKS)
    local = options.integer("data-parallel-size-local", least=0, most=MOST_RANKS)
    if local is None and options.has("data-parallel-rank"):
        local = 1
    if local is None:
        return total, False
    return local, local < (total or 1)


def _device_ids(options: Options) -> list[int] | None:
    text = options.text("device-ids")
    if text is None:
        return None
    entries = text.strip("[] ").replace(",", " ").split()
    if not entries or not all(entry.isdecimal() and len(entry) < 5 for entry in entries):
        options.complain(f"--device-ids is {text!r}, not a list of GPU numbers")
        return None
    options.respell("device-ids", ",".join(entries))
    return [int(entry) for entry in entries]


def _speculative_tokens(options: Options) -> int:
    config = options.mapping("speculative-config")
    count = config.get("num_speculative_tokens")
    return count if isinstance(count, int) and 0 < count < 1000 else int(bool(config))
