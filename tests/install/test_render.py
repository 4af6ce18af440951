import json
import os
import shutil
import stat
from pathlib import Path

import pytest

import sidecar
from sidecar.core.errors import InputError
from sidecar.install.derived import render_derived
from sidecar.survey.workspace import open_workspace
from sidecar.swap.wrapping import unwrap
from tests.support import container_client
from tests.support.configs import CASES, VALID, load
from tests.support.http import get_json
from tests.support.llama_swap import running_llama_swap
from tests.support.processes import run_sidecar

CONFIG = """\
models:
  vllm: {cmd: "vllm serve m --port ${PORT}"}
  script: {cmd: "./start.sh ${PORT}"}
  gguf: {cmd: "llama-server --port ${PORT}"}
  tunnel: {cmd: "ssh -N -L ${PORT}:localhost:1 host"}
  wrapped: {cmd: "sidecar exec -- vllm serve m --port ${PORT}"}
  empty: {proxy: "http://localhost:1"}
"""
UNLISTED = {"yaml-bool-words-and-sexagesimal": {"m"}}


@pytest.fixture
def source(tmp_path):
    (tmp_path / "config.yaml").write_text(CONFIG)
    return tmp_path / "config.yaml"


def render(source, output=None):
    return render_derived(open_workspace(None, str(source)), output and str(output))


def test_wraps_what_could_use_a_gpu(source):
    rendered = render(source)
    assert rendered.models == ["vllm", "script", "gguf"]
    before, after = load(CONFIG).models, load(Path(rendered.path).read_text()).models
    for model, entry in after.items():
        if model in rendered.models:
            found = unwrap(entry.argv)
            assert (found.argv, found.model, found.config) == (before[model].argv, model, os.environ["SIDECAR_CONFIG"])
        else:
            assert entry.argv == before[model].argv


def test_the_command_alone_decides_what_is_wrapped(source, tmp_path):
    calls = container_client.install(tmp_path / "bin")
    (tmp_path / "compose.yaml").touch()
    (tmp_path / "vars").write_text("CUDA_VISIBLE_DEVICES=\n")
    commands = {
        "compose": f"{tmp_path}/bin/docker compose -f {tmp_path}/compose.yaml up",
        "uv": f"uv run --env-file {tmp_path}/vars vllm serve m",
        "cpu": "llama-server -ngl 0",
        "hidden": "env CUDA_VISIBLE_DEVICES= vllm serve m",
    }
    models = {name: {"cmd": command, "proxy": "http://localhost:1"} for name, command in commands.items()}
    source.write_text(json.dumps({"models": models}))
    assert render(source).models == ["compose", "uv"]
    assert calls() == []


def test_writes_only_when_the_meaning_changes(source):
    first = render(source)
    written = os.stat(first.path)
    source.write_text(f"# a comment\n{CONFIG}\n")
    assert first.changed and not render(source).changed and not render(first.path).changed
    assert (os.stat(first.path).st_mtime_ns, os.stat(first.path).st_ino) == (written.st_mtime_ns, written.st_ino)
    source.write_text(CONFIG.replace("start.sh", "go.sh"))
    assert render(source).changed


def test_broken_source_leaves_the_last_good_file(source):
    derived = Path(render(source).path)
    good = derived.read_text()
    source.write_text("models: [")
    done = run_sidecar("render", "--swap-config", source)
    assert (done.returncode, derived.read_text()) == (2, good)
    assert f"{source}, line" in done.stderr


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o400, 0o644])
def test_no_more_readable_than_a_source_in_a_private_folder(source, mode):
    source.parent.chmod(0o700)
    source.chmod(mode)
    assert stat.S_IMODE(os.stat(render(source).path).st_mode) == mode & 0o600


def test_never_writes_over_the_source_or_another_file(source, tmp_path):
    (tmp_path / "link").symlink_to(source)
    os.link(source, tmp_path / "hard")
    (tmp_path / "notes").write_text("mine")
    for name in ("config.yaml", "link", "hard", "notes"):
        with pytest.raises(InputError, match=r"is the source|not a derived config"):
            render(source, tmp_path / name)
    with pytest.raises(InputError, match="in the config folder"):
        render(tmp_path, tmp_path / "new.yaml")
    assert (source.read_text(), (tmp_path / "notes").read_text()) == (CONFIG, "mine")


def test_trying_another_config_does_not_replace_the_one_in_use(source, tmp_path, llama_swap_binary):
    derived, other = Path(render(source).path), tmp_path / "other.yaml"
    other.touch()
    with running_llama_swap(llama_swap_binary, derived), pytest.raises(InputError, match="a running llama-swap uses"):
        render(other)
    assert render(other).changed


def test_state_folder_that_others_can_write_is_refused(source):
    state = Path(os.environ["SIDECAR_STATE_DIR"])
    state.mkdir()
    state.chmod(0o777)
    with pytest.raises(InputError, match="another user can write"):
        render(source)


def test_same_text_under_the_c_locale(tmp_path):
    source = tmp_path / "mön config.yaml"
    source.write_text("models: {模型: {cmd: 'vllm serve é ${PORT}'}}", encoding="utf-8")
    render(source)
    done = run_sidecar("render", "--swap-config", source, env={**os.environ, "LC_ALL": "C"})
    assert done.stdout.startswith("Unchanged"), done


def test_static_bakes_in_the_plan_and_keeps_ports_and_variables(sim, tmp_path):
    host = sim(2)
    host.hold(0, 4000)
    source, output = tmp_path / "config.yaml", tmp_path / "static.yaml"
    command = f"{host.vllm} serve {host.model('m', 4000)} --port ${{PORT}} --api-key '${{env.KEY}}' -tp 2"
    source.write_text(
        f"macros: {{u: 0.9}}\nmodels:\n  m:\n    cmd: |\n      {command}\n      --gpu-memory-utilization ${{u}}\n"
    )
    env = {**os.environ, **host.env, "KEY": "hunter2 x"}
    done = run_sidecar("render", "--static", "-o", output, "--swap-config", source, env=env)
    assert "go stale" in done.stdout, done
    plan = json.loads(run_sidecar("plan", "m", "--json", "--swap-config", source, env=env).stdout)
    assert plan["utilization"]["planned"] < 0.9
    assert load(output.read_text(), KEY="hunter2 x").models["m"].argv == plan["argv"]
    assert "hunter2" not in output.read_text() and "--port ${PORT}" in output.read_text()


@pytest.mark.parametrize("name", VALID)
def test_real_llama_swap_loads_the_derived_config(name, tmp_path, llama_swap_binary):
    case = CASES[name]
    derived = Path(render(case.path).path)
    # With an empty PATH and the sidecar off, a preload starts nothing.
    (derived.parent / "off").touch()
    with running_llama_swap(llama_swap_binary, derived, env={**case.env, "PATH": str(tmp_path)}) as swap:
        keys = load(derived.read_text(encoding="utf-8"), **case.env).api_keys
        listed = get_json(f"{swap.url}/v1/models", {"x-api-key": "".join(keys[:1])})["data"]
    assert {model["id"] for model in listed} == set(case.models) - UNLISTED.get(name, set())


@pytest.mark.parametrize(("part", "mode"), [("", 0o777), ("preflight/wrapper.py", 0o666)])
def test_a_package_that_others_can_write_is_refused(source, tmp_path, part, mode):
    shutil.copytree(Path(sidecar.__file__).parent, tmp_path / "copy/sidecar")
    assert run_sidecar("render", "--swap-config", source, cwd=tmp_path / "copy").returncode == 0
    (tmp_path / "copy/sidecar" / part).chmod(mode)
    result = run_sidecar("render", "--swap-config", source, cwd=tmp_path / "copy")
    assert (result.returncode, "another user can write" in result.stderr) == (2, True)
