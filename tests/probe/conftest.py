import pytest


@pytest.fixture
def host(sim, monkeypatch):
    """Four simulated cards, which this process sees too."""
    host = sim(4)
    for name, value in host.seams.items():
        monkeypatch.setenv(name, value)
    return host
