import json
import os
import pty
import re
import select
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from rich.console import Console

from sidecar.cli.status_view import status_view
from sidecar.core.status import Alert, GpuStatus, ModelStatus, Share, Status
from sidecar.core.units import GIB
from sidecar.daemon.access import parse_address
from tests.support.daemon import running_daemon
from tests.support.processes import SIDECAR, free_port, run_sidecar, started, wait_for

COLOUR = re.compile(r"\x1b\[[0-9;]*\b3[0-9][;m]")


def set_listen(port, more=""):
    Path(os.environ["SIDECAR_CONFIG"]).write_text(f"listen: 127.0.0.1:{port}\nsample_interval: 0.5\n{more}")


@pytest.fixture(autouse=True)
def no_daemon_at_first(isolated, monkeypatch):
    set_listen(free_port())
    for name in ("SIDECAR_TOKEN", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)


def status_text(env, *options):
    result = run_sidecar("status", *options, env=env)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@contextmanager
def on_a_terminal(env, *options):
    """Yields the process, and a function that gives all that it has written so far."""
    ours, theirs = pty.openpty()
    written = bytearray()

    def screen():
        with suppress(OSError):
            while select.select([ours], [], [], 0)[0]:
                written.extend(os.read(ours, 65536))
        return written.decode(errors="replace")

    env = env | {"TERM": "xterm-256color", "COLUMNS": "120", "LINES": "40"}
    try:
        with started([*SIDECAR, "status", *options], env=env, stdout=theirs) as process:
            yield process, screen
    finally:
        os.close(ours)
        os.close(theirs)


def rendered(width=120, **fields):
    shares = [Share(kind="free", bytes=24 * GIB)]
    gpus = [GpuStatus(index=0, uuid="u", name="card", total=24 * GIB, free=24 * GIB, shares=shares)]
    status = Status(**{"version": "1", "time": 0, "sample_age": 1, "swap": "connected", "gpus": gpus} | fields)
    console = Console(width=width, force_terminal=False)
    with console.capture() as capture:
        console.print(status_view(status, None, width))
    return capture.get()


def test_without_a_daemon_it_shows_the_holders_and_says_so(sim):
    host = sim(2)
    holder = host.hold(0, 6144, name="[red]\x1b[2Jx")
    text = status_text(host.env)
    assert "No daemon answers" in text
    assert "Simulated host" in text
    assert "All is well" not in text
    assert re.search(rf"GPU0 +x{{10}}\S{{30}} +6.0/23.6 GiB +6.00 GiB \[red\]\\x1b\[2Jx \(pid {holder.pid}\)", text)
    assert "\x1b" not in text

    answer = json.loads(status_text(host.env, "--json"))
    assert answer["daemon"] is False
    assert answer["gpus"][0]["holders"][0]["pid"] == holder.pid
    assert all(sum(share["bytes"] for share in gpu["shares"]) == gpu["total"] for gpu in answer["gpus"])


def test_without_a_driver_it_says_why(sim):
    host = sim()
    host.fault("no-driver")
    assert "The GPUs cannot be read" in status_text(host.env)


def test_it_shows_a_corrected_launch_and_its_alert(sim):
    host, port = sim(2), free_port()
    set_listen(port, "guard: 'off'\nprobe: false\n")
    host.plugin("patcher")
    host.hold(0, 4096, name="Xorg", graphics=True)
    engine = [host.vllm, "serve", host.model("m", 4000), "-tp", 2, "--port", free_port()]
    launch = [*SIDECAR, "exec", "--model", "m", "--", *engine, "--gpu-memory-utilization", 0.9]
    with (
        running_daemon(env=host.env, port=port) as daemon,
        (host.folder / "log").open("wb") as log,
        started(launch, env=host.env, stdout=log, stderr=log),
    ):
        daemon.until(lambda: daemon.alerts("stray_context") and daemon.model("m")["kv_tokens"])
        cure = daemon.alerts("stray_context")[0]["cure"]
        text, model = status_text(host.env), json.loads(status_text(host.env, "--json"))["models"]["m"]
    planned = model["launch"]["plan"]["utilization"]["planned"]
    assert re.search(r"open alerts?\n", text)
    assert f"what to do {cure}" in " ".join(text.split())
    assert re.search(r"GPU0 .*!+x+", text)
    assert re.search(r"GPU1 .* GiB idle", text)
    assert re.search(rf"m +ready +0.9 +{planned} +{model['kv_tokens']:,}", text)
    assert f"Lowers 0.9 to {planned}" in text


def test_the_token_comes_from_the_environment_or_the_settings(sim):
    env = sim().env
    with running_daemon(env=env | {"SIDECAR_TOKEN": "open-sesame"}, token="open-sesame") as daemon:
        for given, message in (("", "needs a token"), ("not-this-one", "did not accept the token")):
            result = run_sidecar("status", "--url", daemon.url, env=env | {"SIDECAR_TOKEN": given})
            assert result.returncode == 2
            assert message in result.stderr
            assert "not-this-one" not in result.stderr
        assert "All is well" in status_text(env | {"SIDECAR_TOKEN": "open-sesame"}, "--url", daemon.url)
        set_listen(daemon.port, "token: open-sesame\n")
        assert json.loads(status_text(env, "--json"))["daemon"] is True


def test_another_server_is_not_taken_for_the_daemon(sim):
    env = sim().env
    with running_daemon(env=env) as daemon:
        assert "(the answer was HTTP 404)" in status_text(env, "--url", f"{daemon.url}/elsewhere")


@pytest.mark.parametrize("url", ["", "localhost:1", "ftp://localhost", "http://localhost:x", "http://a:b@localhost"])
def test_a_bad_url_is_refused(url):
    result = run_sidecar("status", "--url", url)
    assert result.returncode == 2
    assert "must look like" in result.stderr


@pytest.mark.parametrize(
    ("listen", "url"), [(":1", "http://127.0.0.1:1"), ("0.0.0.0:1", "http://127.0.0.1:1"), ("[::]:1", "http://[::1]:1")]
)
def test_a_daemon_on_all_interfaces_is_asked_on_loopback(listen, url):
    assert parse_address(listen).local_url == url


@pytest.mark.parametrize(("env", "is_coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_on_a_terminal(sim, env, is_coloured):
    with on_a_terminal(sim().env | env) as (process, screen):
        wait_for(lambda: screen() and process.poll() is not None)
        assert "GPU0" in screen()
        assert bool(COLOUR.search(screen())) == is_coloured


def test_bars_are_ascii_under_the_c_locale(sim):
    host = sim()
    host.hold(0, 6144, name="café")
    text = status_text(host.env | {"LC_ALL": "C"})
    assert text.replace("café", "").isascii()
    assert re.search(r"GPU0 +x+\.+ .*caf", text)


def test_watch_follows_the_host_and_restores_the_terminal(sim):
    host = sim()
    with on_a_terminal(host.env, "--watch") as (process, screen):
        wait_for(lambda: "GPU0" in screen())
        host.hold(0, 1024, name="newcomer")
        wait_for(lambda: "newcomer" in screen())
        process.send_signal(signal.SIGINT)
        wait_for(lambda: screen() and process.poll() is not None)
        assert "\x1b[?1049l" in screen()


def test_watch_notices_a_daemon_and_ends_with_its_reader(sim):
    env, port = sim().env, free_port()
    set_listen(port)
    with started([*SIDECAR, "status", "--watch", "--json"], env=env, stdout=subprocess.PIPE) as process:
        with process.stdout as lines:
            assert json.loads(lines.readline())["daemon"] is False
            with running_daemon(env=env, port=port):
                wait_for(lambda: json.loads(lines.readline())["daemon"])
        assert process.wait(60) == 0


@pytest.mark.parametrize(
    ("fields", "verdict"),
    [
        ({}, "All is well."),
        ({"stale": True, "sample_age": 31}, "have not answered for 31 s"),
        ({"sample_age": None, "gpus": []}, "have not been read yet"),
        ({"gpus": []}, "No GPU can be seen"),
        ({"alerts": [Alert(key="k", kind="growth", message="it grows", cure="reload")]}, "1 open alert\n"),
    ],
)
def test_all_is_well_only_on_fresh_figures_with_no_alert(fields, verdict):
    text = rendered(**fields)
    assert verdict in text
    assert ("All is well" in text) == (not fields)


def test_outside_text_is_shown_whole_and_harmless_on_a_narrow_terminal():
    name = "[bold]" + "Q" * 70 + "\x1b[2J"
    lost = GpuStatus(index=0, uuid="", name="", total=0, free=0, error="lost\x07")
    alert = Alert(key="k", kind="orphan", message=name, cure=name)
    text = rendered(60, gpus=[lost], models={name: ModelStatus()}, alerts=[alert], swap=name)
    assert text.count("Q") == 4 * 70
    assert all(line.isprintable() and len(line) <= 60 for line in text.splitlines())
