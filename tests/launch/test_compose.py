"""Real Compose reads the files, and the rewritten command is run against a mock socket."""

import json
import os
import shlex
from pathlib import Path

import pytest

from sidecar.core.guard import GuardReport, Rescue
from sidecar.core.launches import Changes
from sidecar.core.settings import ModelSettings
from sidecar.launch.container.shape import GUARD_MOUNT
from sidecar.launch.guard import GuardFiles
from sidecar.launch.shapes import resolve
from sidecar.state.store import Store
from sidecar.survey.guard_files import install_guard
from tests.support import container_client
from tests.support.processes import run_sidecar
from tests.support.recording_engine import GUARD, cards, command, fractions, resolved, rewritten, start, write_model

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
    assert (found.launcher, found.args.utilization, found.gpus, found.guard_only) == ("compose", 0.9, [0], False)
    assert fractions([word.replace("_", "-") for word in created(engine, launch, guard=None)["Cmd"]]) == [0.8]


def test_the_edit_that_the_remedy_gives_works(compose, engine):
    launch = compose("up llm", "gpus: all", "command: m --gpu-memory-utilization 0.85")
    remedy, new = resolved(launch, guard="off").remedy, rewritten(launch, guard=None)
    assert (new.argv, new.env) == (launch.argv, {})
    edited = compose("up llm", "gpus: all", f"command: m {remedy.split()[1]}")
    assert resolved(edited).args.utilization == 0.85
    assert fractions(created(engine, edited, guard=None)["Cmd"]) == [0.8]


def test_a_variable_that_a_later_file_overrides_is_not_used(compose, tmp_path):
    (tmp_path / "more.yaml").write_text("services:\n  llm:\n    command: m --gpu-memory-utilization 0.7\n")
    found = resolved(compose("-f compose.yaml -f more.yaml up llm", "gpus: all", VARIABLE))
    assert (found.args.utilization, found.guard_only) == (0.7, True)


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
        ("gpus: [{capabilities: [compute, utility]}]", [0, 1], ["--gpus", "all"]),
        (
            "deploy: {resources: {reservations: {devices: [{capabilities: [compute, utility]}]}}}",
            [0, 1],
            ["--gpus", "all"],
        ),
        ("deploy: {resources: {reservations: {devices: [{capabilities: [tpu]}]}}}", [], []),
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


FIXED = "command: m --gpu-memory-utilization 0.9"
CAP = Changes(rescue=Rescue(room=2**30), cap=0.5)


@pytest.fixture
def guard(tmp_path_factory):
    folder = install_guard(str(tmp_path_factory.mktemp("state")))
    return GuardFiles(folder, folder, may_write=True)


def without_the_guard(made):
    """All that Compose asked the container engine for, apart from what the added file is meant to change."""
    env = sorted(entry for entry in made["Env"] if not entry.startswith(("PYTHONPATH=", "SIDECAR_GUARD_FILE=")))
    labels = {name: text for name, text in made["Labels"].items() if not name.endswith(("config-hash", "config_files"))}
    mounts = made["HostConfig"]
    binds = [bind for bind in mounts["Binds"] or [] if GUARD_MOUNT not in bind]
    return made | {"Env": env, "Labels": labels, "HostConfig": mounts | {"Binds": binds}}


def mounted_settings(made):
    path = dict(entry.split("=", 1) for entry in made["Env"])["SIDECAR_GUARD_FILE"]
    sources = {target: source for source, target, mode in (bind.split(":") for bind in made["HostConfig"]["Binds"])}
    return json.loads(Path(sources[os.path.dirname(path)], os.path.basename(path)).read_text())


@pytest.mark.parametrize(
    ("arguments", "before", "dotenv", "folder", "source"),
    [
        ("up llm", "", "", "", "override"),
        ("up", "", "", "below", "override"),
        ("-p ours -f compose.yaml -f more.yaml up llm", "", "", "", "more"),
        ("--project-directory .. up llm", "", "", "below", "override"),
        ("up llm", "env COMPOSE_FILE=compose.yaml:more.yaml", "", "", "more"),
        ("up llm", "", "COMPOSE_FILE=compose.yaml:more.yaml\nCOMPOSE_PROJECT_NAME=named\n", "", "more"),
    ],
)
def test_up_gets_the_guard_and_all_else_keeps_its_meaning(
    compose, engine, guard, tmp_path, arguments, before, dotenv, folder, source
):
    (tmp_path / "below").mkdir()
    (tmp_path / ".env").write_text(f"{dotenv}KEY=hf_SECRET\n")
    for name, mark in (("compose.override.yaml", "override"), ("more.yaml", "more")):
        (tmp_path / name).write_text(f"services:\n  llm:\n    environment: {{SOURCE: {mark}}}\n")
    lines = ["gpus: all", f"{FIXED} --api-key $KEY", "environment: [HF_TOKEN=$KEY]", "volumes: [./files:/data]"]
    launch = compose(arguments, *lines, before=before)
    launch.cwd = str(tmp_path / folder)
    as_written = created(engine, launch, changes=Changes())
    guarded = created(engine, launch, changes=CAP, guard=guard)
    assert without_the_guard(guarded) == without_the_guard(as_written)
    assert {f"PYTHONPATH={GUARD_MOUNT}:/own", f"SOURCE={source}", "HF_TOKEN=hf_SECRET"} <= set(guarded["Env"])
    assert f"{guard.folder}:{GUARD_MOUNT}:ro" in guarded["HostConfig"]["Binds"]
    assert mounted_settings(guarded) == {"SIDECAR_GUARD_RESCUE_MIB": "1024", "SIDECAR_GUARD_CAP": "0.5"}
    assert not any(b"SECRET" in path.read_bytes() for path in Path(guard.folder).parent.rglob("*.json"))


def test_a_new_value_does_not_change_the_hash_by_which_compose_reuses_a_container(compose, engine, guard):
    launch = compose("up llm", "gpus: all", FIXED, "environment: {PYTHONPATH: /a$$b, VLLM_PLUGINS: mine}")
    first = created(engine, launch, changes=CAP, guard=guard)
    second = created(engine, launch, changes=Changes(guard="full", cap=0.4), guard=guard)
    assert first["Labels"]["com.docker.compose.config-hash"] == second["Labels"]["com.docker.compose.config-hash"]
    assert mounted_settings(second) == {"SIDECAR_GUARD": "full", "SIDECAR_GUARD_CAP": "0.4"}
    assert {f"PYTHONPATH={GUARD_MOUNT}:/a$b", "VLLM_PLUGINS=mine,sidecar_guard"} <= set(second["Env"])


def test_a_variable_keeps_its_route_beside_the_guard(compose, engine, guard):
    made = created(engine, compose("up llm", "gpus: all", VARIABLE), guard=guard)
    assert (fractions(made["Cmd"]), mounted_settings(made)) == ([0.8], {"SIDECAR_GUARD": "full"})


def test_the_last_of_many_services_has_its_variable_found(compose, engine):
    others = [f"\n  a{n}: {{image: x, command: 'm --gpu-memory-utilization=${{V{n}:-0.9}}'}}" for n in range(9)]
    launch = compose("up llm", "gpus: all", VARIABLE, *others)
    assert rewritten(launch, Changes(utilization=0.8)).env == {"SHARE": "0.8"}


def test_a_service_with_a_shell_string_is_capped_once_the_guard_has_reported_it(compose):
    launch = compose("up llm", "gpus: all", "entrypoint: [sh, -c, 'vllm serve $$MODEL $$FLAGS']")
    found = resolved(launch, may_run=False)
    assert (found.takes_guard, found.guard_only, found.takes_value) == (True, True, False)
    report = GuardReport(stamp="1", model="m", value=0.7, flags=["--tensor-parallel-size=2"])
    found = resolve(launch, ModelSettings(), cards(4), Store(None), may_run=False, report=report)
    assert (found.guard_only, found.takes_value, found.args.utilization, found.gpus) == (True, True, 0.7, [0, 1])


@pytest.mark.parametrize("mount", ["", f"volumes: [./mine:{GUARD_MOUNT}]"], ids=["no doubt", "doubt"])
def test_a_plan_tries_the_file_and_on_any_doubt_leaves_the_command(compose, sim, tmp_path, mount):
    host = sim(1)
    host.hold(0, 4096)
    launch = compose("up llm", "gpus: all", FIXED, mount)
    entry = {"cmd": f"env -C {tmp_path} {shlex.join(launch.argv)}", "proxy": "http://127.0.0.1:1"}
    Path(os.environ["SIDECAR_SWAP_CONFIG"]).write_text(json.dumps({"models": {"m": entry}}))
    Path(os.environ["SIDECAR_CONFIG"]).write_text("host_state_dir: /on/the/host\nprobe: false\n")
    plan = json.loads(run_sidecar("plan", "m", "--json", env=os.environ | host.seams).stdout)
    if mount:
        assert (plan["argv"], plan["changes"]["cap"], plan["changes"]["rescue"]) == (plan["original_argv"], None, None)
        assert "does not show the same project" in " ".join(plan["reasons"])
    else:
        assert plan["changes"]["cap"] < 0.8 and plan["argv"][-3].endswith("compose.json")
    assert not Path(os.environ["SIDECAR_STATE_DIR"], "guard").exists()
