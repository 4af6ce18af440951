"""A vLLM plugin that keeps an engine's processes from leaving CUDA contexts on a GPU that is not theirs.

`SIDECAR_GUARD=pin`: each worker selects its own GPU before other plugins run.
`SIDECAR_GUARD=full`: the API server and the engine core also drop a context that holds nothing.

This file runs inside the user's vLLM: standard library only, Python 3.9 or later. It acts at import, because vLLM
imports every plugin before it calls any. No error in it may stop the engine.
"""

from __future__ import annotations

import ctypes
import functools
import multiprocessing
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module, metadata
from multiprocessing.process import BaseProcess
from typing import Any

_WORKER = re.compile(r"VllmWorker-(\d+)")
_ENGINE_CORE = re.compile(r"EngineCore(_(DP)?\d+)?")
_GPU_WORDS = re.compile(r"cuda|gpu|nvdec|nvvideo|nvjpeg|deepstream", re.IGNORECASE)


def register() -> None:
    """The entry point. The work was done at import."""


def _attempt(action: Callable[..., str], *arguments: object) -> None:
    """Runs the action, and logs its outcome in one line."""
    try:
        outcome = action(*arguments)
    except Exception as error:
        outcome = f"gave up, and the engine goes on: {error!r}"
    with suppress(Exception):
        sys.stderr.write(f"sidecar guard: {multiprocessing.current_process().name} {outcome}\n")
        sys.stderr.flush()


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


def _begin() -> None:
    level = os.environ.get("SIDECAR_GUARD")
    if worker := _WORKER.fullmatch(multiprocessing.current_process().name):
        if level in ("pin", "full"):
            _attempt(_pin, int(worker[1]))
    elif level == "full":
        _release_before_children()


with suppress(Exception):
    _begin()
