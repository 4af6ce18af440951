"""The simulated engine core: it starts the ranks, and gives them all the KV that the tightest one can hold."""

import os
import time
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

from sidecar.sim.engine import process
from sidecar.sim.engine.cuda import cuda
from sidecar.sim.engine.options import VERSION
from sidecar.sim.engine.process import gib, log, setting
from sidecar.sim.engine.rank import BLOCK_TOKENS, Rank, run_worker

_LONGEST_ORPHAN_SECONDS = 600


class Core:
    def __init__(self, config: SimpleNamespace, replica: int) -> None:
        self._config, self._replica = config, replica
        self._own_rank: Rank | None = None
        self.workers = process.Children()
        self.is_ready = False

    def start_ranks(self) -> None:
        config, parallel = self._config, self._config.parallel_config
        log(
            "core.py:109",
            f"Initializing a V1 LLM engine (v{VERSION}) with config: model={config.model_config.model!r}, "
            f"max_seq_len={config.model_config.max_model_len}, tensor_parallel_size={parallel.tensor_parallel_size}, "
            f"pipeline_parallel_size={parallel.pipeline_parallel_size}",
        )
        if parallel.distributed_executor_backend == "uni":
            self._own_rank = Rank(config, 0, self._replica)
            return
        process.leave_fixed_stray()
        for rank in range(parallel.world_size):
            self.workers.start(
                f"VllmWorker-{rank}", run_worker, vllm_config=config, local_rank=rank, replica=self._replica
            )

    def on_ranks(self, method: str, *arguments: object) -> list[Any]:
        if self._own_rank:
            return [getattr(self._own_rank, method)(*arguments)]
        return self.workers.call(method, *arguments)

    def _step(self, method: str, *arguments: object) -> list[Any]:
        time.sleep(setting("STEP_SECONDS"))
        return self.on_ranks(method, *arguments)

    def initialise(self) -> tuple[int, int]:
        """The tokens of KV, and the context length."""
        model = self._config.model_config
        self.on_ranks("join")
        self._step("init_device")
        self._step("take_snapshot")
        self._step("load_model")
        available = min(self._step("profile"))
        if self._config.cache_config.enable_extensible_kv_cache and available > 0:
            available = min(self.on_ranks("measure_after_warm_up"))
        tokens = available // model.token_bytes // BLOCK_TOKENS * BLOCK_TOKENS
        context = _fit_context(model, tokens, available)
        log("kv_cache_utils.py:1708", f"GPU KV cache size: {tokens:,} tokens")
        log(
            "kv_cache_utils.py:1709", f"Maximum concurrency for {context:,} tokens per request: {tokens / context:.2f}x"
        )
        self._step("allocate_kv", tokens * model.token_bytes)
        seconds = 2 * setting("STEP_SECONDS")
        log("core.py:306", f"init engine (profile, create kv cache, warmup model) took {seconds:.2f} s")
        self.is_ready = True
        return tokens, context


def _fit_context(model: SimpleNamespace, tokens: int, available: int) -> int:
    wanted: int = model.max_model_len
    if tokens <= 0:
        raise ValueError(
            "Cannot auto-fit max_model_len: not enough GPU memory available to serve even a single token."
            if model.auto_fit
            else "No available memory for the cache blocks. Try increasing `gpu_memory_utilization`."
        )
    if model.auto_fit:
        outcome = (
            f"full model context length {wanted} fits in available GPU memory"
            if wanted <= tokens
            else f"reduced from {wanted} to {tokens} to fit in available GPU memory "
            f"({gib(available)} GiB available for KV cache)"
        )
        log("kv_cache_utils.py:1862", f"Auto-fit max_model_len: {outcome}")
    elif wanted > tokens:
        raise ValueError(
            f"To serve at least one request with the models's max seq len ({wanted}), "
            f"({gib(wanted * model.token_bytes)} GiB KV cache is needed, which is larger than the available KV cache "
            f"memory ({gib(available)} GiB). Based on the available memory, the estimated maximum model length is "
            f"{tokens}."
        )
    return min(wanted, tokens)


def core_name(config: SimpleNamespace, replica: int) -> str:
    return f"EngineCore_DP{replica}" if config.parallel_config.data_parallel_size > 1 else "EngineCore"


def run_core(vllm_config: SimpleNamespace, replica: int, pipe: Connection) -> None:
    process.set_up_child(core_name(vllm_config, replica))
    core = Core(vllm_config, replica)
    try:
        process.load_plugins()
        core.start_ranks()
        process.answer_calls(pipe, core, core.workers.sentinels())
    except Exception:
        headline = "EngineCore encountered a fatal error." if core.is_ready else "EngineCore failed to start."
        process.log_exception("core.py:1136", headline)
        core.workers.kill()
        os._exit(1)
    # The real engine core outlives a killed API server for good. This one gives up, so that none is left behind.
    deadline = time.monotonic() + _LONGEST_ORPHAN_SECONDS
    while time.monotonic() < deadline and os.path.isdir(cuda.gpus.folder):
        time.sleep(0.5)
    os._exit(0)
