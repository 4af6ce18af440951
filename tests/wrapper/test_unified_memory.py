"""Hosts whose GPU memory is the host's own. Here the simulated card stands in for /proc/meminfo."""

import pytest

from sidecar.core.units import GIB
from sidecar.sim.host import card
from tests.support.wrapped import SHORTEST_TIMEOUT

UNIFIED_NVML = """\
from sidecar.host import gpus
from sidecar.sim.gpus import SimGpus
from sidecar.sim.nvml import *

gpus._host_memory = lambda: (SimGpus().cards[0].total, SimGpus().free(0))
"""


@pytest.fixture
def site(make_site):
    site = make_site([card(121.69)])
    site.host.fault("unified")
    (site.folder / "seam").mkdir()
    (site.folder / "seam/unified_nvml.py").write_text(UNIFIED_NVML)
    site.host.env |= {"PYTHONPATH": str(site.folder / "seam"), "SIDECAR_NVML_MODULE": "unified_nvml"}
    return site


def memory_left_behind(site):
    old = site.launch("old", site.vllm(0.86)).serves()
    old.process.terminate()
    old.process.wait()
    return site.host.hold(0, 0.86 * 121 * 1024, hidden=True)


def test_a_passing_shortfall_lowers_one_launch_only(site):
    cache = site.host.hold(0, (121.69 - 109.53) * GIB / 2**20, hidden=True)
    first = site.launch("m", site.vllm(0.91))
    assert 0.8 < first.fraction < 0.9
    first.process.terminate()
    first.process.wait()
    cache.grow(-8.17 * 1024)
    assert site.launch("m", site.vllm(0.91)).fraction == 0.91


def test_memory_that_outlasts_its_process_is_waited_for(site):
    left = memory_left_behind(site)
    new = site.launch("new", site.vllm(0.86))
    new.says("waiting for old to let go")
    left.end()
    assert new.fraction == 0.86


def test_out_of_time_the_value_stays_the_users_own(site):
    memory_left_behind(site)
    site.configure(SHORTEST_TIMEOUT)
    new = site.launch("new", site.vllm(0.86))
    new.process.wait(60)
    assert "out of time" in new.said
    assert "GPU memory utilization (0.86" in new.log
