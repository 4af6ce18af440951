"""A vLLM plugin that removes stray CUDA contexts, and lowers `gpu_memory_utilization` from inside the engine.

    SIDECAR_GUARD=pin         each worker selects its own GPU before other plugins run
    SIDECAR_GUARD=full        the API server and the engine core also drop a context that holds nothing
    SIDECAR_GUARD=off         nothing is done, whatever the other variables say
    SIDECAR_GUARD_RESCUE_MIB  a start that vLLM would refuse goes on with what is free, less this much
    SIDECAR_GUARD_LEAST_MIB   unless that leaves less than this
    SIDECAR_GUARD_CAP         a higher value is lowered to this one
    SIDECAR_GUARD_CAP_FOR     but only in an engine whose report has this stamp
    SIDECAR_GUARD_FILE        a JSON file that holds those variables, for a container that is reused

This file runs inside the user's vLLM: standard library only, Python 3.9 or later. It acts at import, because vLLM
imports every plugin before it calls any. No error in it may stop the engine. `engines/vllm/log.py` reads its lines.
"""

from __future__ import annotations

import ctypes
import functools
import json
import multiprocessing
import os
import re
import sys
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module, metadata
from multiprocessing.process import BaseProcess
from typing import Any

_WORKER = re.compile(r"VllmWorker-(\d+)")
_ENGINE_CORE = re.compile(r"EngineCore(_(DP)?\d+)?")
_GPU_WORDS = re.compile(r"cuda|gpu|nvdec|nvvideo|nvjpeg|deepstream", re.IGNORECASE)
_WORKER_BASES = ("vllm.v1.worker.worker_base", "vllm.worker.worker_base")  # the second up to 0.11
_MIB, _GIB = 2**20, 2**30
_DEFAULT_VALUE = 0.92  # from 0.34, what an unset value becomes if self-sizing is switched off
# Only these are reported: the rest of the configuration holds a token, and so may the environment.
_REPORTED_FLAGS = """
    tensor_parallel_size pipeline_parallel_size data_parallel_size data_parallel_size_local data_parallel_backend
    decode_context_parallel_size nnodes distributed_executor_backend device_ids revision download_dir runner convert
    dtype quantization kv_cache_dtype kv_cache_memory_bytes num_gpu_blocks_override cpu_offload_gb max_num_seqs
    max_num_batched_tokens enforce_eager enable_sleep_mode enable_expert_parallel enable_lora language_model_only
    max_loras max_lora_rank max_cudagraph_capture_size mamba_cache_dtype mamba_ssm_cache_dtype skip_mm_profiling
    limit_mm_per_prompt disable_hybrid_kv_cache_manager spec_method spec_model
"""
_REPORTED_IF_OFF = ("enable_chunked_prefill", "enable_prefix_caching", "async_scheduling")
_REPORTED_ENV = """
    CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER HF_HOME HF_HUB_CACHE VLLM_PP_LAYER_PARTITION VLLM_ENABLE_STARTUP_PLAN
    ENABLE_KVCACHED KVCACHED_AUTOPATCH
"""


def register() -> None:
    """The entry point. The work was done at import."""


def _say(text: str) -> None:
    with suppress(Exception):
        sys.stderr.write(f"sidecar guard: {multiprocessing.current_process().name} {text}\n")
        sys.stderr.flush()


def _attempt(action: Callable[..., str | None], *arguments: object) -> None:
    """Runs the action, and logs its outcome, if it has one, in one line."""
    try:
        outcome = action(*arguments)
    except Exception as error:
        outcome = f"gave up, and the engine goes on: {error!r}"
    if outcome:
        _say(outcome)


# Stray contexts


def _arguments_of(process: BaseProcess) -> dict[str, Any]:
    """vLLM passes each child its whole configuration, which a plugin can get nowhere else this early."""
    return getattr(process, "_kwargs", None) or {}


def _doubt_about_layout(config: Any) -> str | None:
    """Why the engine's processes might not be the ones that the guard knows."""
    if config is None:
        return "vLLM's configuration cannot be seen"
    parallel = config.parallel_config
    if config.device_config.device_type != "cuda":
        return "the device is not a CUDA GPU"
    if getattr(parallel, "nnodes", 1) != 1:
        return "the launch spans several nodes"
    if (
        parallel.distributed_executor_backend not in ("mp", "uni")
        or getattr(parallel, "data_parallel_backend", "") == "ray"
    ):
        return "the executor is not vLLM's own multiprocessing one"
    return None


def _doubt_about_index(rank: int, arguments: dict[str, Any]) -> str | None:
    """Why a worker's rank might not be its device index."""
    parallel = arguments["vllm_config"].parallel_config
    replica = [getattr(parallel, name, 0) for name in ("data_parallel_index", "data_parallel_rank_local")]
    if parallel.data_parallel_size != 1 or any(replica):  # the replicas of a dense model each see a size of 1
        return "the launch is data parallel"
    if getattr(parallel, "assigned_physical_gpu_ids", None) is not None:
        return "--device-ids chooses the GPUs"
    if arguments.get("local_rank") != rank:
        return "its local rank is not its rank"
    return None


def _active_contexts() -> list[int]:
    """The devices on which this process has a context. torch cannot tell: a bare stream leaves it uninitialised."""
    driver = ctypes.CDLL("libcuda.so.1")
    count, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    if driver.cuDeviceGetCount(ctypes.byref(count)):  # nothing has started CUDA
        return []
    return [
        device
        for device in range(count.value)
        if not driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active)) and active.value
    ]


def _earlier_plugins() -> list[str]:
    found: Any = metadata.entry_points()
    group = "vllm.general_plugins"
    plugins = found.select(group=group) if hasattr(found, "select") else found.get(group, ())
    return sorted(
        plugin.name
        for plugin in plugins
        if plugin.module in sys.modules and plugin.module.partition(".")[0] not in (__name__, "vllm")
    )


def _place_in_line() -> str:
    """For the log alone: what the pin came too late for."""
    with suppress(Exception):
        if contexts := _active_contexts():
            return f"after a context was made on {_devices(contexts)}"
        earlier = _earlier_plugins()
        return f"after the import of {', '.join(earlier)}" if earlier else "before any other plugin"
    return "at import"


def _devices(indexes: list[int]) -> str:
    return f"device {', '.join(map(str, indexes))}"


def _pin(rank: int) -> str:
    arguments = _arguments_of(multiprocessing.current_process())
    if doubt := _doubt_about_layout(arguments.get("vllm_config")) or _doubt_about_index(rank, arguments):
        return f"not pinned: {doubt}"
    place = _place_in_line()
    cuda = import_module("torch").cuda
    if rank >= (count := cuda.device_count()):
        return f"not pinned ({place}): there is no device {rank} among the {count} visible"
    cuda.set_device(rank)  # this starts torch's CUDA state, so a later bare `Stream()` follows it
    if (current := cuda.current_device()) != rank:
        return f"not pinned: torch stayed on device {current}"
    return f"pinned to device {rank} {place}"


def _doubt_about_release(child: BaseProcess) -> str | None:
    config: Any = _arguments_of(child).get("vllm_config")
    if doubt := _doubt_about_layout(config):
        return doubt
    if (getattr(child, "_start_method", None) or multiprocessing.get_start_method(allow_none=True)) != "spawn":
        return "its child is forked, and shares its CUDA state"
    if config.kv_transfer_config is not None or getattr(config, "ec_transfer_config", None) is not None:
        return "a KV connector may use the GPU here"
    media = getattr(config.model_config, "multimodal_config", None)
    if getattr(media, "mm_tensor_ipc", None) == "torch_shm":
        return "tensors on the GPU may pass through it"
    if _ENGINE_CORE.fullmatch(multiprocessing.current_process().name):
        return None
    if not _is_api_server():
        return "it is not vLLM's API server, and may go on to compute"
    options = [getattr(media, name, None) for name in ("mm_processor_kwargs", "media_io_kwargs")]
    if getattr(config.model_config, "io_processor_plugin", None) or _GPU_WORDS.search(
        f"{options} {os.environ.get('VLLM_VIDEO_LOADER_BACKEND')}"
    ):
        return "it may prepare inputs on the GPU"
    return None


def _is_api_server() -> bool:
    module = getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", "")
    return module.startswith("vllm.entrypoints.") or (os.path.basename(sys.argv[0]) == "vllm" and "serve" in sys.argv)


def _holds_pinned_memory(cuda: Any) -> bool:
    """Page-locked host memory belongs to a context too, and would go with it."""
    statistics = cuda.host_memory_stats() if hasattr(cuda, "host_memory_stats") else {}
    return any(statistics.get(f"{kind}_bytes.current") for kind in ("allocated", "reserved"))


def _release(child: BaseProcess) -> str:
    if not (contexts := _active_contexts()):
        return "has no context to release"
    if doubt := _doubt_about_release(child):
        return f"kept its context on {_devices(contexts)}: {doubt}"
    cuda = import_module("torch").cuda
    if any(map(cuda.memory_reserved, contexts)) or _holds_pinned_memory(cuda):
        return f"kept its context on {_devices(contexts)}: it holds memory"
    driver = ctypes.CDLL("libcuda.so.1")
    for device in contexts:
        if code := driver.cuDevicePrimaryCtxReset_v2(device):
            return f"kept its context on device {device}: CUDA answered with error {code}"
    return f"released its empty context on {_devices(contexts)}"


def _release_before_children() -> None:
    """By then every plugin has run. A process that computes starts no such child, and so is never touched."""
    start = BaseProcess.start
    done: set[int] = set()

    @functools.wraps(start)
    def release_and_start(child: BaseProcess) -> None:
        name = str(child.name)
        if os.getpid() not in done and (_WORKER.fullmatch(name) or _ENGINE_CORE.fullmatch(name)):
            done.add(os.getpid())
            _attempt(_release, child)
        start(child)

    BaseProcess.start = release_and_start  # type: ignore[method-assign,assignment]


# The report and the cap, where the configuration is made


def _value_of(cache: Any) -> float:
    """From 0.34 the field may be None, which stands for 1 or for 0.92."""
    return float(getattr(cache, "resolved_gpu_memory_utilization", cache.gpu_memory_utilization))


def _flags_of(args: Any, config: Any) -> list[str]:
    speculation = getattr(args, "speculative_config", None) or {}
    values = {
        "max_model_len": "auto" if args.max_model_len == -1 else config.model_config.max_model_len,
        **{name: value for name in _REPORTED_FLAGS.split() if (value := getattr(args, name, None)) != "auto"},
        **{f"no_{name}": getattr(args, name, None) is False for name in _REPORTED_IF_OFF},
        "no_enable_extensible_kv_cache": getattr(config.cache_config, "enable_extensible_kv_cache", None) is False,
        "spec_tokens": getattr(getattr(config, "speculative_config", None), "num_speculative_tokens", None),
        **{f"spec_{name}": speculation[name] for name in ("method", "model") if name in speculation},
    }
    flags = []
    for name, value in values.items():
        flag = "--" + name.replace("_", "-")
        if value and isinstance(value, (list, dict)):
            flags.append(f"{flag}={json.dumps(value, default=lambda _: None)}")
        elif value and isinstance(value, (str, int, float)):
            flags.append(flag if value is True else f"{flag}={value}")
    return flags


def _weights_of(model: Any) -> str:
    """Tells other weights under the same name: the size of a folder's, or the commit of a hub's."""
    if not os.path.isdir(model.model):
        return str(getattr(getattr(model, "hf_config", None), "_commit_hash", None) or "")
    names = [name for name in os.listdir(model.model) if name.endswith((".safetensors", ".bin", ".gguf"))]
    paths = (os.path.join(model.model, name) for name in names)
    return str(sum(os.path.getsize(path) for path in paths if os.path.isfile(path)))


def _report(args: Any, config: Any) -> dict[str, Any]:
    """What the engine was asked to do. The stamp leaves out the value, which a script may work out anew each time."""
    model, cache = str(config.model_config.model), config.cache_config
    report = {
        "version": getattr(sys.modules["vllm"], "__version__", None),
        "model": os.path.abspath(model) if os.path.exists(model) else model,
        "weights": _weights_of(config.model_config),
        "flags": _flags_of(args, config),
        "env": {name: os.environ[name] for name in _REPORTED_ENV.split() if name in os.environ},
    }
    return {**report, "value": cache.gpu_memory_utilization, "stamp": f"{zlib.crc32(json.dumps(report).encode()):08x}"}


def _report_and_cap(args: Any, config: Any, settings: Mapping[str, str]) -> str | None:
    report, cache = _report(args, config), config.cache_config
    _say(f"found {json.dumps(report)}")
    if not settings.get("SIDECAR_GUARD_CAP"):
        return None
    before, cap = _value_of(cache), float(settings["SIDECAR_GUARD_CAP"])
    if settings.get("SIDECAR_GUARD_CAP_FOR") not in (None, "", report["stamp"]):
        return f"not capped: {cap:g} was planned for another model, or for other flags"
    if not 0 < cap < before:
        return f"not capped: {cap:g} would not lower {before:g}"
    is_unset = cache.gpu_memory_utilization is None
    if is_unset and cap > _DEFAULT_VALUE:
        return f"not capped: {cap:g} would raise the value if vLLM stops sizing itself and takes {_DEFAULT_VALUE:g}"
    if getattr(cache, "kv_cache_memory_bytes", None) or getattr(cache, "num_gpu_blocks_override", None):
        return "not capped: its KV cache has a fixed size"
    if os.environ.get("VLLM_ENABLE_STARTUP_PLAN", "0") != "0":
        return "not capped: with VLLM_ENABLE_STARTUP_PLAN its KV cache keeps a saved size"
    cache.gpu_memory_utilization = cap
    return f"capped the value from {'unset' if is_unset else f'{before:g}'} to {cap:g}"


def _hook_configuration(settings: Mapping[str, str]) -> str | None:
    """Nothing of vLLM is imported here, since a later plugin may patch its files. An API server has this module."""
    if not (module := sys.modules.get("vllm.engine.arg_utils")):
        return None
    if not (create := getattr(getattr(module, "EngineArgs", None), "create_engine_config", None)):
        return "not capped: this vLLM has no EngineArgs.create_engine_config"

    @functools.wraps(create)
    def create_and_cap(self: Any, *arguments: Any, **options: Any) -> Any:
        config = create(self, *arguments, **options)
        _attempt(_report_and_cap, self, config, settings)
        _attempt(_hook_forked_workers, settings)
        return config

    module.EngineArgs.create_engine_config = create_and_cap
    return None


# The rescue, where a worker checks its free memory


def _rescue(cache: Any, snapshot: Any, outside: int, settings: Mapping[str, str]) -> str | None:
    """Lowers a value that fails the start check. `outside` is weights that another process holds within the budget."""
    before, total, usable = _value_of(cache), snapshot.total_memory, snapshot.free_memory + outside
    if usable >= total * before:
        return None
    room, least = (int(settings.get(f"SIDECAR_GUARD_{name}_MIB") or 0) * _MIB for name in ("RESCUE", "LEAST"))
    after = (usable - max(room, _MIB)) * 1000 // total / 1000
    free = f"{snapshot.free_memory / _GIB:.2f} GiB of {total / _GIB:.2f} GiB is free"
    if total * after < max(least, outside + _GIB):
        return f"not rescued: {free}, which is too little for the model"
    cache.gpu_memory_utilization = after
    return f"rescued the start, lowering the value from {before:g} to {after:g}: {free}"


def _hook_start_check(wrapper: Any, settings: Mapping[str, str]) -> str | None:
    """`gpu_worker` imports both functions by name, so they are replaced there."""
    module: Any = sys.modules.get("vllm.v1.worker.gpu_worker")
    request, measure = getattr(module, "request_memory", None), getattr(module, "MemorySnapshot", None)

    def request_or_less(snapshot: Any, cache: Any, *more: Any, **options: Any) -> Any:
        assert request
        try:
            return request(snapshot, cache, *more, **options)
        except ValueError:
            before = cache.gpu_memory_utilization
            _attempt(_rescue, cache, snapshot, more[0] if more else options.get("external_weight_memory", 0), settings)
            if cache.gpu_memory_utilization == before:
                raise
        return request(snapshot, cache, *more, **options)

    def measure_once(*arguments: Any, **options: Any) -> Any:
        assert measure
        module.MemorySnapshot = measure
        snapshot = measure(*arguments, **options)
        _attempt(lambda: _rescue(wrapper.worker.cache_config, snapshot, 0, settings))
        return snapshot

    if request:
        module.request_memory = request_or_less
    elif measure:  # up to 0.13 the check is inline, right after the worker's first snapshot
        module.MemorySnapshot = measure_once
    else:
        return "not rescued: this vLLM has no start check that the guard knows"
    return None


def _worker_wrapper() -> Any:
    found = (getattr(sys.modules.get(name), "WorkerWrapperBase", None) for name in _WORKER_BASES)
    return next((wrapper for wrapper in found if hasattr(wrapper, "init_device")), None)


def _hook_workers(settings: Mapping[str, str]) -> None:
    """`gpu_worker` is patched only on entry to `init_device`, so that no other process has to import it."""
    wrapper = _worker_wrapper()
    if not settings.get("SIDECAR_GUARD_RESCUE_MIB") or not wrapper or hasattr(wrapper.init_device, "is_guarded"):
        return
    init_device = wrapper.init_device

    @functools.wraps(init_device)
    def hook_and_init(self: Any, *arguments: Any, **options: Any) -> Any:
        _attempt(_hook_start_check, self, settings)
        return init_device(self, *arguments, **options)

    hook_and_init.is_guarded = True  # type: ignore[attr-defined]
    wrapper.init_device = hook_and_init


def _hook_forked_workers(settings: Mapping[str, str]) -> str | None:
    """A forked child loads no plugins, and has only what it inherits. By now every plugin has run."""
    if not settings.get("SIDECAR_GUARD_RESCUE_MIB"):
        return None
    for name in _WORKER_BASES:
        if not _worker_wrapper():
            with suppress(ImportError):
                import_module(name)
    _hook_workers(settings)
    return None if _worker_wrapper() else "not rescued: this vLLM has no WorkerWrapperBase.init_device"


def _begin() -> None:
    settings = {name: value for name, value in os.environ.items() if name.startswith("SIDECAR_GUARD")}
    if path := settings.get("SIDECAR_GUARD_FILE"):
        with open(path, encoding="utf-8") as file:
            settings = {**json.load(file), **settings}
    if (level := settings.get("SIDECAR_GUARD")) not in (None, "", "pin", "full"):
        return
    if worker := _WORKER.fullmatch(multiprocessing.current_process().name):
        if level in ("pin", "full"):
            _attempt(_pin, int(worker[1]))
    elif level == "full":
        _release_before_children()
    if settings.get("SIDECAR_GUARD_RESCUE_MIB") or settings.get("SIDECAR_GUARD_CAP"):
        _attempt(_hook_configuration, settings)
        _attempt(_hook_workers, settings)


_attempt(_begin)
