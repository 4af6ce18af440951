"""The real Docker client, against a mock socket: it must read a command as the sidecar does."""

import re
import subprocess
from datetime import datetime, timezone

import pytest

from sidecar.core.launches import Changes
from sidecar.core.plans import Plan
from sidecar.core.readings import ProcessId
from sidecar.core.records import LaunchRecord
from sidecar.core.secrets import mask_argv
from sidecar.launch.container.lookup import find_containers
from sidecar.launch.container.run import SWITCHES, WITH_VALUE
from sidecar.launch.container.shape import GUARD_MOUNT
from tests.support.recording_engine import GUARD, command, fractions, resolved, rewritten, start

IMAGE = "vllm/vllm-openai:latest"


@pytest.fixture
def call(docker, engine, tmp_path):
    engine.images[IMAGE] = {"Id": "sha256:1", "Config": {"Entrypoint": ["vllm", "serve"], "Env": ["PYTHONPATH=/own"]}}
    return lambda line, **env: command(f"{docker} {line}", tmp_path, DOCKER_HOST=engine.address, HOME=tmp_path, **env)


def created(engine, launch, changes):
    done = start(launch, rewritten(launch, changes))
    assert "the mock starts nothing" in done.stderr
    return engine.created[-1]


@pytest.mark.parametrize(
    ("flags", "own_path"),
    [
        ("run --rm --init --name a -p 9:8000 --ipc host --gpus all", "/own"),
        ("container run -ie A=1 -eB=2 -e=C=3 --env=D --rm=true -m 1g --gpus=1", "/own"),
        ("--log-level error run --gpus 'device=1' --env-file vars -l --rm -h box --", "/from/file"),
        ("run --gpus '\"device=0,1\"' --env-file=vars -ePYTHONPATH=/mine -w /x", "/mine"),
    ],
)
def test_the_request_differs_only_by_the_changes(call, engine, tmp_path, flags, own_path):
    (tmp_path / "vars").write_bytes(b'# note\r\nQUOTED="a b"\r\n  PYTHONPATH=/from/file\nD\nUNSET\n')
    launch = call(f"{flags} {IMAGE} m -e x --gpu-memory-utilization 0.9", D="4")
    before = created(engine, launch, Changes())
    after = created(engine, launch, Changes(utilization=0.8, env={"N": "1"}, guard="pin"))
    env_before, env_after = (
        dict(each.split("=", 1) for each in made["Env"] or [] if "=" in each) for made in (before, after)
    )
    assert resolved(launch, may_run=False).env == {"PYTHONPATH": "/own"} | env_before
    assert env_after == env_before | {"N": "1", "PYTHONPATH": f"{GUARD_MOUNT}:{own_path}", "SIDECAR_GUARD": "pin"}
    assert after["Cmd"][:-1] == before["Cmd"][:-1] and fractions(after["Cmd"]) == [0.8]
    assert after["HostConfig"] == before["HostConfig"] | {"Binds": [f"{GUARD.host_folder}:{GUARD_MOUNT}:ro"]}
    assert {key for key in after if after[key] != before[key]} <= {"Env", "Cmd", "HostConfig", "Labels"}
    assert "/images/create" not in engine.paths


@pytest.mark.parametrize(
    "value", ["all", "2", "count=3", "device=2", '"device=1,3"', "driver=nvidia,capabilities=compute"]
)
def test_gpu_requests_are_read_alike(call, engine, value):
    launch = call(f"run --gpus '{value}' llama.cpp")
    (request,) = created(engine, launch, Changes())["HostConfig"]["DeviceRequests"]
    expected = [*map(int, request["DeviceIDs"] or range(request["Count"] if request["Count"] >= 0 else 4))]
    assert resolved(launch, 4).gpus == expected


@pytest.mark.parametrize(("runtime", "gpus"), [("runc", []), ("nvidia", [1])])
def test_the_default_runtime_is_asked(call, engine, runtime, gpus):
    engine.runtime = runtime
    assert resolved(call(f"run -e NVIDIA_VISIBLE_DEVICES=1 {IMAGE} m"), may_run=False).gpus == gpus


def test_each_flag_in_the_clients_help_has_a_value_or_not_as_the_sidecar_thinks(call):
    launch = call("run --help")
    text = subprocess.check_output(launch.argv, env=launch.env, text=True)
    flags = re.findall(r"(?m)^ {2,6}(?:(-\w), )?(--[\w-]+)( [\w-]+)?  ", text)
    assert len(flags) > 80
    for short, long, value in flags:
        assert not {short, long} & (SWITCHES if value else WITH_VALUE)


def running(engine, letter, seconds, name="x", labels=None, cmd=("m",)):
    engine.containers.append(
        {
            "Id": letter * 64,
            "Name": f"/{name}",
            "Created": datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.123456789Z"),
            "Config": {"Image": IMAGE, "Labels": labels or {}, "Cmd": cmd},
        }
    )


def record_of(launch, changes):
    return LaunchRecord(
        model="m",
        time=1000,
        boot="",
        began=50,
        launched=60,
        leader=ProcessId(1, 0),
        argv=mask_argv(launch.argv),
        container=resolved(launch, may_run=False).container,
        plan=Plan(model="m", verdict="corrected", argv=rewritten(launch, changes).argv),
    )


def test_a_container_is_found_by_its_name(call, engine):
    running(engine, "a", 1011, "qwen-big")
    running(engine, "b", 1011, "qwen")
    assert find_containers(record_of(call(f"run --name qwen {IMAGE} m"), Changes())) == ["b" * 64]


def test_an_answer_that_cannot_be_read_is_reported(call, engine):
    running(engine, "a", 1011, "qwen")
    record, problems = record_of(call(f"run --name qwen {IMAGE} m"), Changes()), []
    engine.containers[0]["Config"]["Entrypoint"] = "vllm serve"  # as Podman 4 gives it
    assert (find_containers(record, problems.append), problems) == (["a" * 64], [])
    engine.containers[0]["Config"]["Cmd"] = "m"
    assert find_containers(record, problems.append) == []
    assert "cannot be read: Expected `array | null`, got `str`" in problems[0]


def test_a_container_is_found_by_the_label_but_an_earlier_launchs_is_not(call, engine):
    launch, changes = call(f"run --gpus all {IMAGE} m"), Changes(utilization=0.8)
    labels = created(engine, launch, changes)["Labels"]
    running(engine, "a", 1005, labels=labels)
    running(engine, "b", 1011)
    running(engine, "c", 1012, labels=labels)
    assert find_containers(record_of(launch, changes)) == ["c" * 64]


def test_an_unchanged_launch_is_found_by_image_command_and_time(call, engine):
    record = record_of(call(f"run {IMAGE} m --api-key abcdefgh"), Changes())
    running(engine, "a", 900, cmd=["m", "--api-key", "abcdefgh"])
    running(engine, "b", 1011, cmd=["other"])
    assert find_containers(record) == []
    running(engine, "c", 1012, cmd=["m", "--api-key", "abcdefgh"])
    assert find_containers(record) == ["c" * 64]


def test_a_compose_service_is_found_within_its_project(call, engine):
    for letter, project in (("a", "theirs"), ("b", "ours")):
        running(engine, letter, 1, labels={"com.docker.compose.project": project, "com.docker.compose.service": "llm"})
    assert find_containers(record_of(call("compose -p ours -f missing.yaml up llm"), Changes())) == ["b" * 64]
