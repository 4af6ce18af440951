"""Real Compose reads the files, and the rewritten command is run against a mock socket."""

import os

import pytest

from sidecar.core.launches import Changes
from sidecar.launch.container.shape import GUARD_MOUNT
from tests.support import container_client
from tests.support.recording_engine import GUARD, command, fractions, resolved, rewritten, start, write_model

IMAGE = "vllm/vllm-openai:v0.20.2"
SERVICE = f"services:\n  llm:\n    image: {IMAGE}\n    network_mode: host\n"
VARIABLE = 'command: ["m", "--gpu-memory-utilization", "${SHARE:-0.9}"]'


@pytest.fixture
def compose(compose_program, engine, tmp_path):
    """`compose(arguments, *lines of the service)` gives the command."""
    env = {"DOCKER_HOST": engine.address, "HOME": os.environ.get("HOME", "/")}
    engine.images[IMAGE] = {"Id": "sha256:1", "Config": {"Entrypoint": ["vllm", "serve"], "Env": ["PYTHONPATH=/own"]}}

    def make(arguments, *lines, before="", **options):
        (tmp_path / "compose.yaml").write_text(SERVICE + "".join(f"    {line}\n" for line in lines))
        return command(f"{before} {compose_program} {arguments}", tmp_path, **env, **options)

    return make


def created(engine, launch, **options):
    done = start(launch, rewritten(launch, **options))
    assert "the mock starts nothing" in done.stderr
    return engine.created[-1]


@pytest.mark.parametrize(
    ("line", "before"),
    [
        (VARIABLE, ""),
        (VARIABLE, "env SHARE=0.9"),
        ("command: m --gpu_memory_utilization=$FROM_FILE", ""),
        ("command: >\n      m --max-model-len ${LENGTH:-4096}\n      --gpu-memory-utilization\n      ${FROM_FILE}", ""),
    ],
)
def test_up_takes_the_value_through_the_services_variable(compose, engine, tmp_path, line, before):
    (tmp_path / ".env").write_text("FROM_FILE=0.9\n")
    launch = compose("up --force-recreate llm", "gpus: all", line, before=before)
    found = resolved(launch)
    assert (found.launcher, found.args.utilization, found.gpus, found.takes_guard) == ("compose", 0.9, [0], False)
    assert fractions([word.replace("_", "-") for word in created(engine, launch)["Cmd"]]) == [0.8]


def test_the_edit_that_the_remedy_gives_works(compose, engine):
    launch = compose("up llm", "gpus: all", "command: m --gpu-memory-utilization 0.85")
    remedy, new = resolved(launch).remedy, rewritten(launch)
    assert (new.argv, new.env) == (launch.argv, {})
    edited = compose("up llm", "gpus: all", f"command: m {remedy.split()[1]}")
    assert resolved(edited).args.utilization == 0.85
    assert fractions(created(engine, edited)["Cmd"]) == [0.8]


def test_a_variable_that_a_later_file_overrides_is_not_used(compose, tmp_path):
    (tmp_path / "more.yaml").write_text("services:\n  llm:\n    command: m --gpu-memory-utilization 0.7\n")
    found = resolved(compose("-f compose.yaml -f more.yaml up llm", "gpus: all", VARIABLE))
    assert (found.args.utilization, found.takes_value) == (0.7, False)


@pytest.mark.parametrize(
    ("arguments", "line"), [("run --rm -T llm", VARIABLE), ("run -T llm other --port 9", "command: m")]
)
def test_run_takes_every_change(compose, engine, arguments, line):
    made = created(engine, compose(arguments, "gpus: all", line))
    assert fractions(made["Cmd"]) == [0.8]
    assert {f"PYTHONPATH={GUARD_MOUNT}:/own", "SIDECAR_GUARD=full", "NCCL_BUFFSIZE=1024"} <= set(made["Env"])
    assert made["HostConfig"]["Binds"] == [f"{GUARD.host_folder}:{GUARD_MOUNT}:ro"]


@pytest.mark.parametrize(
    ("line", "gpus", "options"),
    [
        ("gpus: [{count: 3}]", [0, 1], ["--gpus", "3"]),
        ("deploy: {resources: {reservations: {devices: [{capabilities: [gpu]}]}}}", [0, 1], ["--gpus", "all"]),
        (
            "deploy: {resources: {reservations: {devices: [{device_ids: ['2', '3'], capabilities: [gpu]}]}}}",
            [2, 3],
            ["--gpus", '"device=2,3"'],
        ),
        ("devices: [nvidia.com/gpu=all]", [0, 1], ["--device", "nvidia.com/gpu=all"]),
        ("runtime: runc", [], ["--runtime", "runc"]),
    ],
)
def test_gpus_in_every_spelling(compose, line, gpus, options):
    found = resolved(compose("up", line, "command: m -tp 2"), 4, may_run=False)
    assert (found.gpus, found.container.gpu_options) == (gpus, options)


def test_the_resolved_service_gives_files_variables_and_the_url(compose, tmp_path):
    write_model(tmp_path / "files" / "m")
    lines = [
        "gpus: all",
        "command: /data/m --port 9",
        "volumes: [./files:/data]",
        "environment: {CUDA_VISIBLE_DEVICES: 1, A: $$B}",
    ]
    found = resolved(compose("-p ours up db -t 5 llm", *lines, "\n  db: {image: redis}"), may_run=False)
    assert (found.gpus, found.env["A"], found.size.own_length, found.url) == ([1], "$B", 4096, "http://127.0.0.1:9")
    assert (found.container.service, found.container.compose) == ("llm", ["--project-name", "ours"])


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("up --no-recreate llm", "--no-recreate"),
        ("up missing", "could not read"),
        ("-f nowhere.yaml up llm", "could not read"),
    ],
)
def test_where_the_value_would_not_arrive_nothing_is_changed(compose, arguments, reason):
    launch = compose(arguments, "gpus: all", VARIABLE)
    assert reason in resolved(launch).obstacle and rewritten(launch).env == {}


def test_behind_sudo_the_variable_needs_env(compose, engine, tmp_path):
    container_client.install(tmp_path / "bin")
    for name in ("docker", "podman"):
        (tmp_path / "bin" / name).unlink()
    launch = compose(
        "up llm",
        "gpus: all",
        VARIABLE,
        before=f"sudo env DOCKER_HOST={engine.address} HOME={os.path.expanduser('~')}",
        path=[tmp_path / "bin"],
    )
    assert fractions(created(engine, launch, changes=Changes(utilization=0.8))["Cmd"]) == [0.8]
