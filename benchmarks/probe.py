"""Times the two-rank probe against the same steps through torch.distributed, with both ranks on one card.

Run `python -m benchmarks.probe` on a host with a GPU, with a Python that has torch; or name one with `--python`.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

from sidecar.core.launches import Launch
from sidecar.core.readings import Snapshot
from sidecar.engines.installation import find_installation
from sidecar.host.isolated import read_host_safely
from sidecar.probe.run import LARGE, SMALL
from sidecar.probe.service import probe
from sidecar.state.store import Store
from sidecar.tenants.census import take_census

RANKS = 2
TARGET = 6.0
TIME_LIMIT = 120.0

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

    @property
    def ratio(self) -> float:
        return statistics.median(self.torch) / statistics.median(self.probe)


def compare(python: str = sys.executable, repeats: int = 3) -> Comparison:
    """Runs the two in turn on the emptiest card, with the libnccl of `python`. Raises RuntimeError if either fails."""
    snapshot = take_census(read_host_safely(), []).snapshot
    if not snapshot.gpus:
        raise RuntimeError(f"needs a GPU: {snapshot.error or 'there is none'}")
    card = max(snapshot.gpus, key=lambda gpu: gpu.free)
    env = dict(os.environ)
    installation = find_installation("vllm", python, env, os.getcwd())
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="an interpreter that has torch")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    try:
        comparison = compare(arguments.python, max(1, arguments.repeats))
    except (RuntimeError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    for name, runs in (("probe", comparison.probe), ("torch.distributed", comparison.torch)):
        print(f"{name:18} median {statistics.median(runs):5.2f} s of", ", ".join(f"{run:.2f}" for run in runs))
    print(f"The probe is {comparison.ratio:.1f} times as fast; the target is {TARGET:g}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
