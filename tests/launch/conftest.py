import shutil
import subprocess

import pytest

from tests.support.docker_socket import mock_engine
from tests.support.recording_engine import install


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    return install(tmp_path_factory.mktemp("installed") / "venv")


@pytest.fixture
def engine(monkeypatch):
    """The mock of Docker's API. It is on this host, even where the tests run in a container."""
    monkeypatch.setattr("sidecar.launch.container.client._in_container", lambda: False)
    with mock_engine() as mock:
        monkeypatch.setenv("DOCKER_HOST", mock.address)
        yield mock


@pytest.fixture
def docker():
    return shutil.which("docker") or pytest.skip("needs the docker client")


@pytest.fixture
def compose_program(engine):
    if shutil.which("docker") and not subprocess.run(["docker", "compose", "version"], capture_output=True).returncode:
        return "docker compose"
    return shutil.which("docker-compose") or pytest.skip("needs `docker compose` or `docker-compose`")
