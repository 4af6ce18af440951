"""Faults, the P2P rule, the cache and tuning, on the simulated host."""

import time

import pytest
from msgspec import structs

from sidecar.core.launches import Container, EngineArgs, Installation
from sidecar.core.probes import ProbeResult, RankProbe
from sidecar.core.units import MIB
from sidecar.probe import cache
from sidecar.probe.cache import cached_probe, cached_tuning
from sidecar.probe.service import judge, probe, setting_text, tune
from sidecar.state.store import Store
from tests.support.probes import launch_on, probe_processes, run_probe, snapshot_now, state


def totals(result):
    assert result.error is None
    return [rank.total // MIB for rank in result.ranks]


@pytest.mark.parametrize("fault", ["foreign-pids", "no-process-memory"])
def test_without_figures_by_process_it_uses_the_cards_change(host, fault):
    host.hold(0, 1500)
    host.fault(fault)
    assert totals(run_probe(launch_on([0, 1, 1]))) == [400] * 3


def test_a_neighbour_that_grows_meanwhile_is_not_counted(host):
    neighbour = host.hold(0, 1000)
    assert totals(run_probe(launch_on([0, 1]), progress=lambda step: neighbour.grow(20))) == [400, 400]


def test_memory_on_another_card_is_reported_apart(host):
    host.gpus.set_fault("probe-stray", True)
    result = run_probe(launch_on([1, 2]))
    assert totals(result) == [400, 400]
    assert [rank.elsewhere for rank in result.ranks] == [{}, {1: 300 * MIB}]


@pytest.mark.parametrize(
    ("fault", "cause", "timeout"),
    [
        ("probe-missing", "libcuda.so.1", 120),
        ("probe-crash", "ended with signal 9", 120),
        ("probe-rubbish", "other GPUs", 120),
        ("probe-hang", "", 3),
        ("crash", "NVML crashed", 120),
        ("hang", "", 3),
    ],
)
def test_a_probe_that_fails_is_remembered_for_a_while(host, monkeypatch, fault, cause, timeout):
    launch, snapshot = launch_on([0, 1]), snapshot_now()
    host.gpus.set_fault(fault, True)
    result = probe(launch, snapshot, state(), timeout=timeout)
    assert cause in result.error if cause else "time limit" in result.error or "did not answer" in result.error
    assert not probe_processes()
    assert not host.gpus.holdings(0)
    assert cached_probe(launch, snapshot, state()) == result
    later = time.time() + cache.RETRY_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert cached_probe(launch, snapshot, state()) is None


def test_a_failure_does_not_replace_good_figures(host):
    good = run_probe(launch_on([0]))
    host.gpus.set_fault("probe-crash", True)
    assert run_probe(launch_on([0])).error
    assert cached_probe(launch_on([0]), snapshot_now(), state()) == good


@pytest.mark.parametrize("fault", ["p2p-wrong", "p2p-hang"])
def test_broken_p2p_is_shown_by_three_runs(host, monkeypatch, fault):
    monkeypatch.setattr("sidecar.probe.service.HANG_SHARE", 0.03)
    host.gpus.set_fault(fault, True)
    steps = []
    result = run_probe(launch_on([0, 1]), progress=steps.append)
    assert totals(result) == [400, 400]
    assert (result.p2p_broken, result.transport) == (True, "SHM")
    assert steps.count("starting the ranks") == 3


def test_p2p_that_fails_only_once_is_not_broken(host):
    host.gpus.set_fault("p2p-wrong", True)

    def mend(step):
        if "without P2P" in step:
            host.gpus.set_fault("p2p-wrong", False)

    result = run_probe(launch_on([0, 1]), progress=mend)
    assert (result.error, result.p2p_broken, result.transport) == (None, False, "P2P")


def test_p2p_that_the_user_asked_for_is_left_alone(host):
    host.gpus.set_fault("p2p-wrong", True)
    result = run_probe(launch_on([0, 1], {"NCCL_P2P_DISABLE": "0"}))
    assert (result.error, result.p2p_broken) == ("the all-reduce gave a wrong result", False)


def test_the_cache_depends_on_what_changes_the_figures_and_nothing_else(host, tmp_path):
    library = tmp_path / "libnccl.so.2"
    library.write_text("one build")
    launch = launch_on([0, 1], installation=Installation(nccl_library=str(library)))
    snapshot, store, result = snapshot_now(), Store(None), ProbeResult(time=1.0)
    cache.remember(result, launch, snapshot, store)

    def found(snapshot=snapshot, **changes):
        return cached_probe(structs.replace(launch, **changes), snapshot, store) == result

    assert found(env={"HF_TOKEN": "x", "NCCL_DEBUG": "INFO", "CUDA_VISIBLE_DEVICES": "0,1"})
    assert found(args=EngineArgs(model="another", tp=2, utilization=0.5))
    assert not found(env={"NCCL_BUFFSIZE": "1"})
    assert not found(env={"CUDA_MODULE_LOADING": "EAGER\udcff"})
    assert not found(gpus=[1, 0])
    assert not found(gpus=None)
    assert not found(args=EngineArgs(tp=2, pp=2))
    assert not found(container=Container(client=["docker"], image_id="sha256:1"))
    assert not found(structs.replace(snapshot, driver="999"))
    assert not found(structs.replace(snapshot, gpus=[structs.replace(gpu, uuid="GPU-new") for gpu in snapshot.gpus]))
    library.write_text("another build")
    assert not found()


def test_a_broken_state_folder_does_not_stop_the_probe(host, tmp_path):
    (tmp_path / "file").touch()
    store, snapshot = Store(str(tmp_path / "file" / "state")), snapshot_now()
    assert totals(probe(launch_on([0]), snapshot, store, timeout=120)) == [300]
    assert cached_probe(launch_on([0]), snapshot, store) is None


def test_tuning_finds_the_settings_that_save_memory_at_no_cost(host):
    host.gpus.set_fault("roomy-nccl", True)
    launch, snapshot = launch_on([0, 1]), snapshot_now()
    tuning = tune(launch, snapshot, state(), timeout=120)
    assert {setting_text(trial.env): (trial.saved // MIB, trial.helps) for trial in tuning.trials} == {
        "NCCL_BUFFSIZE=2097152": (128, True),
        "NCCL_BUFFSIZE=1048576": (192, True),
        "NCCL_MAX_NCHANNELS=8": (128, False),
        "NCCL_MAX_NCHANNELS=2": (224, False),
        "NCCL_P2P_DISABLE=1": (256, False),
        "NCCL_NVLS_ENABLE=0": (0, False),
        "NCCL_CUMEM_ENABLE=0": (0, False),
        "CUDA_DEVICE_MAX_CONNECTIONS=1": (0, False),
    }
    assert cached_tuning(launch, snapshot, state()) == tuning
    assert cached_probe(launch, snapshot, state()) == tuning.baseline


def test_a_cancelled_tuning_is_not_kept(host):
    launch, snapshot, steps = launch_on([0]), snapshot_now(), []
    tuning = tune(
        launch, snapshot, state(), timeout=120, progress=steps.append, cancelled=lambda: "trial" in "".join(steps)
    )
    assert "cancelled" in tuning.baseline.error
    assert cached_tuning(launch, snapshot, state()) is None


@pytest.mark.parametrize(
    ("saved", "latency", "bandwidth", "helps"),
    [((64, 64), 1.04, 1, True), ((500, 63), 1, 1, False), ((64, 64), 1.06, 2, False), ((64, 64), 0.5, 0.94, False)],
)
def test_a_setting_must_save_on_every_card_and_keep_both_speeds(saved, latency, bandwidth, helps):
    def result(saved, latency, bandwidth):
        ranks = [RankProbe(rank=gpu, gpu=gpu, context=0, total=(900 - less) * MIB) for gpu, less in enumerate(saved)]
        return ProbeResult(time=0, ranks=ranks, latency=latency, bandwidth=bandwidth)

    assert judge({}, result(saved, latency, bandwidth), result((0, 0), 1, 1)).helps == helps
