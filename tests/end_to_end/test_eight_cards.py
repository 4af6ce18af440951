"""A plugin's strays on eight cards, with empty state and no daemon."""

import pytest

from sidecar.core.units import MIB
from tests.support.processes import read_log
from tests.support.site import VALUE

LOST = 8 * 9 * 330 * MIB  # nine strays on the first card cost every card as much


@pytest.mark.parametrize(("guard", "least_back"), [("auto", 7 / 9), ("full", 0.95)])
def test_the_first_launch_serves_at_the_users_value(deploy, guard, least_back):
    site = deploy(8)
    site.host.plugin("patcher")
    site.settings["guard"] = guard
    site.add_model("m", tp=8, weights_mib=15_626, SIM_STEP_SECONDS=0)
    site.start(swap=False, daemon=False)
    assert site.ask("m")[VALUE] == 0.9
    free = [site.host.gpus.free(gpu) for gpu in range(8)]
    assert LOST - 8 * (max(free) - min(free)) >= least_back * LOST - 1


def test_without_the_guard_it_is_refused(deploy):
    site = deploy(8)
    site.host.plugin("patcher")
    site.settings["guard"] = "off"
    site.add_model("m", tp=8, weights_mib=15_626, SIM_STEP_SECONDS=0)
    site.start(swap=False, daemon=False)
    assert site.ask("m") is None
    assert "less than desired GPU memory utilization" in read_log(site.folder / "engine.log")
