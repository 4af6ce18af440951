"""The flags of `vllm serve` across the releases since 0.9, and what they mean for memory."""

from collections.abc import Sequence

from msgspec.structs import replace

from sidecar.core.launches import EngineArgs
from sidecar.engines.flags import Dialect, ReadFile
from sidecar.engines.options import MOST_RANKS, Options

_HARMLESS = """
    host port uds root-path served-model-name api-key hf-token download-dir seed middleware response-role
    allow-credentials allowed-origins allowed-methods allowed-headers allowed-local-media-path allowed-media-domains
    chat-template chat-template-content-format default-chat-template-kwargs trust-request-chat-template
    enable-auto-tool-choice tool-call-parser tool-parser-plugin tool-server exclude-tools-when-tool-choice-none
    enable-reasoning reasoning-parser reasoning-parser-plugin reasoning-config generation-config
    override-generation-config trust-remote-code tokenizer tokenizer-mode tokenizer-revision use-tqdm-on-load
    uvicorn-log-level disable-uvicorn-access-log disable-access-log-for-endpoints disable-log-stats
    disable-log-requests enable-log-requests enable-log-outputs max-log-len log-config-file
    ssl-keyfile ssl-certfile ssl-ca-certs enable-request-id-headers disable-fastapi-docs enable-offline-docs
    enable-prompt-tokens-details enable-server-load-tracking enable-force-include-usage return-tokens-as-token-ids
    enable-tokenizer-info-endpoint otlp-traces-endpoint collect-detailed-traces kv-events-config kv-cache-metrics
    master-addr master-port data-parallel-address data-parallel-rpc-port distributed-timeout-seconds shutdown-timeout
    scheduling-policy stream-interval safetensors-load-strategy
"""
_SWITCHES = """
    enforce-eager trust-remote-code headless grpc async-scheduling language-model-only skip-tokenizer-init
    skip-mm-profiling calculate-kv-scales allow-credentials trust-request-chat-template use-tqdm-on-load numa-bind
    data-parallel-hybrid-lb data-parallel-external-lb fully-sharded-loras return-tokens-as-token-ids tokens-only
    exclude-tools-when-tool-choice-none kv-sharing-fast-prefill kv-cache-metrics log-error-stack mm-encoder-only
    enable-sleep-mode enable-prefix-caching no-enable-prefix-caching enable-chunked-prefill no-enable-chunked-prefill
    enable-expert-parallel enable-elastic-ep enable-eplb enable-lora no-enforce-eager no-enable-sleep-mode
    enable-extensible-kv-cache no-enable-extensible-kv-cache disable-custom-all-reduce disable-sliding-window
    disable-hybrid-kv-cache-manager
"""
_LISTS = """
    served-model-name api-key lora-modules device-ids allowed-media-domains ignore-patterns logits-processors
    cudagraph-capture-sizes cuda-graph-sizes cpu-offload-params offload-params kv-cache-dtype-skip-layers
    numa-bind-nodes numa-bind-cpus lora-target-modules collect-detailed-traces disable-access-log-for-endpoints
"""
_OTHERS = """
    model model-impl model-loader-extra-config revision code-revision config config-format hf-config-path hf-overrides
    dtype quantization load-format runner convert task device max-model-len max-logprobs max-num-seqs
    max-num-batched-tokens max-num-partial-prefills max-loras max-lora-rank max-cudagraph-capture-size
    tensor-parallel-size pipeline-parallel-size data-parallel-size data-parallel-size-local data-parallel-rank
    data-parallel-start-rank data-parallel-backend decode-context-parallel-size prefill-context-parallel-size
    distributed-executor-backend nnodes node-rank api-server-count gpu-memory-utilization kv-cache-memory-bytes
    kv-cache-dtype block-size num-gpu-blocks-override swap-space cpu-offload-gb offload-group-size kv-offloading-size
    kv-offloading-backend kv-transfer-config mamba-cache-dtype mamba-ssm-cache-dtype mamba-cache-mode mamba-block-size
    speculative-config compilation-config attention-config attention-backend moe-backend optimization-level
    spec-method spec-model spec-tokens performance-mode limit-mm-per-prompt mm-processor-kwargs
    mm-encoder-tp-mode rope-scaling worker-cls
"""

DIALECT = Dialect(
    names=frozenset((_HARMLESS + _SWITCHES + _LISTS + _OTHERS).split()),
    aliases={
        "device-memory-utilization": "gpu-memory-utilization",
        "-tp": "tensor-parallel-size",
        "-pp": "pipeline-parallel-size",
        "-dp": "data-parallel-size",
        "-dpl": "data-parallel-size-local",
        "-dpn": "data-parallel-rank",
        "-dpr": "data-parallel-start-rank",
        "-dpa": "data-parallel-address",
        "-dpp": "data-parallel-rpc-port",
        "-dpb": "data-parallel-backend",
        "-dph": "data-parallel-hybrid-lb",
        "-dpe": "data-parallel-external-lb",
        "-dcp": "decode-context-parallel-size",
        "-pcp": "prefill-context-parallel-size",
        "-ep": "enable-expert-parallel",
        "-n": "nnodes",
        "-r": "node-rank",
        "-q": "quantization",
        "-sc": "speculative-config",
        "-cc": "compilation-config",
        "-ac": "attention-config",
        "-asc": "api-server-count",
        "-O": "optimization-level",
    },
    switches=frozenset(_SWITCHES.split()),
    lists=frozenset(_LISTS.split()),
    harmless=frozenset(_HARMLESS.split()),
    fraction="gpu-memory-utilization",
    negated_in_files=frozenset(("enable-extensible-kv-cache",)),
)


def read_arguments(words: Sequence[str], read_file: ReadFile) -> EngineArgs:
    options = Options(words, DIALECT, read_file)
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
            or _needs_a_plain_cache(options.mapping("kv-transfer-config"))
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


def _needs_a_plain_cache(connector: object) -> bool:
    """Whether a KV connector, or one inside it, cannot use the cache of a vLLM that sizes itself."""
    if not isinstance(connector, dict):
        return False
    extra = connector.get("kv_connector_extra_config")
    extra = extra if isinstance(extra, dict) else {}
    maps_it = any("use_vmm_api" in name and value not in (False, "false", "False", 0) for name, value in extra.items())
    if extra.get("custom_mem_pool") or (connector.get("kv_connector") == "LMCacheMPConnector" and not maps_it):
        return True
    inner = extra.get("connectors")
    return isinstance(inner, list) and any(map(_needs_a_plain_cache, inner))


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
    count = config.get("num_speculative_tokens") or options.integer("spec-tokens")
    is_on = bool(config) or options.has("spec-method") or options.has("spec-model")
    return count if isinstance(count, int) and 0 < count < 1000 else int(is_on)
