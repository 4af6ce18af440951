import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(tmp_path_factory, monkeypatch):
    """No test sees this machine's state or settings, or a llama-swap that it did not start."""
    folder = tmp_path_factory.mktemp("isolated")
    (folder / "settings.yaml").touch()
    (folder / "llama-swap.yaml").touch()
    monkeypatch.setenv("SIDECAR_STATE_DIR", str(folder / "state"))
    monkeypatch.setenv("SIDECAR_CONFIG", str(folder / "settings.yaml"))
    monkeypatch.setenv("SIDECAR_SWAP_CONFIG", str(folder / "llama-swap.yaml"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def sim(tmp_path, isolated):
    """`sim(count)` makes a simulated host of that many RTX 3090s, or `sim(cards)` one of the given cards."""
    from sidecar.sim.host import RTX_3090, SimHost

    hosts = []

    def make(gpus=1):
        hosts.append(SimHost(tmp_path / f"host{len(hosts)}", [RTX_3090] * gpus if isinstance(gpus, int) else gpus))
        return hosts[-1]

    yield make
    for host in hosts:
        host.close()


@pytest.fixture
def llama_swap_binary():
    return os.environ.get("LLAMA_SWAP") or shutil.which("llama-swap") or pytest.skip("needs llama-swap on PATH")
