import os
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from tests.support import llama_swap
from tests.support.site import Site
from tests.support.standins import write_standins

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--stand-ins", action="store_true", help="use llama-swap's stand-in even if it is on PATH")


@pytest.fixture(scope="session", autouse=True)
def standins(request, tmp_path_factory):
    """Puts stand-ins for llama-swap and vllm-wrapper on PATH, behind any real ones."""
    folders = [os.environ["PATH"], str(write_standins(tmp_path_factory.mktemp("standins")))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", ":".join(reversed(folders) if request.config.getoption("--stand-ins") else folders))
        yield


@pytest.fixture(autouse=True)
def isolated(tmp_path_factory, monkeypatch):
    """No test sees this machine's state or settings, or a llama-swap that it did not start."""
    folder = tmp_path_factory.mktemp("isolated")
    (folder / "settings.yaml").touch()
    (folder / "llama-swap.yaml").touch()
    monkeypatch.setenv("SIDECAR_STATE_DIR", str(folder / "state"))
    monkeypatch.setenv("SIDECAR_CONFIG", str(folder / "settings.yaml"))
    monkeypatch.setenv("SIDECAR_SWAP_CONFIG", str(folder / "llama-swap.yaml"))
    for name in ("CUDA_VISIBLE_DEVICES", "SIDECAR_TOKEN", "NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def sim(tmp_path, isolated):
    """`sim(count)` makes a simulated host of that many RTX 3090s, or `sim(cards)` one of the given cards."""
    from sidecar.sim.host import RTX_3090, SimHost

    hosts = []

    def make(gpus=1, **options):
        cards = [RTX_3090] * gpus if isinstance(gpus, int) else gpus
        hosts.append(SimHost(tmp_path / f"host{len(hosts)}", cards, **options))
        return hosts[-1]

    yield make
    for host in hosts:
        host.close()


@pytest.fixture
def site(sim):
    """Two cards, quick samples and no probe."""
    with Site(sim(2), sample_interval=0.2, probe=False) as site:
        yield site


@pytest.fixture
def deploy(sim, tmp_path, monkeypatch):
    """`deploy(gpus)` takes what `sim` does, and makes a site that probes, and whose engines start step by step."""
    monkeypatch.setenv("SIM_STEP_SECONDS", "0.3")
    settings = {"derived_config": str(tmp_path / "derived.yaml"), "sample_interval": 0.5}
    with ExitStack() as stack:
        yield lambda gpus=1: stack.enter_context(Site(sim(gpus), **settings))


@pytest.fixture
def llama_swap_binary():
    return llama_swap.binary()
