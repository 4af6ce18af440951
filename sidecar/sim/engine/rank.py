"""One rank's memory, taken in vLLM's order. It lives in a worker, or with one GPU in the engine core."""

import math
import os
import sys
import time
from multiprocessing.connection import Connection
from types import SimpleNamespace

from sidecar.sim.engine import process
from sidecar.sim.engine.cuda import OutOfMemoryError, cuda
from sidecar.sim.engine.process import gib, log, setting
from sidecar.sim.gpus import MIB

BLOCK_TOKENS = 16
_MARGIN = 1024 * MIB  # that a vLLM which sizes itself leaves free, beside its activations
_LOAD_STEP_SECONDS = 0.02


def _activations() -> int:
    return int(setting("ACTIVATION_MIB", 600) * MIB)


def request_memory(init_snapshot: SimpleNamespace, cache_config: SimpleNamespace) -> int:
    """The start check. The guard replaces it."""
    free, total = init_snapshot.free_memory, init_snapshot.total_memory
    fraction: float = cache_config.resolved_gpu_memory_utilization
    budget: int = math.ceil(total * fraction)
    if free < budget and not cache_config.enable_extensible_kv_cache:
        raise ValueError(
            f"Free memory on device {init_snapshot.device_} ({gib(free)}/{gib(total)} GiB) on startup "
            f"is less than desired GPU memory utilization ({fraction}, {gib(budget)} GiB). Decrease GPU "
            "memory utilization or reduce GPU memory used by other processes."
        )
    return budget


class Rank:
    def __init__(self, config: SimpleNamespace, rank: int, replica: int) -> None:
        self._config, self._rank, self._replica = config, rank, replica
        self._device: int = replica * config.parallel_config.world_size + rank
        self._free_at_start = self._budget = self._kv = 0
        self._has_served = False

    def join(self) -> None:
        """A call that returns once every rank has loaded its plugins."""
        size = self._config.parallel_config.world_size
        log("parallel_state.py:1402", f"world_size={size} rank={self._rank} local_rank={self._device} backend=nccl")

    def init_device(self) -> None:
        parallel = self._config.parallel_config
        if parallel.world_size > cuda.device_count():
            raise AssertionError(
                f"local_world_size ({parallel.world_size}) must be less than or equal to the number of visible "
                f"devices ({cuda.device_count()})."
            )
        process.crash_if_guarded()
        cuda.set_device(self._device)
        card = cuda.gpus.cards[cuda.visible[self._device]]
        cuda.size_context(self._device, card.context)
        if self._device:
            process.leave_fixed_stray()
        if parallel.world_size > 1:
            if not self._rank:
                log("pynccl.py:111", "vLLM is using nccl==2.28.9")
            cuda.take(self._device, card.nccl)

    def take_snapshot(self) -> None:
        self._free_at_start, total = cuda.mem_get_info(self._device)
        snapshot = SimpleNamespace(free_memory=self._free_at_start, total_memory=total, device_=f"cuda:{self._device}")
        self._budget = request_memory(snapshot, self._config.cache_config)

    def worker_role(self) -> str:
        parallel = self._config.parallel_config
        stage, slice_ = divmod(self._rank, parallel.tensor_parallel_size)
        parts = (
            ("DP", self._replica, parallel.data_parallel_size),
            ("PP", stage, parallel.pipeline_parallel_size),
            ("TP", slice_, parallel.tensor_parallel_size),
        )
        return "Worker" + "".join(f"_{kind}{index}" for kind, index, size in parts if size > 1)

    def load_model(self) -> None:
        model = self._config.model_config
        log("gpu_model_runner.py:4777", f"Starting to load model {model.model}...")
        try:
            cuda.take(self._device, model.weights)
        except OutOfMemoryError:
            log("gpu_model_runner.py:4870", "Failed to load model - not enough GPU memory.", "ERROR")
            raise
        seconds = setting("STEP_SECONDS")
        log("gpu_model_runner.py:4879", f"Model loading took {gib(model.weights)} GiB memory and {seconds:f} seconds")

    def profile(self) -> int:
        """The bytes left for KV. Whatever anyone took or freed since the snapshot counts against the budget."""
        cuda.take(self._device, _activations())
        if fixed := self._config.cache_config.kv_cache_memory_bytes:
            log(
                "gpu_worker.py:361",
                f"Initial free memory {gib(self._free_at_start)} GiB, reserved {gib(fixed)} GiB memory for KV Cache "
                "as specified by kv_cache_memory_bytes config and skipped memory profiling.",
            )
            return int(fixed)
        free = cuda.mem_get_info(self._device)[0]
        if free > self._free_at_start:
            raise AssertionError(
                f"Error in memory profiling. Initial free memory {gib(self._free_at_start)} GiB, current free memory "
                f"{gib(free)} GiB. This happens when other processes sharing the same container release GPU memory "
                "while vLLM is profiling during initialization."
            )
        available = self._budget - (self._free_at_start - free)
        if not self._rank:
            log("gpu_worker.py:440", f"Available KV cache memory: {gib(available)} GiB")
        return available

    def measure_after_warm_up(self) -> int:
        """From 0.34: the cache gets what the budget and the free memory both allow, less room for activations."""
        peak, model = _activations(), self._config.model_config
        cuda.take(self._device, -peak)
        free, total = cuda.mem_get_info(self._device)
        size = max(0, min(self._budget - (self._free_at_start - free), free - max(_MARGIN, peak * 3 // 4)) - peak)
        blocks = size // model.token_bytes // BLOCK_TOKENS
        log(
            "gpu_worker.py:1237",
            f"Free memory on device ({gib(self._free_at_start)}/{gib(total)} GiB) on startup. Desired GPU memory "
            f"utilization is ({self._config.cache_config.gpu_memory_utilization or 1.0}, {gib(self._budget)} GiB).",
        )
        log(
            "extensible_kv_cache.py:710",
            f"Memory after warmup: {gib(free)} GiB free, {gib(peak)} GiB kept for transient activations; {blocks} KV "
            f"cache blocks ({gib(blocks * BLOCK_TOKENS * model.token_bytes)} GiB) fit within the requested budget.",
        )
        return size

    def allocate_kv(self, size: int) -> None:
        cuda.take(self._device, size)
        self._kv = size

    def complete(self) -> None:
        if not self._has_served:
            self._has_served = True
            for mib in filter(None, os.environ.get("SIM_LOAD_MIB", "200,200,100").split(",")):
                cuda.take(self._device, int(float(mib) * MIB))
                time.sleep(_LOAD_STEP_SECONDS)

    def sleep(self) -> None:
        freed = self._config.model_config.weights + self._kv
        cuda.take(self._device, -freed)
        free, total = cuda.mem_get_info(self._device)
        left = gib(total - free)
        log("gpu_worker.py:175", f"Sleep mode freed {gib(freed)} GiB memory, {left} GiB memory is still in use.")

    def wake_up(self) -> bool:
        """As in vLLM, a wake that lacks memory does not end the engine."""
        try:
            cuda.take(self._device, self._config.model_config.weights + self._kv)
        except OutOfMemoryError:
            process.log_exception("core.py:1360", "Invocation of wake_up method failed")
            return False
        return True

    def grow(self, number: int, size: int, device: int | None = None) -> None:
        if number == self._device:  # ranks are numbered through all replicas, as their devices are
            cuda.take(self._device if device is None else device, size)


# The names under which the guard looks for a worker's `init_device` and for its start check.
WorkerWrapperBase = Rank
sys.modules["vllm.v1.worker.worker_base"] = sys.modules["vllm.v1.worker.gpu_worker"] = sys.modules[__name__]


class _Worker(Rank):
    is_ready = False

    def load_model(self) -> None:
        process.set_role(self.worker_role())
        super().load_model()

    def allocate_kv(self, size: int) -> None:
        super().allocate_kv(size)
        self.is_ready = True


def run_worker(vllm_config: SimpleNamespace, local_rank: int, replica: int, pipe: Connection) -> None:
    process.set_up_child("Worker")
    worker = _Worker(vllm_config, local_rank, replica)
    try:
        process.load_plugins()
        process.answer_calls(pipe, worker, [])
    except Exception:
        headline = "WorkerProc hit an exception." if worker.is_ready else "WorkerProc failed to start."
        process.log_exception("multiproc_executor.py:870", headline)
        os._exit(1)
    log("multiproc_executor.py:775", "Parent process exited, terminating worker queues")
    time.sleep(setting("LINGER_SECONDS"))
    os._exit(0)
