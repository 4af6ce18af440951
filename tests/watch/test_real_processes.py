"""The watcher on real processes: the simulated engine, /proc, a log file and signals."""

import os
import signal
import subprocess
import sys
import time

import pytest
from msgspec import structs

from sidecar.core.clock import boot_id, uptime
from sidecar.core.readings import ProcessId
from sidecar.core.records import LaunchRecord
from sidecar.core.settings import Settings
from sidecar.host.isolated import read_host_safely
from sidecar.host.processes import identify, is_alive
from sidecar.state.store import Store
from sidecar.watch.processes import System
from sidecar.watch.watcher import Watcher
from tests.support.processes import free_port, started, wait_for


def test_an_engine_is_followed_through_its_log_file_and_its_orphans_are_ended(sim, tmp_path, monkeypatch):
    host, store = sim(2), Store(None)
    for name, value in host.seams.items():
        monkeypatch.setenv(name, value)
    watcher, skipped = Watcher(store, Settings(end_orphans=True)), 0

    def observed():
        reading = read_host_safely(timeout=60)
        watcher.observe(structs.replace(reading, uptime=reading.uptime + skipped))
        return store.launch(1)

    observed()
    command = [
        host.vllm,
        "serve",
        host.model("m", 8000),
        "-tp",
        2,
        "--gpu-memory-utilization",
        0.8,
        "--port",
        free_port(),
    ]
    env = host.env | {"SIM_STRAY_MIB": "330"}
    with open(tmp_path / "log", "wb") as log, started(command, env=env, stdout=log, stderr=log) as engine:
        now, leader = uptime(), identify(engine.pid)
        fields = {"time": time.time(), "boot": boot_id(), "began": now, "launched": now, "group": engine.pid}
        store.add_launch(LaunchRecord(model="m", leader=leader, engine="vllm", gpus=[0, 1], **fields))
        watcher.reload()
        wait_for(lambda: observed().seen.ready_after is not None, "the engine to be ready")
        observed()
        watcher.flush()
        seen = store.launch(1).seen
        assert seen.kv_tokens > 0
        assert sorted(stray.role for stray in seen.strays) == ["api_server", "engine_core", "worker"]
        engine.kill()
        engine.wait()
        observed()
        assert all(is_alive(member.id) for member in seen.members if member.role == "worker")
        skipped = 40
        wait_for(lambda: observed().seen.ended, "the orphans to be ended")
        assert host.gpus.holdings(0) == host.gpus.holdings(1)
        assert not any(is_alive(member.id) for member in seen.members)


def test_a_signal_goes_only_to_the_process_that_was_meant():
    with started([sys.executable, "-c", "import time; time.sleep(600)"]) as process:
        real = identify(process.pid)
        assert real in [child.id for child in System().children(os.getpid())]
        System().send(ProcessId(real.pid, real.start - 1), signal.SIGKILL)
        System().send(real, signal.SIGTERM)
        assert process.wait(60) == -signal.SIGTERM


@pytest.mark.parametrize("output", [subprocess.PIPE, subprocess.DEVNULL])
def test_only_a_regular_file_is_read_as_a_log(output):
    with started([sys.executable, "-c", "import time; time.sleep(600)"], stdout=output) as process:
        assert System().open_output(identify(process.pid)) is None
    if process.stdout:
        process.stdout.close()
