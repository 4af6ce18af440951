"""How vLLM treats memory and processes, by release and layout."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from sidecar.core.launches import GUARD_PLUGIN, EngineArgs, Installation, Launch, Regime
from sidecar.core.plans import Finding, GpuPlan
from sidecar.core.readings import Gpu
from sidecar.core.records import LaunchRecord
from sidecar.core.units import GIB, size_text
from sidecar.engines.flags import ReadFile
from sidecar.engines.models.deployment import Range
from sidecar.engines.python_engine import PythonEngine
from sidecar.engines.sizing import Sizing
from sidecar.engines.vllm import code_scan, flags
from sidecar.engines.vllm.sizing import CheckedSizing, InclusiveSizing, SelfSizing
from sidecar.engines.vllm.versions import Release, release_of, release_of_version

if TYPE_CHECKING:
    from sidecar.engines.log_facts import LogFormat
    from sidecar.engines.metrics import EngineReport

_EARLY_SNAPSHOT = "VLLM_INIT_SNAPSHOT_BEFORE_NCCL"
_NCCL_TUNING = ("NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL", "NCCL_BUFFSIZE", "NCCL_MAX_NCHANNELS", "NCCL_NVLS_ENABLE")
_LEAST_MARGIN = GIB  # that a release which sizes itself leaves free
_MOST_REPACKED = 1.05  # weights in memory, against their estimate
_FEW_TOKENS, _FEW_SEQUENCES = 2048, 16


class Vllm(PythonEngine):
    name_parts = ("vllm",)
    serve_programs = ("vllm", "vllm.entrypoints.cli.main", "vllm.scripts")
    server_modules = ("vllm.entrypoints.openai.api_server", "vllm.entrypoints.launchers.api_server.entry")
    official_image = "vllm/vllm-openai"
    image_entrypoint = ("vllm", "serve")
    default_port = 8000
    value_flag = "--gpu-memory-utilization"
    value_abbreviations = ("--gpu-mem",)
    cache_flags = ("--kv-cache-memory-bytes", "--num-gpu-blocks-override")
    length_flag = "--max-model-len"
    longer_length_variable = "VLLM_ALLOW_LONG_MAX_MODEL_LEN"
    tp_flag = "--tensor-parallel-size"
    tp_spellings = (tp_flag, "--tensor-parallel", "-tp")
    sequences_flag = "--max-num-seqs"
    sleep_flag = "--enable-sleep-mode"
    variable_prefixes = ("VLLM_",)
    harmless_variables = ("VLLM_LOG", "VLLM_PORT", "VLLM_NO_USAGE")
    sized_flags = (
        *("max-model-len", "kv-cache-dtype", "max-num-batched-tokens", "max-num-seqs", "enforce-eager"),
        "language-model-only",
    )
    dialect = flags.DIALECT
    plugin_groups = ("vllm.general_plugins", "vllm.platform_plugins")
    code_scan = code_scan
    assumed_version = "0.33"
    layer_partition_variable = "VLLM_PP_LAYER_PARTITION"
    nccl_path_variable = "VLLM_NCCL_SO_PATH"
    process_titles = {
        "worker": ("vllm::worker", "vllmworker", "worker_tp", "worker_pp", "worker_dp", "ray::rayworker", "rayworker"),
        "engine_core": ("vllm::enginecor", "enginecore"),
        "api_server": ("vllm::apiserver", "apiserver"),
    }
    has_engine_core = True
    has_guard = True
    metric_names = ("vllm:cache_config_info", "vllm:engine_sleep_state", "vllm:request_success_total")
    logs_pids = True
    logs_start_memory = True

    def is_server_program(self, path: str) -> bool:
        return path.endswith(tuple(f"{module.replace('.', '/')}.py" for module in self.server_modules))

    def read_arguments(self, words: Sequence[str], read_file: ReadFile) -> EngineArgs:
        return flags.read_arguments(words, read_file)

    def installation_of_version(self, version: str) -> Installation:
        return Installation(version=version, regime=release_of_version(version).regime)

    def _installation(self, found: dict[str, Any], env: Mapping[str, str]) -> Installation:
        marked = found.get("regime")
        installation = super()._installation({**found, "regime": None if marked == "C" else marked}, env)
        numbered = release_of_version(installation.version).regime
        if marked == "C":  # the code showed the order of the snapshot, but not the default value
            installation.regime = "C1" if numbered in ("A", "B", "C1") else "C2"
        installation.regime = installation.regime or numbered
        allowed = env["VLLM_PLUGINS"].split(",") if "VLLM_PLUGINS" in env else installation.plugins
        installation.plugins = {
            name: version
            for name, version in sorted(installation.plugins.items())
            if name in allowed and name != GUARD_PLUGIN
        }
        return installation

    def _behaviour(self, installation: Installation | None, env: Mapping[str, str]) -> Release:
        release = release_of(installation)
        if not release.prefers_flashinfer or installation is None or installation.flashinfer is None:
            return release
        uses_it = installation.flashinfer and env.get("VLLM_USE_FLASHINFER_SAMPLER") != "0"
        sizes = release.logit_bytes
        return replace(release, logit_bytes=Range.around(sizes.low if uses_it else sizes.high))

    def regime(self, launch: Launch) -> Regime | None:
        if launch.installation is None:
            return None
        regime = launch.installation.regime
        if regime == "D" and launch.args.fixed_sizing:
            regime = "C3"
        is_early = launch.installation.reads_early_snapshot and _asks_for_early_snapshot(launch)
        return "B" if is_early and regime in ("C1", "C2", "C3") else regime

    def as_watched(self, launch: Launch, earlier: Sequence[LaunchRecord]) -> Launch:
        """Self-sizing can be off for reasons that no flag shows. Only then does vLLM refuse a start."""
        said = (False if each.seen.cause == "refused" else each.seen.sizes_itself for each in earlier)
        if self.regime(launch) == "D" and next((each for each in said if each is not None), True) is False:
            return replace(launch, args=replace(launch.args, fixed_sizing=True))
        return launch

    def default_value(self, launch: Launch, total: int) -> float | None:
        return None if self.regime(launch) == "D" else release_of(launch.installation).default_value

    def sizing(self, launch: Launch, cards: list[GpuPlan]) -> Sizing:
        regime = self.regime(launch)
        if regime == "A":
            return InclusiveSizing(cards)
        if launch.args.memory_flags.get("load-format") == "ipc_cache":
            cards = [replace(card, preloaded=_preloaded(launch, card)) for card in cards]
        is_charged = release_of(launch.installation).charges_outside_weights
        if regime == "D":
            peak = launch.size.activations if launch.size else 0
            return SelfSizing(cards, margin=max(_LEAST_MARGIN, peak * 3 // 4), charges_preloaded=is_charged)
        return CheckedSizing(cards, charges_preloaded=is_charged)

    def takes_what_is_free(self, regime: Regime | None) -> bool:
        return regime == "D"

    def findings(self, launch: Launch, cards: Sequence[GpuPlan]) -> list[Finding]:
        found = [Finding("does_nothing", "advice", text) for text in _useless_settings(launch)]
        if card := next((card for card in cards if card.preloaded), None):
            text = f"{size_text(card.preloaded)} on GPU{card.index} is taken to be its weights, held by `vllm preload`."
            found.append(Finding("preloaded", "info", text))
        layers = [stage.layers for stage in launch.size.stages] if launch.size else []
        written = launch.env.get(self.layer_partition_variable or "", "").replace(" ", "")
        if layers and written and written != ",".join(map(str, layers)):
            text = (
                f"vLLM will refuse {self.layer_partition_variable}={written}: it takes {len(layers)} numbers that sum "
                f"to {sum(layers)}. The figures here are for the default partition."
            )
            found.append(Finding("bad_partition", "warning", text))
        return found

    def savings(self, launch: Launch, cards: Sequence[Gpu]) -> list[list[str]]:
        args, found = launch.args, [["--enforce-eager"]]
        if args.kv_dtype in (None, "auto") and all((gpu.capability or (8, 0)) >= (8, 0) for gpu in cards):
            found.append(["--kv-cache-dtype", "fp8"])
        tokens = max(_FEW_TOKENS, args.max_seqs or 0, launch.size.least_batch if launch.size else 0)
        if (args.max_batched_tokens or tokens + 1) > tokens:
            found.append(["--max-num-batched-tokens", str(tokens)])
        if (args.max_seqs or _FEW_SEQUENCES + 1) > _FEW_SEQUENCES:
            found.append(["--max-num-seqs", str(_FEW_SEQUENCES)])
        if launch.size and not launch.size.uses_encoders:
            return found
        if release_of(launch.installation).since >= (0, 20):
            return [*found, ["--language-model-only"]]
        return [*found, ["--limit-mm-per-prompt", '{"image":0,"video":0}']]

    def nccl_before_snapshot(self, launch: Launch) -> bool:
        return self.regime(launch) not in ("A", "B")

    def cublas_before_snapshot(self, launch: Launch) -> bool:
        return release_of(launch.installation).starts_cublas_first

    def communicators(self, launch: Launch) -> int:
        args = launch.args
        tp, pp, dp = args.tp or 1, args.pp or 1, args.dp or 1
        experts = bool(launch.size and launch.size.mixture_of_experts) or _is_on(launch, "enable-expert-parallel")
        expert_group = tp * dp > 1 and (experts or release_of(launch.installation).always_groups_experts)
        decode_group = args.memory_flags.get("decode-context-parallel-size", "1") != "1"
        return sum((tp > 1, pp > 1, dp > 1, decode_group, expert_group, expert_group and _is_on(launch, "enable-eplb")))

    def _nccl_defaults(self, launch: Launch) -> dict[str, str]:
        return {"NCCL_CUMEM_ENABLE": "0"} if release_of(launch.installation).disables_cumem else {}

    def unreleased_servers(self, launch: Launch) -> int:
        """The guard releases a process as it starts an engine child. Of several API servers, none starts one."""
        written = launch.args.memory_flags.get("api-server-count", "")
        count = int(written[:4]) if written.isdecimal() else launch.args.dp or 1
        return count if count > 1 else 0

    def pin_obstacle(self, launch: Launch) -> str | None:
        if reason := _unfamiliar_layout(launch):
            return reason
        return None if self.has_own_workers(launch) else "there are no worker processes to pin"

    def release_obstacle(self, launch: Launch) -> str | None:
        if reason := _unfamiliar_layout(launch):
            return reason
        return "a KV connector may use the GPU outside the workers" if launch.args.kv_connector else None

    def take_metric(self, report: "EngineReport", name: str, labels: Mapping[str, str], value: float) -> None:
        if name == "vllm:cache_config_info":
            fraction = _positive(labels.get("gpu_memory_utilization"))
            report.utilization = fraction if fraction and fraction <= 1 else None
            report.kv_tokens = _kv_tokens(labels)
        elif name == "vllm:request_success_total":
            report.requests = (report.requests or 0) + int(value)
        elif labels.get("sleep_state") == "awake":
            report.asleep = bool(report.asleep) or value == 0

    def log_format(self) -> "LogFormat":
        from sidecar.engines.vllm.log import FORMAT

        return FORMAT


def _preloaded(launch: Launch, card: GpuPlan) -> int:
    """`vllm preload` sets no title, so it is taken to be the untitled Python that is nearest the weights in size."""
    held = [
        holder.bytes - card.overhead.bytes  # it has a CUDA context of its own
        for holder in card.holders
        if holder.bytes and holder.kind not in ("desktop", "leaving")
        if holder.pid is None or holder.name.startswith(("python", "vllm"))
    ]
    if launch.size is None:
        return max([0, *held])
    weights = launch.size.weights
    nearest = min((size for size in held if size >= weights / 2), key=lambda size: abs(size - weights), default=0)
    return nearest if nearest <= weights * _MOST_REPACKED else weights


def _asks_for_early_snapshot(launch: Launch) -> bool:
    return launch.env.get(_EARLY_SNAPSHOT, "").strip().lower() in ("1", "true", "yes", "on")


def _is_on(launch: Launch, flag: str) -> bool:
    return launch.args.memory_flags.get(flag) == "true"


def _unfamiliar_layout(launch: Launch) -> str | None:
    if launch.args.executor not in (None, "mp", "uni"):
        return f"the {launch.args.executor} executor places the workers itself"
    if launch.args.multi_host:
        return "the launch may span several hosts"
    if (launch.args.dp or 1) > 1:
        return "with data parallelism a worker's name does not tell its GPU"
    if launch.args.device_ids is not None:
        return "--device-ids chooses the workers' GPUs"
    if launch.env.get("VLLM_WORKER_MULTIPROC_METHOD", "spawn") != "spawn":
        return "VLLM_WORKER_MULTIPROC_METHOD is not spawn, and forked processes load no plugins"
    return None


def _useless_settings(launch: Launch) -> list[str]:
    """A sentence for each setting that surely does nothing in this launch."""
    env, args, found = launch.env, launch.args, []
    if env.get("CUDA_DEVICE_MAX_CONNECTIONS") == "8":
        found.append("CUDA_DEVICE_MAX_CONNECTIONS=8 does nothing: 8 is CUDA's default.")
    if args.problem:
        return found
    if "config" in args.memory_flags:
        found.append("vLLM does not load the file in --config=FILE. Write it as two words: --config FILE.")
    # Only a command that was read in full shows that there is a single rank.
    if launch.takes_value and args.model and args.ranks == 1 and not args.multi_host and not args.kv_connector:
        found += [f"{name} does nothing for a model on one GPU." for name in _NCCL_TUNING if name in env]
    return found + _useless_for_installation(launch)


def _useless_for_installation(launch: Launch) -> list[str]:
    installation, found = launch.installation, []
    # Its files were read only if it has an interpreter, and a plugin may patch them as it loads.
    if installation is None or installation.interpreter is None:
        return []
    if _asks_for_early_snapshot(launch) and installation.reads_early_snapshot:
        found.append(f"{_EARLY_SNAPSHOT} frees no memory: it only moves NCCL's share into vLLM's budget.")
    elif _EARLY_SNAPSHOT in launch.env and not installation.reads_early_snapshot:
        found.append(
            f"{_EARLY_SNAPSHOT} frees no memory: this vLLM does not read it, unless a plugin patches that in."
            if installation.plugins
            else f"{_EARLY_SNAPSHOT} does nothing: this vLLM does not read it."
        )
    if launch.env.get("VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS") == "1" and installation.regime in ("C2", "C3"):
        found.append("VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS=1 does nothing: it is this vLLM's default.")
    return found


def _positive(label: str | None) -> float | None:
    try:
        number = float(label or "")
    except ValueError:
        return None
    return number if math.isfinite(number) and 0 < number < 2**31 else None


def _kv_tokens(labels: Mapping[str, str]) -> int | None:
    if stated := _positive(labels.get("kv_cache_size_tokens")):
        return int(stated)
    if _positive(labels.get("mamba_block_size")):
        return None  # a hybrid model's blocks are shared among groups of layers, so the product would be too high
    return int((_positive(labels.get("num_gpu_blocks")) or 0) * (_positive(labels.get("block_size")) or 0)) or None
