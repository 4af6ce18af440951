"""How vLLM treats memory and processes, by version and layout. The calls about NCCL answer for SGLang too."""

from sidecar.core.launches import Launch, Regime

EARLY_SNAPSHOT_VARIABLE = "VLLM_INIT_SNAPSHOT_BEFORE_NCCL"

_FIRST_RELEASES: tuple[tuple[tuple[int, ...], Regime], ...] = (
    ((0, 34), "D"),
    ((0, 27), "C3"),
    ((0, 20), "C2"),
    ((0, 11), "C1"),
    ((0, 9, 1), "B"),
    ((0, 2), "A"),  # a build made without tags calls itself 0.1.devN, which says nothing
)
_NCCL_TUNING = ("NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL", "NCCL_BUFFSIZE", "NCCL_MAX_NCHANNELS", "NCCL_NVLS_ENABLE")


def _release(version: str | None) -> tuple[int, ...]:
    """(0, 20, 2) for `v0.20.2rc1.dev9`; empty if it does not start with two numbers."""
    text = (version or "").strip().removeprefix("v")[:32]
    numbers = text[: len(text) - len(text.lstrip("0123456789."))].rstrip(".").split(".")
    return tuple(map(int, numbers[:3])) if len(numbers) > 1 and all(numbers) else ()


def regime_of_version(version: str | None) -> Regime | None:
    release = _release(version)
    return next((regime for first, regime in _FIRST_RELEASES if release >= first), None)


def _is_before(launch: Launch, release: tuple[int, ...]) -> bool:
    return (0, 2) <= _release(launch.installation.version if launch.installation else None) < release


def _sizing_regime(launch: Launch) -> Regime | None:
    if launch.engine != "vllm" or launch.installation is None:
        return None
    regime = launch.installation.regime
    return "C3" if regime == "D" and launch.args.fixed_sizing else regime


def _asks_for_early_snapshot(launch: Launch) -> bool:
    return launch.env.get(EARLY_SNAPSHOT_VARIABLE, "").strip().lower() in ("1", "true", "yes", "on")


def effective_regime(launch: Launch) -> Regime | None:
    """The rules that this launch will follow, given its flags and its environment."""
    regime = _sizing_regime(launch)
    early = launch.installation and launch.installation.reads_early_snapshot and _asks_for_early_snapshot(launch)
    return "B" if early and regime in ("C1", "C2", "C3") else regime


def default_utilization(launch: Launch) -> float | None:
    """The value that applies if none is written: None where vLLM sizes itself, the lower one if in doubt."""
    regime = _sizing_regime(launch)
    if regime == "D":
        return None
    return 0.92 if regime in ("C2", "C3") else 0.9


def communicators(launch: Launch) -> int:
    """NCCL communicators that each rank makes at the start: one for each of its groups that has other members."""
    args = launch.args
    tp, pp, dp = args.tp or 1, args.pp or 1, args.dp or 1
    if launch.engine != "vllm":
        return (tp > 1) + (pp > 1)
    experts = bool(launch.size and launch.size.mixture_of_experts) or _is_on(launch, "enable-expert-parallel")
    expert_group = tp * dp > 1 and (experts or _is_before(launch, (0, 14)))
    decode_group = args.memory_flags.get("decode-context-parallel-size", "1") != "1"
    return sum((tp > 1, pp > 1, dp > 1, decode_group, expert_group, expert_group and _is_on(launch, "enable-eplb")))


def _is_on(launch: Launch, flag: str) -> bool:
    return launch.args.memory_flags.get(flag) == "true"


def engine_nccl_env(launch: Launch) -> dict[str, str]:
    """The NCCL variables that the engine sets for itself, leaving out those that the launch sets."""
    defaults = {}
    if launch.engine == "sglang":
        defaults = {"NCCL_CUMEM_ENABLE": "0", "NCCL_NVLS_ENABLE": "0"}
    elif launch.engine == "vllm" and _is_before(launch, (0, 10, 2)):
        defaults = {"NCCL_CUMEM_ENABLE": "0"}
    return {name: value for name, value in defaults.items() if name not in launch.env}


def has_own_workers(launch: Launch) -> bool:
    """False when the engine core is the process that computes."""
    args = launch.args
    if args.executor is None:
        return (args.tp or 1) * (args.pp or 1) > 1
    return args.executor not in ("uni", "external_launcher")


def _unfamiliar_layout(launch: Launch) -> str | None:
    if launch.engine != "vllm":
        return "the guard is a vLLM plugin"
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


def can_pin(launch: Launch) -> str | None:
    """Why the guard cannot pin each worker to its GPU; None if it can."""
    if reason := _unfamiliar_layout(launch):
        return reason
    if not has_own_workers(launch):
        return "there are no worker processes to pin"
    return None


def can_release(launch: Launch) -> str | None:
    """Why the guard cannot release the contexts of the processes that do not compute; None if it can."""
    if reason := _unfamiliar_layout(launch):
        return reason
    if launch.args.kv_connector:
        return "a KV connector may use the GPU outside the workers"
    return None


def useless_settings(launch: Launch) -> list[str]:
    """A sentence for each setting that surely does nothing in this launch."""
    env, args, found = launch.env, launch.args, []
    if env.get("CUDA_DEVICE_MAX_CONNECTIONS") == "8" and launch.engine == "vllm":
        found.append("CUDA_DEVICE_MAX_CONNECTIONS=8 does nothing: 8 is CUDA's default.")
    if launch.engine != "vllm" or args.problem:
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
        found.append(f"{EARLY_SNAPSHOT_VARIABLE} frees no memory: it only moves NCCL's share into vLLM's budget.")
    elif EARLY_SNAPSHOT_VARIABLE in launch.env and not installation.reads_early_snapshot:
        found.append(
            f"{EARLY_SNAPSHOT_VARIABLE} frees no memory: this vLLM does not read it, unless a plugin patches that in."
            if installation.plugins
            else f"{EARLY_SNAPSHOT_VARIABLE} does nothing: this vLLM does not read it."
        )
    if launch.env.get("VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS") == "1" and installation.regime in ("C2", "C3"):
        found.append("VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS=1 does nothing: it is this vLLM's default.")
    return found
