"""The flags of `vllm serve`, across the releases since 0.9."""

from sidecar.engines.flags import Dialect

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
    performance-mode limit-mm-per-prompt mm-processor-kwargs mm-encoder-tp-mode rope-scaling worker-cls
"""

VLLM = Dialect(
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
)
