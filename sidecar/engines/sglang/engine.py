"""SGLang: its flags, and its fraction, which is one of free memory where vLLM's is one of the total."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from sidecar.core.launches import EngineArgs, Launch
from sidecar.core.plans import Finding, GpuPlan
from sidecar.core.units import GIB, MIB, size_text
from sidecar.engines.flags import Dialect, ReadFile
from sidecar.engines.options import MOST_RANKS, Options
from sidecar.engines.python_engine import PythonEngine
from sidecar.engines.sizing import Sizing

if TYPE_CHECKING:
    from sidecar.engines.log_facts import LogFormat
    from sidecar.engines.metrics import EngineReport

_UNBALANCED_BELOW = 0.9  # it aborts if one rank has less than this share of another's free memory
_BALANCE_CHECK = "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"  # spelled so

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

_DIALECT = Dialect(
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


class FreeShareSizing(Sizing):
    """A share of what is free on the tightest card."""

    def base(self, card: GpuPlan) -> int:
        return max(1, min(each.available for each in self.cards))

    def why_fine(self, value: float) -> str:
        return f"SGLang takes {value:g} of what is free, which leaves {self._room_text(value)}."


class Sglang(PythonEngine):
    name_parts = ("sglang",)
    serve_programs = ("sglang",)
    server_modules = ("sglang.launch_server",)
    official_image = "lmsysorg/sglang"
    default_port = 30000
    value_flag = "--mem-fraction-static"
    layer_partition_variable = "SGLANG_PP_LAYER_PARTITION"
    dialect = _DIALECT
    estimated_room = 2 * GIB  # its fraction leaves out activations and graphs, too
    budget_covers_activations = False
    must_hold_context = False  # it starts whatever the length, and refuses longer requests
    nccl_path_variable = "SGLANG_NCCL_SO_PATH"
    process_titles = {"worker": ("sglang::schedul",)}
    one_device_env = {"SGLANG_ONE_VISIBLE_DEVICE_PER_PROCESS": "1"}
    metric_names = ("sglang:max_total_num_tokens", "sglang:num_requests_total")
    sends_warm_up_requests = True

    def read_arguments(self, words: Sequence[str], read_file: ReadFile) -> EngineArgs:
        options = Options(words, _DIALECT, read_file)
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

    def default_value(self, launch: Launch, total: int) -> float:
        """What SGLang chooses for a card of `total` bytes. Some features make it reserve more."""
        args = launch.args
        chunk, few_ranks, many_ranks = next((row[1:] for row in _DEFAULTS if total < row[0] * GIB), _LARGEST_DEFAULTS)
        tp, written = args.tp or 1, args.memory_flags.get("cuda-graph-max-bs", "")
        graph_batch = int(written) if written.isdecimal() and len(written) < 9 else few_ranks if tp < 4 else many_ranks
        chunk = max(args.max_batched_tokens or chunk, 2048)
        reserved = (512 + 1.5 * chunk + 2 * graph_batch + 128 * tp * (args.pp or 1)) * MIB
        if total > 60 * GIB:
            reserved = max(reserved, 10 * GIB)
        return round(1 - reserved / total, 3) if reserved < total else 0.0

    def sizing(self, launch: Launch, cards: list[GpuPlan]) -> Sizing:
        return FreeShareSizing(cards)

    def takes_what_is_free(self, regime: object) -> bool:
        return True

    def findings(self, launch: Launch, cards: Sequence[GpuPlan]) -> list[Finding]:
        least, most = (pick(cards, key=lambda card: card.available) for pick in (min, max))
        is_checked = launch.env.get(_BALANCE_CHECK, "1").lower() not in ("0", "false", "no", "n")
        if not is_checked or least.available >= most.available * _UNBALANCED_BELOW:
            return []
        text = (
            f"SGLang will abort as unbalanced: GPU{least.index} has {size_text(least.available)} free and "
            f"GPU{most.index} {size_text(most.available)}. No fraction helps; free GPU{least.index}, or set "
            f"{_BALANCE_CHECK}=0."
        )
        return [Finding("unbalanced", "warning", text)]

    def _nccl_defaults(self, launch: Launch) -> dict[str, str]:
        return {"NCCL_CUMEM_ENABLE": "0", "NCCL_NVLS_ENABLE": "0"}

    def take_metric(self, report: "EngineReport", name: str, labels: Mapping[str, str], value: float) -> None:
        if name == "sglang:max_total_num_tokens":
            report.kv_tokens = int(value) or None
        else:
            report.requests = (report.requests or 0) + int(value)

    def log_format(self) -> "LogFormat":
        from sidecar.engines.sglang.log import FORMAT

        return FORMAT
