"""Times the two-rank probe against the same steps through torch.distributed, with both ranks on one card."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.bench import Bench
from benchmarks.report import Row, Unmeasured
from sidecar.core.launches import Launch
from sidecar.core.readings import Snapshot
from sidecar.engines.registry import engine_for
from sidecar.host.isolated import read_host_safely
from sidecar.occupancy.holders import find_occupancy
from sidecar.probe.run import LARGE, SMALL
from sidecar.probe.service import probe
from sidecar.state.store import Store

RANKS = 2
TARGET = 6.0
TIME_LIMIT = 120.0
HAS_TORCH = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch'))"  # an import would warm it

# It neither reads NVML nor tears anything down, both of which favour torch.
TORCH_RANK = """
import os, sys, time, torch, torch.distributed as dist
rank, ranks, *sizes = map(int, sys.argv[2:])
torch.cuda.set_device(0)
dist.init_process_group("nccl", init_method="file://" + sys.argv[1], rank=rank, world_size=ranks)
for size in sizes:
    data = torch.full((size // 4,), rank + 1.0).cuda()
    dist.all_reduce(data)
    assert bool((data.cpu() == ranks * (ranks + 1) / 2).all())
    for _ in range(2):
        dist.all_reduce(data)
    torch.cuda.synchronize()
# A rank that left before the others had finished could take unsent data with it.
open(f"{sys.argv[1]}-{rank}", "w").close()
while not all(os.path.exists(f"{sys.argv[1]}-{other}") for other in range(ranks)):
    time.sleep(0.002)
os._exit(0)
"""


class Comparison(NamedTuple):
    """Seconds for each run, from the first process's start until the last has ended."""

    probe: list[float]
    torch: list[float]


def compare(python: str = sys.executable, repeats: int = 3) -> Comparison:
    """Runs the two in turn on the emptiest card, with the libnccl of `python`. Raises RuntimeError if either fails."""
    snapshot = find_occupancy(read_host_safely(), []).snapshot
    if not snapshot.gpus:
        raise Unmeasured(f"it needs a GPU: {snapshot.error or 'there is none'}")
    if subprocess.run([python, "-c", HAS_TORCH]).returncode:
        raise Unmeasured(f"{python} has no torch; name another with --torch-python")
    card = max(snapshot.gpus, key=lambda gpu: gpu.free)
    env = dict(os.environ)
    installation = engine_for("vllm").find_installation(python, env, os.getcwd())
    launch = Launch(engine="vllm", launcher="native", env=env, gpus=[card.index] * RANKS, installation=installation)
    comparison = Comparison([], [])
    for _ in range(repeats):
        comparison.probe.append(_time_probe(launch, snapshot))
        comparison.torch.append(_time_torch(python, card.uuid))
    return comparison


def _time_probe(launch: Launch, snapshot: Snapshot) -> float:
    began = time.monotonic()
    result = probe(launch, snapshot, Store(None), timeout=TIME_LIMIT)
    if result.error:
        raise RuntimeError(f"the probe failed: {result.error}")
    return time.monotonic() - began


def _time_torch(python: str, uuid: str) -> float:
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": uuid, "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        ranks = [
            subprocess.Popen(
                [python, "-c", TORCH_RANK, f"{folder}/meeting", *map(str, (rank, RANKS, SMALL, LARGE))],
                env=env | {"NCCL_HOSTID": f"benchmark-{rank}"},
            )
            for rank in range(RANKS)
        ]
        try:
            while (statuses := [rank.poll() for rank in ranks]) != [0] * RANKS:
                if any(statuses) or time.monotonic() - began > TIME_LIMIT:
                    raise RuntimeError("a torch rank failed or hung")
                time.sleep(0.005)
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
        return time.monotonic() - began


def measure_probe(bench: Bench) -> Iterator[Row]:
    runs = bench.scaled(4, least=2)
    comparison = compare(bench.torch_python, runs)
    method = "Both ranks on one card, in turn with the same steps through torch.distributed"
    for what, part, how in (
        ("The probe, two ranks: first run", slice(1), f"{method}. The files may not be in the page cache yet."),
        ("The probe, two ranks: later runs", slice(1, None), f"The same; medians of {runs - 1}."),
    ):
        ours, torch = statistics.median(comparison.probe[part]), statistics.median(comparison.torch[part])
        figure = f"{torch / ours:.1f} × ({ours:.2f} s against {torch:.2f} s)"
        yield Row(what, figure, f"at least {TARGET:g} × as fast as torch", torch >= TARGET * ours, how)
