"""The launcher, on a small environment of its own that each test may break."""

import json
import os
import shutil
import signal
import subprocess
import venv
from pathlib import Path
from types import SimpleNamespace

import pytest

import sidecar
from sidecar.install.derived import render_derived
from sidecar.install.launcher import install_launcher, launcher_text
from sidecar.survey.workspace import open_workspace
from tests.support.configs import write_program
from tests.support.http import request
from tests.support.llama_swap import running_llama_swap
from tests.support.processes import free_ports, run_sidecar

ENV = {"PATH": "/nowhere", "odd.name": "it's\n$(x) \\", "BASH_FUNC_f%%": "() { :; }", "SHLVL": "7", "IFS": "x", "É": ""}
SHOW = ["/bin/cat", "/proc/self/environ", "/proc/self/status"]


@pytest.fixture
def site(tmp_path):
    folder, state = tmp_path / "the venv", Path(os.environ["SIDECAR_STATE_DIR"])
    venv.create(folder, symlinks=True)
    package = folder / "packages" / "sidecar"
    shutil.copytree(Path(sidecar.__file__).parent, package)
    launcher = Path(install_launcher(str(state))[-1])

    def point_launcher_here():
        launcher.write_text(launcher_text(str(state), str(folder / "bin/python"), [str(package.parent)]))

    point_launcher_here()
    return SimpleNamespace(folder=folder, package=package, launcher=launcher, state=state, point=point_launcher_here)


def start(launcher, command, env=ENV, shell=()):
    words = [*shell, launcher, "--config", os.environ["SIDECAR_CONFIG"], "--model", "m", "--", *command]
    with subprocess.Popen(words, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        output, errors = process.communicate()
    return SimpleNamespace(pid=process.pid, status=process.returncode, output=output, errors=errors)


def assert_started_as_given(done, env=ENV):
    *given, status = done.output.split("\0")
    assert dict(item.split("=", 1) for item in given) == env, done.errors
    fields = dict(line.split(":", 1) for line in status.splitlines())
    assert int(fields["Pid"]) == done.pid
    assert not int(fields["SigIgn"], 16) & (1 << signal.SIGPIPE - 1 | 1 << signal.SIGXFSZ - 1)


def replace_python(site, content):
    python = site.folder / "bin/python"
    python.unlink()
    python.write_bytes(content)
    python.chmod(0o755)


BREAKAGES = {
    "environment deleted": lambda site: shutil.rmtree(site.folder),
    "package deleted": lambda site: shutil.rmtree(site.package),
    "syntax error": lambda site: (site.package / "preflight/wrapper.py").write_text("def ("),
    "exit on import": lambda site: (site.package / "__init__.py").write_text("raise SystemExit(3)"),
    "wrapper raises": lambda site: (site.package / "preflight/wrapper.py").write_text("main = lambda _: 1 / 0"),
    "dependencies missing": lambda site: None,  # this environment never had them
    "python fails": lambda site: replace_python(site, b"#!/bin/sh\nexit 1\n"),
    "python is empty": lambda site: replace_python(site, b""),
}


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_command_starts_as_given_when_the_sidecar_is_broken(site, breakage):
    BREAKAGES[breakage](site)
    done = start(site.launcher, SHOW)
    assert_started_as_given(done)
    assert done.errors.startswith("sidecar: ") and done.errors.count("\n") == 1


@pytest.mark.parametrize("shell", [["/bin/sh"], ["bash", "--posix"]])
@pytest.mark.parametrize("env", [ENV, {"PWD": "/stale", "OLDPWD": "/gone", "_": "x"}, {}])
def test_environment_passes_either_shell(site, shell, env):
    program = shutil.which(shell[0]) or pytest.skip(f"needs {shell[0]}")
    (site.state / "off").touch()
    done = start(site.launcher, SHOW, env, [program, *shell[1:]])
    assert_started_as_given(done, env)
    assert done.errors == ""


def test_wrapper_gets_the_state_folder_and_an_isolated_python(site, tmp_path):
    (site.package / "preflight/wrapper.py").write_text(
        "import json, os, sys\ndef main(arguments):\n"
        "    print(json.dumps([arguments[2:], os.environ['SIDECAR_STATE_DIR'], sys.flags.isolated, os.getpid()]))\n"
        "    return 127\n"
    )
    done = start(site.launcher, ["a b", ""], {"SIDECAR_STATE_DIR": "/elsewhere", "PYTHONHOME": str(tmp_path)})
    assert json.loads(done.output) == [["--model", "m", "--", "a b", ""], str(site.state), 1, done.pid]
    assert done.status == 127


def test_real_wrapper_hands_the_environment_on(sim):
    env = ENV | sim().seams
    launcher = install_launcher(os.environ["SIDECAR_STATE_DIR"])[-1]
    done = start(launcher, SHOW, env)
    assert_started_as_given(done, env)
    assert "as written" not in done.errors and "fault" not in done.errors


def test_off_and_on_take_effect_at_the_next_launch(site):
    (site.package / "preflight/wrapper.py").write_text("def main(_): print('wrapper')")
    assert run_sidecar("off").returncode == 0
    assert start(site.launcher, ["/bin/echo", "engine"]).output == "engine\n"
    assert run_sidecar("on").returncode == 0
    assert start(site.launcher, ["/bin/echo", "engine"]).output == "wrapper\n"


def test_models_start_under_llama_swap_with_the_environment_deleted(site, tmp_path, llama_swap_binary):
    server = (
        "import http.server, os, sys\nos.chdir(os.path.dirname(sys.argv[0]))\n"
        "open('args', 'w').write(repr(sys.argv[2:]))\n"
        "http.server.HTTPServer(('127.0.0.1', int(sys.argv[1])), http.server.SimpleHTTPRequestHandler).serve_forever()"
    )
    write_program(tmp_path / "swap path" / "engine", server)
    write_program(tmp_path / "entry path" / "engine", "raise SystemExit(1)")
    source = tmp_path / "config.yaml"
    source.write_text(
        f"startPort: {free_ports(8)}\nmacros:\n  run: |\n    # it's a comment\n    engine ${{PORT}}\n"
        "models:\n  m:\n    cmd: ${run} 'a b' ${env.X}\n    checkEndpoint: /\n    proxy: http://127.0.0.1:${PORT}\n"
        f"    env: [PATH={tmp_path}/entry path]\n"
    )
    derived = Path(render_derived(open_workspace(None, str(source))).path)
    site.point()
    shutil.rmtree(site.folder)
    with running_llama_swap(llama_swap_binary, derived, env={"PATH": str(tmp_path / "swap path"), "X": "x"}) as swap:
        assert request(f"{swap.url}/upstream/m/args") == (200, "['a b', 'x']")
