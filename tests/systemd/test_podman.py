"""Launches through real Podman."""

import json
import shutil

import pytest

from tests.systemd.guest import GPUS, IMAGE, MODEL, USER, VLLM

pytestmark = [pytest.mark.xdist_group("guest"), pytest.mark.timeout(600)]

SIMULATION = "/opt/tools/bin/python -c 'import sys; from sidecar.sim.gpus import SimGpus"
OPTIONS = f"--rm --device nvidia.com/gpu=0 -v {MODEL}:/model:ro"
ROOTLESS = f"podman run {OPTIONS} -p 127.0.0.1:${{PORT}}:8000"
FLAGS = f"{IMAGE} /model --gpu-memory-utilization 0.9 --host 0.0.0.0 --distributed-executor-backend mp"


@pytest.fixture(scope="module", autouse=True)
def image(guest):
    changes = f"""-c 'ENTRYPOINT ["{VLLM}", "serve"]' -c 'ENV PATH=/srv/sim/venv/bin' -c 'ENV SIM_HOST={GPUS}'"""
    for user in (None, USER):
        guest.sh(f"podman rmi --all --force; podman import {changes} /srv/image.tar {IMAGE}", user)


@pytest.fixture(autouse=True)
def no_container_is_left(guest, service):
    yield
    service.systemctl("stop llama-swap || true")
    # With the host's PIDs, the end of a container's first process does not end the others.
    guest.sh(f"{SIMULATION}; print(*SimGpus().engine_pids())' | xargs -r kill -9 || true")
    for user in (None, USER):
        guest.run("podman rm --all --force --time=0", user)


@pytest.mark.parametrize(
    ("service", "command"),
    [
        ("user", f"{ROOTLESS} --name x {FLAGS}"),
        ("system", f"{ROOTLESS} --name x {FLAGS}"),
        ("system", f"{ROOTLESS} {FLAGS}".replace("podman", "podman --cgroup-manager=cgroupfs")),
    ],
    ids=["user", "system", "system-with-no-name-or-cgroup"],
    indirect=["service"],
)
def test_a_rootless_containers_memory_is_its_models_and_the_guard_is_mounted(guest, service, command):
    service.write_config({"m": command})
    service.start()
    service.write_settings(guard="pin", probe=False)
    service.install()
    launch = service.works()
    assert launch["seen"]["containers"]
    assert any(word.endswith("-guard:ro") for word in launch["plan"]["argv"]), json.dumps(launch["plan"])
    log = guest.run(f"curl --silent --max-time 1 {service.url}/logs/stream/m").stdout
    assert "sidecar guard" in log.lower().replace("_", " "), log


def test_a_rootful_containers_memory_is_its_models(guest, service):
    """In the guest it can have no cgroup, and so must have PIDs of its own. The test books its memory for it."""
    options = "--cgroups=disabled --pid=private --network=host -v /srv/swap/gpus:/gpus -e SIM_HOST=/gpus"
    service.write_config({"m": f"sudo podman run {OPTIONS} {options} --name x {FLAGS} --port ${{PORT}}"})
    guest.sh("cp -a /srv/gpus /srv/swap/gpus")
    service.start("ExecStop=sudo podman rm --force --time=1 x")
    service.write_settings(probe=False)
    service.install()
    assert service.ask() < 0.9
    guest.sh(f"{SIMULATION}; SimGpus().allocate(0, 18 << 30, pid=int(sys.argv[1]))' $(pgrep VLLM::EngineCor)")
    service.works()


def test_podman_compose_gets_advice_that_it_can_follow(guest, service):
    engine = {"image": IMAGE, "command": "/model --gpu-memory-utilization 0.9", "devices": ["nvidia.com/gpu=0"]}
    guest.write("/srv/swap/compose.yaml", json.dumps({"services": {"vllm": engine}}))
    service.write_config({"m": "env PORT=${PORT} podman-compose -f /srv/swap/compose.yaml up vllm"})
    said = " ".join(guest.sh(f"sidecar plan m --swap-config {service.config}", USER).split())
    assert "`podman run`" in said and "with `config`" not in said


@pytest.mark.parametrize("service", ["user"], indirect=True)
def test_that_advice_works_with_dockers_compose(guest, service):
    program = shutil.which("docker-compose") or pytest.skip("needs docker-compose")
    shutil.copy(program, guest.path("/usr/local/bin/docker-compose"))
    engine = {
        "image": IMAGE,
        "command": "/model --gpu-memory-utilization ${FRACTION:-0.9} --port ${PORT}",
        "network_mode": "host",
        "volumes": [f"{MODEL}:/model:ro", f"{GPUS}:{GPUS}"],
    }
    guest.write("/srv/swap/compose.yaml", json.dumps({"services": {"vllm": engine}}))
    socket = guest.sh("systemctl --user start podman.socket; echo $XDG_RUNTIME_DIR/podman/podman.sock", USER).strip()
    compose = "docker-compose -f /srv/swap/compose.yaml up vllm"
    service.write_config({"m": f"env PORT=${{PORT}} DOCKER_HOST=unix://{socket} {compose}"})
    service.start()
    service.write_settings(probe=False, models={"m": {"gpus": [0]}})
    service.install()
    assert service.works()["seen"]["containers"]
