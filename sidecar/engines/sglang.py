"""SGLang: its command line, and its fraction, which is one of free memory where vLLM's is one of the total."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from sidecar.core.launches import EngineArgs
from sidecar.core.units import GIB, MIB
from sidecar.engines.flags import Dialect, ReadFile
from sidecar.engines.options import MOST_RANKS, Options

UNBALANCED_BELOW = 0.9  # it aborts if one rank has less than this share of another's free memory
BALANCE_CHECK_VARIABLE = "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"  # spelled so
ONE_DEVICE_VARIABLE = "SGLANG_ONE_VISIBLE_DEVICE_PER_PROCESS"

# By card, up to so many GiB: the default prefill chunk, and the largest graph batch below and from tp=4.
_DEFAULTS = ((20, 2048, 8, 8), (35, 2048, 24, 80), (60, 4096, 32, 160), (160, 8192, 256, 512))
_LARGEST_DEFAULTS = (16384, 512, 512)

_HARMLESS = """
    host port nccl-port dist-init-addr dist-timeout served-model-name api-key admin-api-key download-dir random-seed
    trust-remote-code tokenizer-path tokenizer-mode chat-template tool-call-parser reasoning-parser sampling-defaults
    log-level log-requests enable-metrics enable-cache-report watchdog-timeout schedule-policy stream-interval
    sleep-on-idle skip-server-warmup
"""
_SWITCHES = """
    trust-remote-code log-requests sleep-on-idle skip-server-warmup is-embedding allow-auto-truncate
    skip-tokenizer-init disable-cuda-graph enable-dp-attention enable-memory-saver
"""
_OTHERS = """
    model revision config dtype quantization load-format device context-length mem-fraction-static kv-cache-dtype
    tp-size pp-size dp-size ep-size nnodes node-rank base-gpu-id gpu-id-step chunked-prefill-size max-prefill-tokens
    max-running-requests max-total-tokens cuda-graph-max-bs cuda-graph-bs cpu-offload-gb attention-backend
    speculative-algorithm speculative-num-steps speculative-num-draft-tokens disaggregation-mode
"""

SGLANG = Dialect(
    names=frozenset((_HARMLESS + _SWITCHES + _OTHERS).split()),
    aliases={
        "model-path": "model",
        "tensor-parallel-size": "tp-size",
        "pipeline-parallel-size": "pp-size",
        "data-parallel-size": "dp-size",
        "expert-parallel-size": "ep-size",
        "nccl-init-addr": "dist-init-addr",
    },
    switches=frozenset(_SWITCHES.split()),
    lists=frozenset(("cuda-graph-bs", "lora-paths", "lora-target-modules")),
    harmless=frozenset(_HARMLESS.split()),
    fraction="mem-fraction-static",
)


def read_sglang_arguments(words: Sequence[str], read_file: ReadFile) -> EngineArgs:
    options = Options(words, SGLANG, read_file)
    replicas = options.integer("dp-size", most=MOST_RANKS)
    args = replace(
        options.common_arguments(),
        tp=options.integer("tp-size", most=MOST_RANKS),
        pp=options.integer("pp-size", most=MOST_RANKS),
        dp=None if options.switch("enable-dp-attention") else replicas,  # then the replicas share the tp ranks
        max_model_len=options.integer("context-length"),
        max_batched_tokens=max(options.integer("chunked-prefill-size", least=-1) or 0, 0) or None,
        max_seqs=options.integer("max-running-requests"),
        speculative_tokens=options.integer("speculative-num-steps", least=0) or 0,
        eager=bool(options.switch("disable-cuda-graph")),
        sleep_mode=bool(options.switch("enable-memory-saver")),
        kv_connector=options.text("disaggregation-mode") not in (None, "null"),
        multi_host=(options.integer("nnodes") or 1) > 1,
    )
    first = options.integer("base-gpu-id", least=0, most=MOST_RANKS) or 0
    step = options.integer("gpu-id-step", most=MOST_RANKS) or 1
    if (first, step) != (0, 1):
        args.device_ids = [first + rank * step for rank in range(min(args.ranks, MOST_RANKS))]
    options.integer("cuda-graph-max-bs", least=0)
    args.memory_flags, args.problem = options.memory_flags(), options.problem
    return args


def default_fraction(args: EngineArgs, total: int) -> float:
    """What SGLang chooses for a card of `total` bytes. Some features make it reserve more."""
    chunk, few_ranks, many_ranks = next((row[1:] for row in _DEFAULTS if total < row[0] * GIB), _LARGEST_DEFAULTS)
    tp, written = args.tp or 1, args.memory_flags.get("cuda-graph-max-bs", "")
    graph_batch = int(written) if written.isdecimal() and len(written) < 9 else few_ranks if tp < 4 else many_ranks
    chunk = max(args.max_batched_tokens or chunk, 2048)
    reserved = (512 + 1.5 * chunk + 2 * graph_batch + 128 * tp * (args.pp or 1)) * MIB
    if total > 60 * GIB:
        reserved = max(reserved, 10 * GIB)
    return round(1 - reserved / total, 3) if reserved < total else 0.0


def balance_check_is_on(env: Mapping[str, str]) -> bool:
    return env.get(BALANCE_CHECK_VARIABLE, "1").lower() not in ("0", "false", "no", "n")
