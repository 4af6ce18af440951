"""All that the release offers to programs is still there. More may be added."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest
import yaml

from tests.release import surface
from tests.release.hosts import DATA
from tests.support.daemon import running_daemon
from tests.support.http import request
from tests.support.mock_servers import MockServer
from tests.support.processes import SIDECAR

OFFERED = json.loads((DATA / "surface.json").read_text())
EVERY_SETTING = """
mode: max
guard: full
probe: false
probe_timeout: 12.5
reserve: {0: 1.5GiB}
swap_config: llama-swap.yaml
swap_config_dir: models.d
derived_config: derived.yaml
swap_url: http://127.0.0.1:24099
swap_api_key: a-key
listen: 127.0.0.1:24098
token: a-token
webhook: http://127.0.0.1:24097/alerts
end_orphans: true
sample_interval: 0.5
keep_days: 30
host_state_dir: /srv/state
models:
  chat: {mode: observe, guard: "off", probe: true, reserve: {0: 512MiB}}
  small: {mode: fit, guard: auto}
  huge: {guard: pin, reserve: {0: 1GB, 1: 1000MB, 2: 1000kB, 3: 1024KiB, 4: 1B}}
  by-variable: {engine: vllm, version: 0.20.2, gpus: [0], model_path: host/models/small, value_env: GPU_MEM}
  by-flag: {engine: sglang, gpus: [0], value_flag: --gpu-mem}
  gguf: {engine: llama.cpp}
  cpu: {engine: other, gpus: []}
  odd: {engine: unknown}
"""


def missing(offered, found):
    return {name: gone for name, items in offered.items() if (gone := sorted(set(items) - set(found.get(name, []))))}


def test_commands_and_flags():
    assert missing(OFFERED["commands"], surface.commands()) == {}


def test_json_keys_routes_and_metrics(server):
    assert missing(OFFERED["answers"], surface.answers(server)) == {}


def test_settings(desktop):
    (desktop.root / "settings.yaml").write_text(EVERY_SETTING)
    (desktop.root / "models.d").mkdir()
    scripts = {
        name: {"cmd": "/srv/start.sh --gpu-mem 0.5 ${PORT}"}
        for name in list(yaml.safe_load(EVERY_SETTING)["models"])[3:]
    }
    (desktop.root / "models.d/scripts.yaml").write_text(json.dumps({"models": scripts}))
    del desktop.env["SIDECAR_SWAP_CONFIG"]
    plans = json.loads(desktop.run("plan", "--json").stdout)["models"]
    assert [plans[name]["mode"] for name in ("chat", "small", "huge")] == ["observe", "fit", "max"]
    assert [plans[name]["gpus"][0]["reserve"] for name in ("chat", "small")] == [512 * 2**20, 1536 * 2**20]
    assert [plans[name]["engine"] for name in scripts] == ["vllm", "sglang", "llama.cpp", "other", "unknown"]
    models = json.loads(desktop.run("models", "--json").stdout)["models"]
    assert [models[name]["handling"] for name in ("by-variable", "by-flag")] == ["corrected"] * 2
    assert desktop.run("render").returncode == 0
    assert (desktop.root / "derived.yaml").exists()


def test_flags_outrank_the_variables_that_name_the_files(desktop):
    (desktop.root / "other.yaml").write_text("mode: observe\n")
    files = ["--config", "other.yaml", "--swap-config", "llama-swap.yaml"]
    for words in ([*files, "plan"], ["plan", *files]):
        result = desktop.run(*words, "chat", "--json", SIDECAR_CONFIG="none.yaml", SIDECAR_SWAP_CONFIG="none.yaml")
        assert json.loads(result.stdout)["mode"] == "observe"
    assert json.loads(desktop.run("plan", "chat", "--json", SIDECAR_CONFIG="other.yaml").stdout)["mode"] == "observe"


def test_the_token_variable(desktop):
    env = desktop.env | {"SIDECAR_TOKEN": "a-token"}
    with MockServer(404) as swap, running_daemon("--swap-url", swap.url, env=env, token="a-token") as daemon:
        assert [request(daemon.url + path)[0] for path in ("/status", "/healthz")] == [401, 200]
        assert json.loads(desktop.run("status", "--json", "--url", daemon.url, **env).stdout)["daemon"]


@pytest.mark.parametrize(("variables", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_the_no_color_variable(desktop, variables, coloured):
    screen, terminal = pty.openpty()
    env, shown = desktop.env | {"TERM": "xterm"} | variables, b""
    with subprocess.Popen([*SIDECAR, "models"], env=env, stdout=terminal), open(screen, "rb", buffering=0) as file:
        os.close(terminal)
        with suppress(OSError):  # how a terminal ends
            while data := file.read(4096):
                shown += data
    assert b"chat" in shown
    assert (b"\x1b[32m" in shown) == coloured


def test_the_guards_variable(server):
    (server.root / "settings.yaml").write_text("guard: full\n")
    assert json.loads(server.run("plan", "pair", "--json", "--no-probe").stdout)["env"]["SIDECAR_GUARD"] == "full"


def test_exit_statuses(desktop):
    expected = {
        "--version": 0,
        "plan chat": 0,
        "plan huge": 1,
        "plan": 1,
        "plan --matrix": 0,
        "plan none": 2,
        "plan --no-such-flag": 2,
        "plan --snapshot none.json": 2,
        "report chat": 0,
        "render --static -o static.yaml": 0,
        "forget chat": 0,
        "exec --model m --mode fit -- true": 0,
        "exec -- false": 1,
        "exec -- no-such-program": 127,
    }
    assert {command: desktop.run(*command.split()).returncode for command in expected} == expected


def test_the_entry_point_that_launch_scripts_import(desktop):
    start = "import sys; from sidecar.preflight.wrapper import main; sys.exit(main(sys.argv[1:]))"
    command = [sys.executable, "-I", "-c", start, "--model", "m", "--", "sh", "-c", "exit 7"]
    assert subprocess.run(command, env=desktop.env, timeout=60).returncode == 7
