"""A llama.cpp model that is healthy while part of it runs on the CPU."""

import pytest

from sidecar.core.plans import Figure, GpuPlan, Plan
from sidecar.core.readings import Holder
from sidecar.core.units import MIB
from tests.support.scripted_host import ScriptedHost


def served(mib, others=0):
    """A model with 8,000 MiB of weights and 4,000 of cache, which holds `mib` of a 24,000 MiB card."""
    host = ScriptedHost()
    holders = [Holder(pid=host.outsider(0, others, "whisper"), name="whisper", bytes=others * MIB)] if others else []
    card = GpuPlan(
        index=0, total=24_000 * MIB, free=(24_000 - others) * MIB, holders=holders, overhead=Figure(300 * MIB)
    )
    plan = Plan(
        model="big", verdict="unchanged", gpus=[card], limiting_gpu=0, resident=12_000 * MIB, weights=Figure(8000 * MIB)
    )
    launch = host.launch(engine="llama.cpp", plan=plan)
    if mib:
        host.held[0, launch.api] = mib
    host.tick()
    return host, launch.ready()


def test_it_names_who_was_in_the_way_and_stays_until_the_model_stops():
    host, launch = served(9000, others=14_000)
    alert = host.until("spill", 10)
    assert (alert.model, alert.gpu, alert.bytes) == ("big", 0, 3300 * MIB)
    assert "holds 8.79 GiB on its GPUs where its weights and cache alone take 11.72 GiB" in alert.message
    assert "whisper (pid 102) holds 13.67 GiB" in alert.message
    host.end(102)
    host.outsider(0, 5000)
    host.run(20)
    assert "spill" in host.open
    launch.stop()
    assert (host.opened.count("spill"), host.open) == (1, [])


def test_a_build_that_takes_nothing_of_a_free_card():
    alert = served(0)[0].until("spill", 10)
    assert "so it runs on the CPU" in alert.message
    assert "supports CUDA" in alert.cure


@pytest.mark.parametrize(
    ("mib", "others"),
    [
        pytest.param(12_500, 10_000, id="all of it on a full card"),
        pytest.param(11_500, 11_400, id="within the estimate's error"),
        pytest.param(9000, 0, id="a smaller cache than was thought, with memory to spare"),
    ],
)
def test_no_alert(mib, others):
    host, _ = served(mib, others)
    host.run(30)
    assert "spill" not in host.opened


@pytest.mark.parametrize("is_listed", [True, False])
def test_memory_that_may_be_its_own_raises_none(is_listed):
    """As with a container that has not been matched, or a driver that lists no processes."""
    host, _ = served(0)
    if is_listed:
        host.outsider(0, 12_500, "llama-server")
    else:
        host.unlisted = [12_500]
    host.run(30)
    assert "spill" not in host.opened
