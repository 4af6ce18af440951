import os
import re
import signal
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from sidecar.host.processes import all_pids, environment
from tests.support.http import get_json, request
from tests.support.processes import SIDECAR, free_port, read_log, run_sidecar, started, wait_for


@pytest.fixture
def env(tmp_path):
    """A user's set-up that would derail the demo if it were used. Afterwards, nothing of the demo may be left."""
    scratch = tmp_path / "a scratch folder"
    scratch.mkdir()
    Path(os.environ["SIDECAR_CONFIG"]).write_text("no_such_key: 1\n")
    yield os.environ | {"TMPDIR": str(scratch), "PATH": "", "CUDA_VISIBLE_DEVICES": "0", "SIDECAR_TOKEN": "theirs"}
    assert not list(scratch.iterdir())
    assert not [pid for pid in all_pids() if (environment(pid) or {}).get("TMPDIR") == str(scratch)]
    assert not os.path.exists(os.environ["SIDECAR_STATE_DIR"])


@contextmanager
def running_demo(env, log, *options):
    """Yields the process, and a function that waits until it has printed a pattern."""
    with (
        log.open("wb") as output,
        started([*SIDECAR, "demo", *options], env=env, stdout=output, stderr=subprocess.STDOUT) as process,
    ):

        def printed(pattern):
            def found():
                assert process.poll() is None, read_log(log)
                return re.search(pattern, read_log(log))

            return wait_for(found, pattern, 150)

        yield process, printed
    assert "Traceback" not in read_log(log)


def figures(pattern, text):
    found = re.search(pattern, text)
    assert found, text
    return [float(group.replace(",", "")) for group in found.groups()]


def test_the_story_ends_with_the_memory_given_back(env):
    result = run_sidecar("demo", env=env | {"LC_ALL": "C"})
    assert (result.returncode, result.stderr) == (0, "")
    text = " ".join(result.stdout.split())
    assert text.startswith("Simulated")
    unaided, plan, fitted, guarded, crowded, divided, shared = re.split(r" [1-7]\. (?=[A-Z])", text)[1:]

    assert "Free memory on device cuda:0" in unaided
    strays, held = figures(r"(\d+) of vLLM's own processes held a stray CUDA context on GPU0, (\S+) GiB", unaided)
    assert (strays, held) == (9, pytest.approx(3, abs=0.2))
    [planned] = figures(r"corrected \(0.9 -> ([\d.]+)", plan)

    serves = r"serves a completion at ([\d.]+), with (\S+) KV tokens"
    value, few_tokens = figures(serves, fitted)
    [idle] = figures(r"leave (\S+) GiB idle", fitted)
    assert value == planned < 0.85
    assert idle == pytest.approx(7 * held, abs=0.1)

    value, many_tokens = figures(serves, guarded)
    returned, gained = figures(r"(\S+) GiB is back, and (\S+) more KV tokens", guarded)
    assert value == 0.9
    assert returned >= 0.95 * (held + idle)
    assert gained == many_tokens - few_tokens > 0

    assert "coder is refused: Free memory" in crowded
    assert re.search(r"GPU0 #+=+%+\.* ", divided)
    assert [int(use) >= 90 for use in re.findall(r"all serve, with (\d+)%", shared)] == [True, True]


@pytest.mark.timeout(400)
def test_serve_goes_on_to_a_leak_and_stays_up(env, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    url = f"http://{address}"
    with running_demo(env, tmp_path / "log", "--serve", "--listen", address) as (process, printed):
        printed(f"Open the page at {url}/")
        assert "<title>llama-swap sidecar" in request(url)[1]
        printed("5. A leak")
        printed("stays up until Ctrl-C")
        status = get_json(f"{url}/status")
        assert status["simulated"]
        assert status["models"]["big-model"]["state"] == "ready"
        alerts = {alert["kind"]: alert["gpu"] for alert in status["alerts"]}
        assert alerts | {"low_headroom": 3} == {"growth": 3, "imbalance": 3, "low_headroom": 3}
        assert "idle" not in {share["kind"] for gpu in status["gpus"] for share in gpu["shares"]}
        outcomes = [launch["seen"]["outcome"] for launch in get_json(f"{url}/launches")["launches"]]
        assert outcomes == [None, "stopped", "failed_start"]
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_during_a_launch_leaves_nothing_behind(env, tmp_path, number):
    with running_demo(env, tmp_path / "log", "--serve") as (process, printed):
        url = printed(r"page at (\S+)/")[1]
        wait_for(lambda: len(get_json(f"{url}/status")["gpus"][0]["holders"]) > 2, "the engine's processes")
        process.send_signal(number)
        process.send_signal(number)
        assert process.wait(60) == 128 + number


def test_a_port_in_use_is_reported(env):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run_sidecar("demo", "--serve", "--listen", f"127.0.0.1:{taken.getsockname()[1]}", env=env)
    assert result.returncode == 1
    assert "cannot listen on" in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--listen", "127.0.0.1:0"], "needs --serve"), (["--serve", "--listen", "x"], "HOST:PORT")],
)
def test_bad_usage(env, options, message):
    result = run_sidecar("demo", *options, env=env)
    assert result.returncode == 2
    assert message in result.stderr
