"""The probe on a real card, with the libnccl of the running interpreter. Run with `-s` to see the figures."""

import os
import subprocess
import sys

import pytest
from msgspec import structs

from sidecar.core.launches import EngineArgs
from sidecar.core.units import GIB, MIB
from sidecar.engines.registry import engine_for
from sidecar.host.processes import is_alive
from sidecar.probe.cache import cached_probe, cached_tuning
from sidecar.probe.service import setting_text, tune
from tests.support.probes import launch_on, probe_command, probe_processes, run_probe, snapshot_now, state
from tests.support.processes import started, wait_for

pytestmark = pytest.mark.gpu

NOISE = 32 * MIB


@pytest.fixture
def card():
    cards = [gpu for gpu in snapshot_now().gpus if not gpu.error and not gpu.mig]
    return max(cards, key=lambda gpu: gpu.free) if cards else pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def ranks_on_card(card):
    def make(count):
        env = {name: value for name, value in os.environ.items() if name.startswith(("LD_", "VLLM_NCCL", "SIM_"))}
        installation = engine_for("vllm").find_installation(sys.executable, os.environ, os.getcwd())
        if count > 1 and not (installation.nccl_library or "VLLM_NCCL_SO_PATH" in env):
            pytest.skip("needs NCCL in this Python's environment, or VLLM_NCCL_SO_PATH")
        if card.free < (2 * count + 1) * GIB:
            pytest.skip(f"needs {2 * count + 1} GiB free")
        return launch_on([card.index] * count, env, args=EngineArgs(tp=count), installation=installation)

    return make


def missing_from(card):
    return card.free - next(gpu.free for gpu in snapshot_now().gpus if gpu.index == card.index)


def show(title, result):
    print(f"\n{title}: {result.seconds:.2f} s, NCCL {result.nccl} over {result.transport}, error {result.error}")
    if result.latency:
        print(f"  latency {result.latency * 1e6:.0f} us, bandwidth {result.bandwidth / GIB:.2f} GiB/s")
    for rank in result.ranks:
        sizes = [size and size // MIB for size in (rank.context, rank.after_init, rank.after_all_reduce, rank.total)]
        print(f"  rank {rank.rank}: MiB after context, init, all-reduce, all: {sizes}; elsewhere {rank.elsewhere}")


def test_one_rank_measures_the_context_alone(card, ranks_on_card):
    result = run_probe(ranks_on_card(1))
    show("1 rank", result)
    assert result.error is None
    (rank,) = result.ranks
    assert 64 * MIB < rank.context == rank.total < GIB
    assert rank.after_init is None
    assert missing_from(card) < NOISE


@pytest.mark.parametrize(("count", "pp"), [(2, 1), (8, 1), (4, 2)])
def test_ranks_that_share_the_card_pass_the_all_reduce(card, ranks_on_card, count, pp):
    launch = structs.replace(ranks_on_card(count), args=EngineArgs(tp=count // pp, pp=pp))
    result = run_probe(launch)
    show(f"{count} ranks, {pp} communicator(s)", result)
    assert result.error is None
    assert [rank.gpu for rank in result.ranks] == [card.index] * count
    for rank in result.ranks:
        assert 64 * MIB < rank.context < rank.after_init < rank.total + NOISE < 3 * GIB
        assert not rank.elsewhere
    assert result.transport.startswith("NET")
    assert result.latency > 0
    assert result.bandwidth > 0
    assert missing_from(card) < NOISE
    assert not probe_processes()
    assert cached_probe(launch, snapshot_now(), state()) == result


def test_tuning_runs_every_setting(card, ranks_on_card):
    launch = ranks_on_card(2)
    tuning = tune(launch, snapshot_now(), state(), timeout=60)
    show("tuning's baseline", tuning.baseline)
    for trial in tuning.trials:
        print(
            f"  {setting_text(trial.env):32} saves {trial.saved // MIB:4} MiB, {trial.slowdown:+.1%} slower, "
            f"helps {trial.helps}, {trial.result.seconds:.1f} s, error {trial.result.error}"
        )
    assert tuning.baseline.error is None
    assert [trial.result.error for trial in tuning.trials] == [None] * 8
    assert cached_tuning(launch, snapshot_now(), state()) == tuning
    assert missing_from(card) < NOISE


def test_nothing_is_left_when_the_parent_is_killed(card, ranks_on_card):
    with started(probe_command(ranks_on_card(2)), stdout=subprocess.PIPE, text=True) as parent:
        assert any(line.startswith("communicator") for line in parent.stdout)
        processes = probe_processes(parent.pid)
        parent.kill()
        assert len(processes) == 3
        wait_for(lambda: not any(is_alive(process.id) for process in processes), "the ranks to end", 15)
        wait_for(lambda: missing_from(card) < NOISE, "the memory to come back", 15)
