"""The memory rules that vLLM's code shows. Development builds carry a nearby release's number, so the code decides.

This file's text also runs inside container images, so it uses only the standard library of Python 3.9.
"""

from collections.abc import Callable
from typing import Any


def read_code(read: Callable[[str], str]) -> dict[str, Any]:
    """`read` gives the text of a file in the package."""
    worker = read("v1/worker/gpu_worker.py")
    if not worker:
        return {}
    cache = read("config/cache.py")
    distributed_init = worker.find("init_worker_distributed_environment(")
    regime: str | None
    if "enable_extensible_kv_cache" in cache:
        regime = "D"
    elif "total_consumed" in read("utils/mem_utils.py"):
        regime = "C3"
    elif distributed_init >= 0 and "MemorySnapshot(" in worker[distributed_init:]:
        default = cache.partition("gpu_memory_utilization: float")[2].partition("\n")[0]
        regime = "C2" if "0.92" in default else "C1" if "0.9" in default else "C"
    elif "requested_memory" in worker:
        regime = "B"
    else:
        regime = "A" if distributed_init >= 0 else None
    variable = "VLLM_INIT_SNAPSHOT_BEFORE_NCCL"
    return {"regime": regime, "reads_early_snapshot": variable in worker or variable in read("envs.py")}
