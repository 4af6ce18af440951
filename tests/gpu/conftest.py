"""Each test with `machine` runs on the simulator, and with real vLLM where that is found."""

import pytest

from sidecar.sim.host import H100
from tests.support.machines import RealMachine, SimulatedMachine
from tests.support.processes import wait_for


@pytest.fixture
def simulated_vllm():
    return "0.20.2"


@pytest.fixture(params=["simulated", pytest.param("real", marks=[pytest.mark.gpu, pytest.mark.xdist_group("gpu")])])
def machine(request, sim, simulated_vllm, tmp_path):
    is_real = request.param == "real"
    machine = RealMachine(tmp_path) if is_real else SimulatedMachine(sim([H100], vllm_version=simulated_vllm))
    machine.settings, machine.config = tmp_path / "settings.yaml", tmp_path / "llama-swap.yaml"
    machine.settings.touch()
    machine.config.touch()
    machine.env |= {"SIDECAR_CONFIG": str(machine.settings), "SIDECAR_SWAP_CONFIG": str(machine.config)}
    wait_for(lambda: not machine.gpu().holders, "an idle card")
    return machine
