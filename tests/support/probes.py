"""Running the probe from tests, on a simulated or a real host."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import msgspec

from sidecar.core.launches import Launch
from sidecar.host.isolated import read_host_safely
from sidecar.host.processes import all_pids, read_process
from sidecar.occupancy.holders import find_occupancy
from sidecar.probe.service import probe
from sidecar.state.store import Store

_PROBE_SCRIPT = """
import os, sys, msgspec
from sidecar.core.launches import Launch
from sidecar.probe.service import probe
from sidecar.state.store import Store
from sidecar.occupancy.holders import find_occupancy
from sidecar.host.isolated import read_host_safely

launch = msgspec.json.decode(sys.argv[1], type=Launch)
progress = lambda step: print(step, flush=True)
snapshot = find_occupancy(read_host_safely(60), []).snapshot
probe(launch, snapshot, Store(os.environ["SIDECAR_STATE_DIR"]), timeout=600, progress=progress)
"""


def snapshot_now():
    return find_occupancy(read_host_safely(60), []).snapshot


def launch_on(gpus, env=None, **fields):
    return Launch(**{"engine": "vllm", "launcher": "native", "gpus": gpus, "env": env or {}} | fields)


def state():
    return Store(os.environ["SIDECAR_STATE_DIR"])


def run_probe(launch, **options):
    return probe(launch, snapshot_now(), state(), **{"timeout": 120} | options)


def probe_command(launch):
    """A process that probes, and prints each step."""
    return [sys.executable, "-c", _PROBE_SCRIPT, msgspec.json.encode(launch).decode()]


@contextmanager
def probing(launch, **options):
    """A probe in the background, as a future. It is cancelled when the block ends."""
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        try:
            yield pool.submit(run_probe, launch, cancelled=stop.is_set, **options)
        finally:
            stop.set()


def probe_processes(leader=None):
    """The probe's processes below `leader`, or below this process."""
    found = filter(None, map(read_process, all_pids()))
    above = leader or os.getpid()
    return [each for each in found if each.name == "sidecar-probe" and above in [one.pid for one in each.ancestors]]
