"""From install to uninstall under real systemd, as a system unit and as a user unit."""

import subprocess

import pytest

from tests.systemd.guest import PROJECT, USER, build_wheel
from tests.systemd.service import ENGINE

RELEASE = "f28ba31"

pytestmark = [pytest.mark.xdist_group("guest"), pytest.mark.timeout(600)]
both_units = pytest.mark.parametrize("service", ["system", "user"], indirect=True)


@pytest.fixture(scope="session")
def released_wheels(guest, tmp_path_factory):
    archive = subprocess.run(["git", "-C", PROJECT, "archive", RELEASE], capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the released commit, {RELEASE}, in the clone")
    source = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-xC", source], input=archive.stdout, check=True)
    build_wheel(source, guest.path("/srv/released"))
    return "/srv/released"


@pytest.fixture
def released(guest, released_wheels):
    guest.install_package(released_wheels)
    # Its simulated NVML must read the files of today's simulated engine.
    guest.sh("cd /opt/tools/lib/*/site-packages/sidecar/sim; cp gpus.py nvml.py /opt/sidecar/lib/*/*/sidecar/sim")
    yield
    guest.install_package()


def what_runs(service):
    """A change of the derived config would stop the model a moment later."""
    pid = service.systemctl(f"show --value --property=MainPID {service.name}").strip()
    derived = service.guest.sh(f"stat --format=%y $(tail -zn1 /proc/{pid}/cmdline | tr -d '\\0')")
    return pid, derived, service.guest.sh("pgrep -f 'vllm serv[e]'")


@both_units
def test_install_launch_reboot_edit_and_uninstall(guest, service):
    service.start(flags="-watch-config")
    assert service.ask() is None
    written = guest.path(service.config).read_text()

    service.install()
    first = service.works()
    assert guest.path(service.config).read_text() == written
    ignored = guest.sh(f"grep SigIgn /proc/{first['leader']['pid']}/status").split()[1]
    assert not int(ignored, 16) & 1, "the engine has inherited the drop-in's ignored SIGHUP"

    guest.reboot()
    service.models()
    assert service.works()["id"] > first["id"]

    service.write_config({"edited": f"{ENGINE} --port ${{PORT}}"})
    guest.until(lambda: service.models() == ["edited"], "the edit to be loaded")
    service.works("edited")

    service.sidecar("uninstall --yes")
    assert service.models() == ["edited"]
    assert service.ask("edited") is None
    assert [path.name for path in guest.path(service.units).rglob("*sidecar*")] == []
    assert guest.run("pgrep -f 'sidecar serv[e]'").stdout == ""


@both_units
def test_an_upgrade_from_the_release_stops_no_model(guest, service, released):
    service.start(flags="-watch-config")
    service.write_settings(probe=False)
    service.install()
    assert service.ask() < 0.9
    before = what_runs(service)

    guest.install_package()
    service.systemctl("restart llama-swap-sidecar")
    guest.until(lambda: service.daemon()["models"].get("m", {}).get("state") == "ready", "the running model")
    assert service.ask() < 0.9
    assert what_runs(service) == before
    if service.for_user:  # in this guest, the released system unit's sandbox has the wrong boot ID
        service.until_recognised()
    assert "sidecar install" in guest.run("sidecar doctor", USER).stdout

    service.install()
    latest = service.works()
    assert [each for each in service.daemon("/launches")["launches"] if each["wrapped"] and each["id"] < latest["id"]]
    assert "sidecar install" not in guest.run("sidecar doctor", USER).stdout
