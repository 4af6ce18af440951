"""Swaps, and what the daemon does and does not report around them."""

import os
import shutil
import signal

import pytest

from tests.support.processes import free_port, run_sidecar
from tests.support.site import VALUE


def test_swaps_with_lingering_workers_slow_stops_and_reloads_change_and_raise_nothing(deploy):
    site = deploy(2)
    site.add_model("lingers", tp=2, SIM_LINGER_SECONDS=14)
    site.add_model("slow", tp=2, SIM_STOP_SECONDS=3)
    site.add_model("plain", tp=2)
    site.start()
    for step in ("lingers", "slow", "plain", "reload", "slow", "reload", "plain", "slow"):
        if step == "reload":
            site.reload()
        else:
            assert site.ask(step)[VALUE] == 0.9
    site.unload()
    for model, count in (("lingers", 1), ("slow", 3), ("plain", 2)):
        site.seen(model, "outcome")
        assert [launch["seen"]["outcome"] for launch in site.launches(model)] == ["stopped"] * count
    assert site.opened() == []


@pytest.mark.parametrize("wrapped", [True, False], ids=["wrapped", "unwrapped"])
def test_an_outsider_is_reported_until_it_goes(deploy, wrapped):
    site = deploy()
    site.add_model("m")
    site.start(wrapped=wrapped)
    tokens = site.ask("m")["kv_tokens"]
    site.until(lambda: site.daemon.model("m")["kv_tokens"] == tokens, "the KV tokens")
    outsider = site.host.hold(0, 600, name="train")
    alert = site.alert("intruder")
    assert (alert["model"], alert["pid"], site.launches("m")[0]["wrapped"]) == ("m", outsider.pid, wrapped)
    outsider.end()
    site.until(lambda: not site.daemon.alerts(), "the alert to close")
    assert site.opened() == ["intruder"]


def add_sleeper(site):
    wrapper = shutil.which("vllm-wrapper")
    site.add_model("sleepy", "--enable-sleep-mode", VLLM_SERVER_DEV_MODE=1, CUDA_VISIBLE_DEVICES=0)
    entry = site.models["sleepy"]
    address = f"127.0.0.1:{free_port()}"
    entry["cmd"] = f"{wrapper} serve --vllm-url {entry['proxy']} --listen {address} -- {entry['cmd']}"
    entry["cmdStop"] = f"{wrapper} sleep --vllm-url {entry['proxy']} --stop-pid ${{PID}}"
    entry["proxy"] = f"http://{address}"


def test_a_wake_that_lacks_memory_is_reported_though_llama_swap_shows_the_model_as_ready(deploy):
    site = deploy(2)
    add_sleeper(site)
    site.add_model("other", CUDA_VISIBLE_DEVICES=1)
    site.start()
    assert site.ask("sleepy")
    site.seen("sleepy", "ready_after")
    assert site.ask("other")
    site.until(lambda: site.daemon.model("sleepy")["state"] == "asleep", "the sleep")
    site.host.hold(0, 8000, graphics=True)
    site.ask("sleepy")
    alert = site.alert("degraded")
    assert (alert["model"], "failed to wake" in alert["message"]) == ("sleepy", True)
    assert site.opened().count("degraded") == 1


def test_an_orphan_is_reported_and_a_sleeper_is_not(deploy):
    site = deploy(2)
    add_sleeper(site)
    site.add_model("killed", CUDA_VISIBLE_DEVICES=1)
    site.start()
    assert site.ask("sleepy")
    site.seen("sleepy", "ready_after")
    assert site.ask("killed")
    site.seen("killed", "ready_after")
    os.kill(site.launches("killed")[-1]["leader"]["pid"], signal.SIGKILL)
    alert = site.alert("orphan")  # by now the sleeper's command has been gone for longer
    assert (alert["model"], alert["gpu"], site.daemon.model("sleepy")["state"]) == ("killed", 1, "asleep")
    assert site.ask("sleepy")
    site.until(lambda: site.daemon.model("sleepy")["state"] == "ready", "the wake")
    assert site.opened().count("orphan") == 1


@pytest.mark.parametrize("fault", ["no-process-memory", "foreign-pids"])
def test_with_no_figures_for_processes_outcomes_are_recorded_and_nothing_is_false(deploy, fault):
    site = deploy(2)
    site.host.fault(fault)
    site.add_model("a", tp=2, SIM_LINGER_SECONDS=2)
    site.add_model("b", tp=2)
    site.add_model("broken", "--no-such-flag")
    site.start()
    for model in "aba":
        assert site.ask(model)[VALUE] == 0.9
        site.seen(model, "ready_after")
    site.lasts(6)  # longer than any alert about a holder waits
    assert site.opened() == []
    assert site.ask("broken") is None
    assert site.seen("broken", "cause") == "bad_flag"
    assert [each["seen"]["outcome"] for model in "ab" for each in site.launches(model)] == ["stopped"] * 3
    assert site.alert("launch_failed")["model"] == "broken"
    assert site.opened() == ["launch_failed"]


def test_a_command_that_shows_no_port_is_polled_at_its_proxy(deploy, tmp_path):
    site = deploy()
    site.add_model("m")
    entry, script = site.models["m"], tmp_path / "start.sh"
    script.write_text(f"#!/bin/sh\n{entry['cmd']} >/dev/null\n")
    script.chmod(0o755)
    entry["cmd"] = str(script)
    site.start(swap=False)
    tokens = site.ask("m")["kv_tokens"]
    assert (site.seen("m", "kv_tokens"), site.launches("m")[0]["url"]) == (tokens, None)


def test_a_missing_program_is_a_failed_start_until_it_is_forgotten(deploy):
    site = deploy()
    site.add_model("m")
    entry = site.models["m"]
    entry["cmd"] = entry["cmd"].replace(str(site.host.vllm), str(site.folder / "gone" / "vllm"))
    site.settings["guard"] = "pin"
    site.start()
    assert site.ask("m") is None
    alert = site.alert("launch_failed")
    assert "sidecar: cannot run" in alert["message"]
    assert site.seen("m", "ended")
    assert site.launches("m")[0]["seen"]["outcome"] == "failed_start"
    assert site.plan("m")["omitted"] == []
    assert run_sidecar("forget", "m", env=site.env).returncode == 0
    site.until(lambda: site.daemon.model("m")["launch"] is None and not site.daemon.alerts(), "the launch to go")
