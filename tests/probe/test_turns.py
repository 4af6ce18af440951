"""When a probe may run, and how a launch stops it."""

import os
import time

import pytest
from msgspec import structs

from sidecar.core.clock import boot_id, uptime
from sidecar.core.launches import EngineArgs
from sidecar.core.readings import Holder, ProcessId
from sidecar.core.records import LaunchRecord
from sidecar.host.processes import identify
from sidecar.probe.cache import cached_probe
from sidecar.probe.safety import unsafe_because
from sidecar.probe.service import probe
from sidecar.probe.turn import cancel_probes
from tests.support.probes import launch_on, probing, run_probe, snapshot_now, state
from tests.support.processes import started, wait_for


@pytest.fixture
def stuck(host):
    host.gpus.set_fault("probe-hang", True)
    return lambda gpu: wait_for(lambda: host.gpus.holdings(gpu), "the probe's context")


def test_a_launch_cancels_a_probe_and_finds_its_memory_back(host, stuck):
    with probing(launch_on([0])) as future:
        stuck(0)
        cancel_probes(state().folder, 60)
        assert not host.gpus.holdings(0)
        assert future.result(60).error == "the probe was cancelled"
    assert cached_probe(launch_on([0]), snapshot_now(), state()) is None
    host.gpus.set_fault("probe-hang", False)
    assert run_probe(launch_on([0])).error is None


def test_a_launch_does_not_cancel_another_launchs_probe(host, stuck):
    with probing(launch_on([0]), for_launch=True) as future:
        stuck(0)
        cancel_probes(state().folder, 600, [1])  # on other cards it does not wait either
        cancel_probes(state().folder, 0.5)
        assert host.gpus.holdings(0)
        assert not future.done()


def test_only_one_probe_runs_at_a_time(host, stuck):
    with probing(launch_on([0])):
        stuck(0)
        assert run_probe(launch_on([1]), timeout=0.4).error == "another probe is running"
    assert cached_probe(launch_on([1]), snapshot_now(), state()) is None


def test_cancelling_nothing_writes_nothing(tmp_path):
    cancel_probes(str(tmp_path), 600)
    cancel_probes(str(tmp_path / "absent"), 600)
    assert not list(tmp_path.iterdir())


def test_it_does_not_run_beside_a_starting_engine(host):
    snapshot = snapshot_now()
    snapshot.gpus[1].holders.append(Holder(pid=1, name="vllm", bytes=1, kind="starting", model="big"))
    assert unsafe_because(launch_on([0]), snapshot) is None
    assert probe(launch_on([0, 1]), snapshot, state(), timeout=60, for_launch=True).error == "big is starting on GPU1"
    assert cached_probe(launch_on([0, 1]), snapshot, state()) is None


def test_it_leaves_a_running_engine_its_last_memory_even_by_an_old_snapshot(host):
    old = snapshot_now()
    host.hold(0, host.gpus.free(0) / 2**20 - 1500)
    assert "GPU0 has 1.46 GiB free" in unsafe_because(launch_on([0]), snapshot_now())
    assert "GPU0 has 1.46 GiB free" in probe(launch_on([0]), old, state(), timeout=120).error
    assert cached_probe(launch_on([0]), old, state()) is None


@pytest.mark.parametrize(
    ("fields", "for_launch", "blocks"),
    [
        ({"launched": None, "gpus": None}, False, True),
        ({"launched": None, "gpus": None}, True, False),
        ({}, False, True),
        ({}, True, True),
        ({"gpus": [1]}, False, False),
        ({"boot": "an earlier one"}, False, False),
        ({"leader": ProcessId(1, -1.0)}, False, False),
        ({"launched": -1000.0}, False, False),
        ({"leader": "this process"}, True, False),
    ],
)
def test_launches_that_hold_no_memory_yet(host, fields, for_launch, blocks):
    if fields.get("leader") == "this process":
        fields = {"leader": identify(os.getpid())}
    with started(["sleep", "600"]) as leader:
        now = uptime()
        record = LaunchRecord(model="big", time=time.time(), boot=boot_id(), began=now, leader=identify(leader.pid))
        state().add_launch(structs.replace(record, **{"engine": "vllm", "gpus": [0], "launched": now} | fields))
        assert run_probe(launch_on([0]), for_launch=for_launch).error == ("big is starting" if blocks else None)


@pytest.mark.parametrize(
    ("launch", "reason"),
    [
        (launch_on(None), "not known which GPUs"),
        (launch_on([]), "uses no GPU"),
        (launch_on([9]), "no GPU9"),
        (launch_on([0], launcher="container"), "image is not known"),
        (launch_on([0], args=EngineArgs(multi_host=True)), "several hosts"),
    ],
)
def test_what_cannot_be_probed_says_why(host, launch, reason):
    assert reason in run_probe(launch).error


@pytest.mark.parametrize("variable", ["LD_PRELOAD", "LD_LIBRARY_PATH", "VLLM_NCCL_SO_PATH", "NCCL_NET_PLUGIN"])
def test_a_library_that_another_user_can_write_is_not_loaded(host, tmp_path, variable):
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o777)
    launch = launch_on([0, 1], {variable: str(tmp_path / "open" / "lib.so")})
    assert "another user can write" in run_probe(launch).error
    assert cached_probe(launch, snapshot_now(), state()) is None
