"""`sidecar doctor`: each fault is made for real, found, and where it is cheap, fixed as the doctor says."""

import json
import os
import signal
import sqlite3
import sys
import time
from contextlib import closing

import pytest

from sidecar.core.plans import Finding, Plan
from sidecar.core.readings import ProcessId
from sidecar.core.records import LaunchRecord, Seen
from sidecar.state.store import Store
from tests.support.http import complete, get_json
from tests.support.mock_servers import MockServer, MockSwap
from tests.support.processes import free_port, run_sidecar, wait_for

WRAPPER = f"{sys.executable} -m sidecar exec --model ${{MODEL_ID}} -- "


class Examination:
    def __init__(self, site, *options):
        done = run_sidecar("doctor", "--json", *options, env=site.host.env)
        assert done.stderr == ""
        self.output, self.checks = done.stdout, json.loads(done.stdout)["checks"]
        failures = [check for check in self.checks if check["status"] == "failed"]
        self.failed = {check["name"] for check in failures}
        assert done.returncode == bool(failures)
        assert all(check["fix"] for check in failures)
        assert "could not be checked" not in done.stdout

    def says(self, name, status):
        chosen = (check for check in self.checks if (check["name"], check["status"]) == (name, status))
        return " ".join(f"{check['text']} {check['fix'] or ''}" for check in chosen)


def sidecar(site, *arguments):
    done = run_sidecar(*arguments, env=site.host.env)
    assert done.returncode == 0, done.stderr


def files_in(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


def put_on_record(site, seen, plan=None):
    record = LaunchRecord(model="m", time=time.time(), boot="earlier", began=10.0, leader=ProcessId(1, 0.0), plan=plan)
    with closing(Store(str(site.state))) as store:
        store.save_seen(store.add_launch(record), seen)


def test_what_is_not_set_up_is_a_note(site):
    site.add_model("m")
    site.models["cpp [b]\x1b[2J"] = {"cmd": "llama-server -m x.gguf -ngl 99 --port ${PORT}"}
    site.write_config()
    found = Examination(site)
    assert not found.failed
    assert "not wrapped: m." in found.says("entries", "note")
    assert "cannot be corrected: cpp" in found.says("entries", "note")
    assert all(found.says(name, "note") for name in ("swap_api", "derived", "daemon", "timeout"))
    assert not site.state.exists()
    shown = run_sidecar("doctor", env=site.host.env).stdout
    assert r"cpp [b]\x1b[2J" in shown
    assert shown.endswith("No check failed.\n")


def test_a_damaged_row_is_named(site):
    put_on_record(site, Seen())
    with closing(sqlite3.connect(site.state / "state.db")) as database, database:
        database.execute("UPDATE launches SET record = '{'")
    assert "damaged, and are skipped: launches 1." in run_sidecar("doctor", "--json", env=site.host.env).stdout
    assert "skipped: launches 1." in run_sidecar("status", env=site.host.env).stderr


def test_a_whole_set_up_passes_until_the_config_is_edited(site):
    site.add_model("m")
    site.write_config(apiKeys=["plain-words"])
    daemon = site.serve()
    swap = site.run_swap(site.derived)
    key = {"Authorization": "Bearer plain-words"}
    assert "accepts the key" in Examination(site).says("swap_api", "ok")
    assert not get_json(f"{swap.url}/running", key)["running"]

    get_json(f"{swap.url}/upstream/m/v1/models", key)
    daemon.until(lambda: Examination(site).says("timeout", "ok"), "the start on record")
    found = Examination(site)
    assert [check for check in found.checks if check["status"] != "ok"] == []
    assert {"pids", "entries", "derived", "launcher", "wrapper", "daemon", "launch"} < {
        each["name"] for each in found.checks
    }
    assert "plain-words" not in found.output

    site.add_model("new")
    site.write_config(apiKeys=["plain-words"])
    daemon.until(lambda: "new" in Examination(site).says("swap_api", "failed"), "the new entry to be missed")
    assert f"kill -HUP {swap.process.pid}" in Examination(site).says("swap_api", "failed")
    swap.process.send_signal(signal.SIGHUP)
    wait_for(lambda: not Examination(site).failed, "the reload")


def test_one_fault_does_not_hide_another(site):
    site.host.fault("mismatch")
    site.settings_file.write_text("mode: fast")
    site.config_file.write_text("models: [")
    site.state.mkdir()
    site.state.chmod(0o777)
    (site.state / "state.db").write_bytes(b"not a database" * 100)
    before = files_in(site.state)
    found = Examination(site)
    assert found.failed == {"driver", "settings", "swap_config", "state"}
    assert "do not match" in found.says("driver", "failed")
    assert f"chmod go-w {site.state}" in found.says("state", "failed")
    assert "is corrupt" in found.says("state", "failed")
    assert found.says("daemon", "note")
    assert files_in(site.state) == before
    assert "5 checks failed." in run_sidecar("doctor", env=site.host.env).stdout


@pytest.mark.parametrize(
    ("fault", "name", "status", "words"),
    [
        ("lost-1", "driver", "failed", "GPU1 cannot be read"),
        ("crash", "driver", "failed", "NVML crashed"),
        ("foreign-pids", "pids", "failed", "--pid=host"),
        ("no-process-memory", "pids", "note", "no memory by process"),
    ],
)
def test_faults_of_the_driver(site, fault, name, status, words):
    site.host.hold(0, 500)
    site.host.fault(fault)
    assert words in Examination(site).says(name, status)


def test_the_api_and_its_key(site):
    site.add_model("m")
    swap = site.enter(MockSwap({"m": "stopped"}, key="right-word"))
    site.write_settings(swap_url=swap.url, swap_api_key="wrong-word")
    found = Examination(site)
    assert "refuses the key" in found.says("swap_api", "failed")
    assert "-word" not in found.output
    site.write_settings(swap_url=swap.url, swap_api_key="right-word")
    assert not Examination(site).failed
    assert set(swap.paths) == {"/api/events"}

    assert "cannot reach" in Examination(site, "--swap-url", f"http://127.0.0.1:{free_port()}").says(
        "swap_api", "failed"
    )
    other = site.enter(MockServer(200, body=b"<html>"))
    assert "not answer as llama-swap" in Examination(site, "--swap-url", other.url).says("swap_api", "failed")


def test_a_stale_derived_config_and_launcher(site):
    site.add_model("m")
    sidecar(site, "render")
    assert not Examination(site).failed
    launcher = site.state / "sidecar-launch"
    site.models["m"]["ttl"] = 60
    site.write_config()
    launcher.write_text(launcher.read_text() + "# of an older release\n")
    before = files_in(site.state)
    found = Examination(site)
    assert found.failed == {"derived", "launcher"}
    assert "sidecar render" in found.says("derived", "failed")
    assert files_in(site.state) == before

    launcher.write_text(launcher.read_text().replace(sys.executable, "/gone/bin/python"))
    assert "/gone/bin/python, which is gone" in Examination(site).says("launcher", "failed")
    launcher.unlink()
    assert "No wrapped model can start" in Examination(site).says("launcher", "failed")
    sidecar(site, "render")
    assert not Examination(site).failed


def test_a_static_config_is_judged_by_its_age(site):
    site.add_model("m")
    sidecar(site, "render", "--static")
    assert "fixed values" in Examination(site).says("derived", "note")
    os.utime(site.config_file, (time.time() + 5,) * 2)
    assert "sidecar render --static" in Examination(site).says("derived", "failed")


def test_llama_swap_runs_on_the_source_instead_of_the_derived_config(site):
    site.add_model("m")
    site.run_swap(site.config_file)
    assert not Examination(site).failed
    sidecar(site, "render")
    found = Examination(site)
    assert found.failed == {"derived"}
    assert f"-config {site.state}/llama-swap.yaml" in found.says("derived", "failed")
    assert "not wrapped: m" in found.says("entries", "note")


@pytest.mark.parametrize("place", ["macro", "script"])
def test_who_wraps_by_hand_needs_no_derived_config(site, tmp_path, place):
    site.add_model("m")
    site.add_model("bare")
    command, script = site.models["m"]["cmd"], tmp_path / "start.sh"
    script.write_text(f"exec {WRAPPER.replace('${MODEL_ID}', 'm')}{command}\n")
    site.models["m"]["cmd"] = f"${{fit}} {command}" if place == "macro" else f"sh {script}"
    site.write_config(macros={"fit": WRAPPER})
    swap = site.run_swap(site.config_file)
    site.serve()
    assert (site.state / "llama-swap.yaml").exists()
    assert complete(swap.url)[0] == 200
    found = Examination(site)
    assert not found.failed
    assert "not needed" in found.says("derived", "note")


def test_the_wrapper_and_the_daemon_keep_their_state_elsewhere(site, tmp_path):
    site.add_model("m")
    site.models["m"]["cmd"] = WRAPPER + site.models["m"]["cmd"]
    site.write_config()
    env = site.host.env | {"SIDECAR_STATE_DIR": str(tmp_path / "of-swap")}
    site.run_swap(site.config_file, env=env)
    site.serve(env={"SIDECAR_STATE_DIR": str(tmp_path / "of-daemon")})
    found = Examination(site)
    assert found.failed == {"wrapper", "daemon"}
    assert "of-swap" in found.says("wrapper", "failed")
    assert "of-daemon" in found.says("daemon", "failed")


def test_off_and_a_launch_that_went_past_the_wrapper(site):
    site.add_model("m")
    sidecar(site, "render")
    swap = site.run_swap(site.derived)
    sidecar(site, "off")
    assert complete(swap.url)[0] == 200
    assert "sidecar on" in Examination(site).says("switch", "note")
    sidecar(site, "on")
    found = Examination(site)
    assert not found.says("switch", "note")
    assert "no record of the launch: m" in found.says("launch", "failed")


def test_a_daemon_that_cannot_do_what_this_login_can(site):
    site.add_model("m")
    sidecar(site, "render")
    site.run_swap(site.derived)
    site.serve("--swap-url", f"http://127.0.0.1:{free_port()}", env={"SIDECAR_NVML_MODULE": "missing"})
    found = Examination(site)
    assert found.failed == {"daemon"}
    assert "cannot read the GPUs" in found.says("daemon", "failed")
    assert "does not follow llama-swap: cannot reach" in found.says("daemon", "failed")


def test_a_daemon_that_disowns_the_launch(site):
    site.add_model("m")
    sidecar(site, "render")
    swap = site.run_swap(site.derived)
    assert complete(swap.url)[0] == 200
    site.serve(env={"SIDECAR_BOOT_ID": "0" * 32})
    found = Examination(site)
    assert found.failed == {"launch"}
    assert "m" in found.says("launch", "failed").replace(",", "").replace(".", "").split()


def test_wrappers_written_by_hand(site):
    site.models["lost"] = {"cmd": "/gone/bin/sidecar exec --model ${MODEL_ID} -- vllm serve x --port ${PORT}"}
    site.models["copy"] = {"cmd": WRAPPER.replace("${MODEL_ID}", "lost") + "vllm serve x --port ${PORT}"}
    site.write_config()
    said = Examination(site).says("entries", "failed")
    assert "cannot find /gone/bin/sidecar, and so cannot start: lost." in said
    assert "The wrapper of copy has `--model lost`" in said


def test_a_database_set_aside_and_one_from_a_newer_release(site):
    site.state.mkdir(mode=0o700)
    (site.state / "state.db").write_bytes(b"not a database" * 100)
    sidecar(site, "why")
    before = files_in(site.state)
    found = Examination(site)
    assert not found.failed
    assert "set aside" in found.says("state", "note")
    assert files_in(site.state) == before
    with closing(sqlite3.connect(site.state / "state.db")) as database:
        database.execute("PRAGMA user_version = 99")
    assert "newer release" in Examination(site).says("state", "failed")


@pytest.mark.parametrize(
    ("seen", "timeout", "status"),
    [
        (Seen(ready_after=110.0), 120, "failed"),
        (Seen(ready_after=110.0), 140, "note"),
        (Seen(ready_after=110.0), 170, "ok"),
        (Seen(outcome="cancelled", cause="timeout", leader_gone=131.0), 120, "failed"),
        (Seen(outcome="cancelled", cause="timeout", leader_gone=131.0), 300, "note"),
    ],
)
def test_whether_the_timeout_leaves_time(site, seen, timeout, status):
    site.add_model("m")
    site.write_config(healthCheckTimeout=timeout)
    put_on_record(site, seen)
    said = Examination(site).says("timeout", status)
    assert f"healthCheckTimeout is {timeout} s" in said
    assert ("Raise it to 170" in said) == (bool(seen.ready_after) and status != "ok")


def test_a_quick_wake_does_not_hide_a_slow_start(site):
    site.add_model("m")
    site.write_config(healthCheckTimeout=120)
    put_on_record(site, Seen(ready_after=110.0))
    wake = Plan(model="m", verdict="unchanged", findings=[Finding("wakes", "info", "It only wakes the engine.")])
    put_on_record(site, Seen(ready_after=2.0), wake)
    assert "took 110 s" in Examination(site).says("timeout", "failed")


def test_an_id_that_starts_with_a_dash_does_not_make_a_fresh_derived_config_look_old(site):
    site.add_model("m")
    site.models["-dash"] = site.models["m"]
    site.write_config()
    sidecar(site, "render")
    assert "is current" in Examination(site).says("derived", "ok")
