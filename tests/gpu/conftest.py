"""Each test with `machine` runs on the simulator, and with real vLLM where that is found."""

import pytest

from sidecar.sim.host import H100
from tests.support.machines import RealMachine, SimulatedMachine
from tests.support.processes import wait_for


@pytest.fixture(params=["simulated", pytest.param("real", marks=[pytest.mark.gpu, pytest.mark.xdist_group("gpu")])])
def machine(request, sim, tmp_path):
    machine = RealMachine(tmp_path) if request.param == "real" else SimulatedMachine(sim([H100]))
    machine.settings, machine.config = tmp_path / "settings.yaml", tmp_path / "llama-swap.yaml"
    machine.settings.touch()
    machine.config.touch()
    machine.env |= {"SIDECAR_CONFIG": str(machine.settings), "SIDECAR_SWAP_CONFIG": str(machine.config)}
    wait_for(lambda: not machine.gpu().holders, "an idle card")
    return machine
