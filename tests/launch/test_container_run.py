"""`docker run` and `podman run` against a stand-in client that runs the recording engine."""

import hashlib
import json

import pytest

from sidecar.core.launches import Changes
from sidecar.core.settings import ModelSettings
from sidecar.launch.container import client, shape
from sidecar.launch.container.shape import GUARD_MOUNT
from sidecar.launch.guard import GuardFiles
from sidecar.launch.shapes import describe
from sidecar.state.store import Store
from tests.support import container_client
from tests.support.recording_engine import (
    GUARD,
    cards,
    command,
    fractions,
    received,
    resolved,
    rewritten,
    write_model,
    write_program,
)

OFFICIAL = "vllm/vllm-openai:v0.11.0"


class Host:
    def __init__(self, folder, prefix, address):
        self.folder, self.address = folder, address
        passing = str(write_program(folder / "entry.sh", '#!/bin/sh\nexec "$@"\n'))
        serving = str(write_program(folder / "serve.sh", '#!/bin/sh\nexec vllm serve "$@"\n'))
        env = [f"PATH={prefix}/bin:/bin", "PYTHONPATH=/own", "NVIDIA_VISIBLE_DEVICES=all"]
        starts = {
            OFFICIAL: (["vllm", "serve"], None),
            "old": (["python3", "-m", "vllm.entrypoints.openai.api_server"], None),
            "base": ([passing], ["bash"]),
            "vllm-custom": ([serving], None),
            "preset": (["vllm", "serve"], ["m"]),
            "vllm-shell": (["/bin/sh", "-c", "vllm serve m --gpu-memory-utilization ${SHARE:-0.9}"], None),
        }
        self.images = {
            name: {"Id": f"sha256:{number}", "Config": {"Entrypoint": entrypoint, "Cmd": cmd, "Env": env}}
            for number, (name, (entrypoint, cmd)) in enumerate(starts.items())
        }
        self.set()

    def set(self, **world):
        self.calls = container_client.install(self.folder / "bin", self.images, **{"runtime": "runc", **world})

    def command(self, line, **env):
        return command(line, self.folder, path=[self.folder / "bin"], **{"DOCKER_HOST": self.address, **env})

    def runs(self):
        return [call for call in self.calls() if call[1] == "run"]


@pytest.fixture
def host(tmp_path, prefix, engine):
    return Host(tmp_path, prefix, engine.address)


@pytest.mark.parametrize(
    "line",
    [
        f"docker run --rm --name a --gpus all {OFFICIAL} m --gpu-memory-utilization 0.9",
        "docker run --gpus all old --model m",
        "podman run --device nvidia.com/gpu=all base vllm serve m",
        "sudo docker run --gpus all base env A=1 python3 -m vllm.entrypoints.openai.api_server",
        "docker run --gpus all --entrypoint vllm base serve m",
        "docker run --gpus all --entrypoint python3 old -m vllm.entrypoints.openai.api_server --model m",
    ],
)
def test_every_change_reaches_the_engine(host, line):
    argv, env = received(host.command(line))
    assert fractions(argv) == [0.8]
    assert (env["PYTHONPATH"], env["SIDECAR_GUARD"], env["NCCL_BUFFSIZE"]) == (f"{GUARD_MOUNT}:/own", "full", "1024")
    assert json.loads(env["MOUNTS"]) == [f"{GUARD.host_folder}:{GUARD_MOUNT}:ro"]


def test_sglang_in_an_image(host):
    launch = host.command("podman run --device nvidia.com/gpu=1 base python3 -m sglang.launch_server --model-path m")
    assert fractions(received(launch)[0], "--mem-fraction-static") == [0.8]
    assert resolved(launch).installation.version == "0.5.10"


def test_the_clients_environment_stays_outside(host):
    launch = host.command("docker run --gpus all -e PYTHONPATH old", PYTHONPATH="/mine", CUDA_VISIBLE_DEVICES="1")
    assert resolved(launch).gpus == [0]
    assert received(launch)[1]["PYTHONPATH"] == f"{GUARD_MOUNT}:/mine"


def test_only_a_changed_command_without_a_name_gets_a_label(host):
    unnamed, named = host.command("docker run --gpus all old"), host.command("docker run --name a --gpus all old")
    assert rewritten(unnamed, Changes()).argv == unnamed.argv
    assert "--label" in rewritten(unnamed, Changes(utilization=0.8)).argv
    assert rewritten(named, Changes(utilization=0.8)).argv[:-1] == named.argv


def test_no_guard_without_its_path_on_the_host(host):
    launch = host.command("docker run --gpus all old")
    assert rewritten(launch, Changes(guard="full"), GuardFiles("/state/guard", None)).argv == launch.argv


def test_an_image_is_read_once_by_its_id_and_never_pulled(host):
    launch, store = host.command("sudo docker run --gpus all old"), Store(None)
    assert resolved(launch, store=store, may_run=False).installation is None and not host.runs()
    for may_run in (True, True, False):
        assert resolved(launch, store=store, may_run=may_run).installation.version == "0.20.2"
    (run,) = host.runs()
    assert "--pull=never" in run and "--gpus" not in run and "sha256:1" in run
    assert all(call[1] == "-n" for call in host.calls() if call[0] == "sudo")
    host.images["old"]["Id"] = "sha256:moved"
    host.set()
    assert resolved(launch, store=store).container.image_id == "sha256:moved" and len(host.runs()) == 2


def test_an_image_that_cannot_be_read_is_not_tried_at_every_launch(host):
    host.images[OFFICIAL]["Config"]["Env"] = ["PATH=/nowhere"]
    host.set()
    launch, store = host.command(f"docker run --gpus all {OFFICIAL} m"), Store(None)
    assert [resolved(launch, store=store).installation.version for _ in range(2)] == ["0.11.0"] * 2
    assert len(host.runs()) == 1


@pytest.mark.parametrize(
    ("start", "snap", "takes_guard"),
    [
        ("docker", False, True),
        ("docker", True, False),
        ("sudo -u root podman", True, True),
        ("sudo -u models podman", False, False),
        ("sudo -E --user=models podman", False, False),
    ],
)
def test_no_guard_where_its_mount_could_stop_the_container(host, monkeypatch, start, snap, takes_guard):
    monkeypatch.setattr(client, "_SNAP", str(host.folder if snap else host.folder / "missing"))
    found = describe(host.command(f"{start} run --gpus all {OFFICIAL} m"), ModelSettings())
    assert (found.takes_value, found.takes_guard) == (True, takes_guard)


def test_a_missing_image_gets_the_value_but_no_guard(host):
    found = resolved(host.command("docker run --gpus all vllm/vllm-openai:v0.27.1-cu130 m"))
    assert (found.takes_value, found.takes_guard, found.installation.regime) == (True, False, "C3")
    assert not host.runs()


def test_describing_asks_the_client_nothing(host):
    found = describe(host.command(f"docker run --gpus all -p 127.0.0.2:9:8000 {OFFICIAL} m -tp 2"), ModelSettings())
    assert (found.engine, found.args.tp, found.url, host.calls()) == ("vllm", 2, "http://127.0.0.2:9", [])


def test_a_client_that_hangs_is_given_up(host):
    host.set(hangs=True)
    assert client.ask([str(host.folder / "bin" / "docker"), "info"], seconds=0.2) is None


def test_a_client_that_others_can_replace_is_not_run(host):
    (host.folder / "bin" / "docker").chmod(0o777)
    assert resolved(host.command("docker run --gpus all old")).container.image_id is None and host.calls() == []


@pytest.mark.parametrize(
    ("rest", "remedy"),
    [
        ("preset", "after the image"),
        ("vllm-custom m", "add --gpu-memory-utilization"),
        ("vllm-shell --gpu-memory-utilization 0.9", "value_env"),
        ("base sh -c 'vllm serve m'", "value_env"),
    ],
)
def test_where_a_flag_might_not_arrive_only_the_guard_is_added(host, rest, remedy):
    launch = host.command(f"docker run --gpus all {rest}")
    assert remedy in resolved(launch, guard="off").remedy
    assert rewritten(launch, Changes(utilization=0.8)).argv == launch.argv
    guarded = " ".join(rewritten(launch).argv)
    assert resolved(launch).guard_only and "-e SIDECAR_GUARD=full" in guarded and "0.8" not in guarded


@pytest.mark.parametrize(
    ("rest", "settings"),
    [
        ("vllm-custom m --gpu-memory-utilization 0.9", {}),
        ("-e SHARE=0.95 vllm-shell", {"value_env": "SHARE"}),
        ("-eSHARE=0.95 vllm-shell", {"value_env": "SHARE"}),
        ("vllm-custom m --gpu-memory-utilization=0.9", {"value_flag": "--gpu-memory-utilization"}),
    ],
)
def test_the_remedies_work(host, rest, settings):
    assert fractions(received(host.command(f"docker run --gpus all {rest}"), **settings)[0]) == [0.8]


@pytest.mark.parametrize(
    ("line", "gpus"),
    [
        ("docker run --gpus 2", [0, 1]),
        ("docker run --gpus '\"device=1,GPU-dddddddd-0\"'", [1, 3]),
        ("docker run --gpus '\"device=3,1\"'", [1, 3]),
        ("docker run --gpus '\"device=1,2,3\"' -e CUDA_VISIBLE_DEVICES=2,0", [3, 1]),
        ("docker run --gpus '\"device=3,2,1\"'", None),
        ("docker run --gpus '\"device=2,3\"' --privileged", [0, 1]),
        ("docker run --gpus device=0,1", None),
        ("docker run --gpus device=0:1", None),
        ("docker run --runtime nvidia", [0, 1]),
        ("docker run --runtime=nvidia -e NVIDIA_VISIBLE_DEVICES=2,3", [2, 3]),
        ("docker run --runtime nvidia -e NVIDIA_VISIBLE_DEVICES=void", []),
        ("docker run --device /dev/nvidia1", None),
        ("docker run", []),
        ("podman run --device nvidia.com/gpu=2 --device=nvidia.com/gpu=3", [2, 3]),
        ("podman run --gpus all", [0, 1]),
        ("podman run --device /dev/dri", []),
    ],
)
def test_gpus_in_every_spelling(host, line, gpus):
    found = resolved(host.command(f"{line} old -tp 2"), cards(4), may_run=False)
    assert (found.gpus, found.takes_value) == (gpus, bool(gpus))


def test_an_images_own_unknown_value_is_not_replaced(host):
    found = resolved(host.command("docker run --gpus all vllm-shell"), value_env="SHARE")
    assert not found.takes_value and "give SHARE" in found.remedy


def test_nvidia_as_the_default_runtime_gives_cards_without_a_flag(host):
    host.set(runtime="nvidia")
    assert resolved(host.command("docker run old"), may_run=False).gpus == [0]


def test_the_probe_is_given_the_same_cards_and_no_secret(host):
    line = "docker run --gpus device=1 --ipc=host --shm-size 1g -e HF_TOKEN=secret -v /a:/b --name a old"
    container = resolved(host.command(line), may_run=False).container
    assert container.gpu_options == ["--gpus", "device=1", "--ipc", "host", "--shm-size", "1g"]
    assert container.client == ["/usr/bin/env", f"DOCKER_HOST={host.address}", f"{host.folder}/bin/docker"]


@pytest.mark.parametrize("mount", ["-v {0}:/data:ro", "-v ./files:/data", "--mount type=bind,src={0},target=/data"])
def test_files_are_read_through_the_mounts(host, mount):
    write_model(host.folder / "files" / "m")
    (host.folder / "files" / "c.yaml").write_text("tensor-parallel-size: 2\n")
    line = f"docker run --gpus all {mount.format(host.folder / 'files')} -w /data {OFFICIAL} /data/m --config c.yaml"
    found = resolved(host.command(line), may_run=False)
    assert (found.gpus, found.size.own_length) == ([0, 1], 4096)


def test_a_file_of_this_host_is_not_taken_for_the_containers(host, monkeypatch):
    model = write_model(host.folder / "m")
    assert resolved(host.command(f"docker run --gpus all {OFFICIAL} {model}"), may_run=False).size is None
    monkeypatch.setattr(client, "_in_container", lambda: True)
    monkeypatch.setattr(client, "_is_mounted_from_outside", lambda _: True)
    monkeypatch.setattr(shape, "on_host_network", lambda: False)
    sibling = host.command(f"docker run --gpus all -p 9:8000 -v {model}:/m {OFFICIAL} /m")
    found = resolved(sibling, may_run=False)
    assert (found.size, found.url, found.takes_value) == (None, None, True)
    assert resolved(sibling, may_run=False, model_path=str(model)).size.own_length == 4096
    monkeypatch.setattr(shape, "on_host_network", lambda: True)
    assert resolved(sibling, may_run=False).url == "http://127.0.0.1:9"


@pytest.mark.parametrize(
    ("root", "point", "outside"), [("/docker.sock", "/run/docker.sock", True), ("/", "/run", False)]
)
def test_a_socket_from_outside_is_told_from_a_nested_engines(root, point, outside):
    mountinfo = f"1 0 0:1 /sub / rw - overlay overlay rw\n2 1 0:2 {root} {point} rw - tmpfs tmpfs rw\n"
    assert client.is_bind_mounted("/run/docker.sock", mountinfo) == outside


@pytest.mark.parametrize(
    ("start", "gpus"),
    [
        ("docker -H ssh://box.invalid", []),
        ("docker --context far", []),
        ("docker -H tcp://box.invalid:1", None),
        ("podman --remote", None),
    ],
)
def test_an_engine_elsewhere_is_not_planned(host, start, gpus):
    meta = host.folder / "contexts" / "meta" / hashlib.sha256(b"far").hexdigest() / "meta.json"
    write_program(meta, json.dumps({"Endpoints": {"docker": {"Host": "ssh://box.invalid"}}}))
    launch = host.command(f"{start} run --gpus all {OFFICIAL} m", DOCKER_CONFIG=host.folder)
    assert resolved(launch).gpus == gpus and rewritten(launch).argv == launch.argv
