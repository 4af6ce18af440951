"""SGLang: its flags, and its fraction, which is one of free memory where vLLM's is one of the total."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from sidecar.core.launches import EngineArgs, Launch
from sidecar.core.plans import Finding, GpuPlan
from sidecar.core.readings import Gpu
from sidecar.core.records import LaunchRecord
from sidecar.core.units import GIB, MIB, size_text
from sidecar.engines.flags import Dialect, ReadFile
from sidecar.engines.options import MOST_RANKS, Options
from sidecar.engines.python_engine import PythonEngine, version_numbers
from sidecar.engines.sizing import Sizing, round_down

if TYPE_CHECKING:
    from sidecar.engines.log_facts import LogFormat
    from sidecar.engines.metrics import EngineReport

_UNBALANCED_BELOW = 0.9  # it aborts if one rank has less than this share of another's free memory
_BALANCE_CHECK = "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"  # spelled so

_DRIVER_RESERVE = 450 * MIB  # it reads nvidia-smi's total, which is about this much above CUDA's
_MLA_PREFILL_GRAPHS = 1536  # MiB
_PREFILL_GRAPH_STEPS = ((4, 32), (16, 256), (32, 512), (64, 1024), (256, 4096), (512, 2**20))  # a step, and up to
_USUAL_VISION_WORK = 24 * 1024**2  # layers x width squared

_Defaults = tuple[int, int, int]  # the prefill chunk, and the largest graph batch below tp=4 and from there


class _Release(NamedTuple):
    """The defaults that have changed. Between the releases that were read, the row that reserves more applies."""

    since: tuple[int, ...]
    below_35_gib: _Defaults
    below_60_gib: _Defaults
    has_prefill_graphs: bool = True
    reserves_for_drafts: bool = False
    graphs_every_request: bool = False  # --max-running-requests sets the largest graph batch

    def defaults(self, total: int) -> _Defaults:
        rows = ((20, (2048, 8, 8)), (35, self.below_35_gib), (60, self.below_60_gib), (160, (8192, 256, 512)))
        return next((row for below, row in rows if total < below * GIB), (16384, 512, 512))


_RELEASES = (
    _Release((0, 1), (2048, 24, 80), (4096, 32, 160), has_prefill_graphs=False, reserves_for_drafts=True),
    _Release((0, 5, 10), (2048, 24, 80), (4096, 32, 160), reserves_for_drafts=True),
    _Release((0, 5, 18), (2048, 24, 80), (4096, 32, 160)),
    _Release((0, 5, 19), (4096, 48, 160), (4096, 32, 160)),
    _Release((0, 5, 22), (4096, 128, 160), (4096, 128, 160), graphs_every_request=True),
)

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
    max-running-requests max-total-tokens cuda-graph-max-bs cuda-graph-max-bs-decode cuda-graph-bs cpu-offload-gb
    attention-backend speculative-algorithm speculative-num-steps speculative-num-draft-tokens disaggregation-mode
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
    length_flag = "--context-length"
    longer_length_variable = "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"
    tp_flag = "--tp-size"
    tp_spellings = (tp_flag, "--tp")
    sequences_flag = "--max-running-requests"
    variable_prefixes = ("SGLANG_", "SGL_")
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
        """An unknown version counts as the newest, whose value is the lowest, so that no change raises it."""
        numbers = version_numbers(launch.installation.version if launch.installation else None)
        release = next((each for each in reversed(_RELEASES) if numbers >= each.since), _RELEASES[-1])
        total += _DRIVER_RESERVE
        reserved = max(_reserved_mib(launch, release, total) * MIB, 10 * GIB if total > 60 * GIB else 0)
        flags = launch.args.memory_flags
        if release.reserves_for_drafts and (drafting := flags.get("speculative-algorithm")):
            reserved += {"STANDALONE": 6 * GIB, "NGRAM": 0}.get(drafting, 2 * GIB)
        reserved += 2 * GIB * (flags.get("moe-a2a-backend") == "deepep")
        value = max(0.0, round(1 - reserved / total, 3))
        is_text_only = "true" in (flags.get("language-only"), flags.get("language-model-only"))
        if launch.size and launch.size.vision_work and not is_text_only:
            larger_by = launch.size.vision_work / _USUAL_VISION_WORK - 1
            return round_down(value * 0.95 * max(0.8, min(1.05, 1 - larger_by / 10)))
        return value

    def as_watched(self, launch: Launch, earlier: Sequence[LaunchRecord]) -> Launch:
        """Some models have defaults of their own, which only the log shows."""
        untouched = (each.seen for each in earlier if each.plan and each.plan.changes.utilization is None)
        value = launch.args.utilization or next((seen.utilization for seen in untouched if seen.utilization), None)
        return replace(launch, args=replace(launch.args, utilization=value))

    def sizing(self, launch: Launch, cards: list[GpuPlan]) -> Sizing:
        return FreeShareSizing(cards)

    def takes_what_is_free(self, regime: object) -> bool:
        return True

    def savings(self, launch: Launch, cards: Sequence[Gpu]) -> list[list[str]]:
        return [["--kv-cache-dtype", "fp8_e5m2"]] if launch.args.kv_dtype in (None, "auto") else []

    def findings(self, launch: Launch, cards: Sequence[GpuPlan]) -> list[Finding]:
        least, most = (pick(cards, key=lambda card: card.available) for pick in (min, max))
        is_checked = launch.env.get(_BALANCE_CHECK, "1").lower() not in ("0", "false", "no", "n")
        if not is_checked or least.available >= most.available * _UNBALANCED_BELOW:
            return []
        text = (
            f"SGLang will abort as unbalanced: GPU{least.index} has {size_text(least.available)} free and "
            f"GPU{most.index} {size_text(most.available)}. No value helps; free GPU{least.index}, or set "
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


def _reserved_mib(launch: Launch, release: _Release, total: int) -> float:
    """What it keeps for activations and CUDA graphs."""
    args, flags = launch.args, launch.args.memory_flags
    chunk, few_ranks, many_ranks = release.defaults(total)
    tp, chunk = args.tp or 1, args.max_batched_tokens or chunk
    written = flags.get("cuda-graph-max-bs-decode") or flags.get("cuda-graph-max-bs", "")
    batch = (release.graphs_every_request and args.max_seqs) or (few_ranks if tp < 4 else many_ranks)
    batch = int(written) if written.isdecimal() and len(written) < 9 else batch
    is_chunked = flags.get("chunked-prefill-size") != "-1"
    reserved = 512 + 1.5 * (max(chunk, 2048) if is_chunked else 16384) + 128 * tp * (args.pp or 1)
    if flags.get("enable-dp-attention") == "true" and (replicas := flags.get("dp-size", "")).isdecimal():
        reserved += batch * min(int(replicas[:9]), MOST_RANKS) * (4.5 if batch > 300 else 3)
    if not release.has_prefill_graphs:
        return reserved + 2 * batch
    if args.eager:
        return reserved
    return reserved + 2 * batch + (_MLA_PREFILL_GRAPHS if launch.size and launch.size.latent else 8 * _graphs(chunk))


def _graphs(chunk: int) -> int:
    """How many prefill graphs it captures."""
    count, start = 0, 0
    for step, end in _PREFILL_GRAPH_STEPS:
        count, start = count + max(0, min(chunk, end) - start) // step, end
    return count
