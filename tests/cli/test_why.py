"""`sidecar why`, on real launches of the simulated engine."""

import json
import os
import signal
import time
from contextlib import closing

import pytest

from sidecar.core.clock import boot_id, date_text
from sidecar.core.readings import ProcessId
from sidecar.core.records import LaunchRecord, Member, Seen
from sidecar.host.processes import identify
from sidecar.state.store import Store
from tests.support.dry_run import plan
from tests.support.http import complete, request
from tests.support.processes import run_sidecar, wait_for


def why(*arguments, env=None):
    """As one line, since the view wraps."""
    done = run_sidecar("why", *arguments, env=env)
    assert (done.returncode, done.stderr) == (0, "")
    return " ".join(done.stdout.split())


def account(*arguments, env=None):
    return json.loads(run_sidecar("why", "--json", *arguments, env=env).stdout)


def differences(answer):
    return {each["part"]: (each["before"], each["after"]) for each in answer["last_good"]["differences"]}


def put_on_record(model="m", seen=None, **fields):
    """A launch whose leader has gone."""
    fields = {"time": time.time(), "boot": "earlier", "began": 5.0, "launched": 6.0, **fields}
    with closing(Store(os.environ["SIDECAR_STATE_DIR"])) as store:
        launch = store.add_launch(LaunchRecord(model=model, leader=ProcessId(1, -1.0), **fields))
        store.save_seen(launch, seen or Seen())


def test_a_good_launch_a_refused_one_and_its_correction(site):
    site.add_model("m", tp=2, value=0.95, SIM_STEP_SECONDS=0.7)
    site.models["m"]["aliases"] = ["chat"]
    site.write_config()
    daemon = site.serve()
    swap = site.run_swap(site.derived)
    daemon.until(lambda: daemon.status()["swap"] == "connected", "llama-swap")
    assert complete(swap.url)[0] == 200
    daemon.until(lambda: account()["launch"]["seen"]["kv_tokens"] and "It was ready" in why(), "the start on record")
    first = account("chat")
    assert (first["model"], first["changes"], first["ending"]["outcome"]) == ("m", [], "running")
    assert first["last_good"] is None

    request(f"{swap.url}/api/models/unload", {})
    daemon.until(lambda: account()["ending"]["outcome"] == "stopped", "the stop on record")
    site.host.plugin("genesis", version="7.1")
    site.host.hold(0, 1800, name="Xorg", graphics=True)
    site.write_settings(mode="observe")
    assert complete(swap.url)[0] >= 500
    daemon.until(lambda: account()["ending"]["cause"] == "refused", "the refusal on record")
    refused = account(env=site.env)
    assert "Free memory on device" in refused["ending"]["text"]
    assert "mode: fit" in refused["ending"]["cure"]
    assert refused["last_good"]["launch"] == first["launch"]["id"]
    assert differences(refused)["plugins"] == ("", "genesis=7.1")
    assert differences(refused)["holders on GPU0"] == ("", "Xorg 1.76 GiB")
    assert "holders on GPU1" not in differences(refused)

    site.write_settings(guard="off")
    status, body = complete(swap.url)
    assert status == 200
    served = json.loads(body)
    daemon.until(lambda: account()["launch"]["seen"]["kv_tokens"] and "It was ready" in why(), "the start on record")
    daemon.process.terminate()
    daemon.process.wait()
    text, corrected = why("m"), account("m")
    assert f"What was changed: value 0.95 -> {served['gpu_memory_utilization']:g}" in text
    assert f"KV tokens {first['launch']['seen']['kv_tokens']:,} -> {served['kv_tokens']:,}" in text
    strays = next(each for each in corrected["evidence"] if "were seen to hold" in each["text"])
    assert strays["time"] == refused["launch"]["time"]
    assert f"{date_text(strays['time'])} Its stray CUDA contexts were seen to hold" in text
    last_part = text.partition("To overrule the sidecar")[2]
    assert all(way in last_part for way in ("mode: observe", "guard: off", "sidecar forget m", "sidecar off"))


def test_a_guard_that_broke_the_start_is_put_on_trial(site, tmp_path):
    site.write_settings(guard="pin")
    url = site.add_model("m", tp=2, SIM_CRASH_WITH_GUARD=1, SIM_STEP_SECONDS=0.5)
    daemon = site.serve()
    site.launch("m", output=site.enter((tmp_path / "log").open("wb"))).wait()
    daemon.until(lambda: account()["ending"]["outcome"] == "failed_start", "the failure on record")
    failed = account(env=site.env)
    assert failed["changes"] == ["guard pin"]
    assert "The next launch goes without the guard" in failed["ending"]["cure"]

    site.launch("m")
    wait_for(lambda: request(f"{url}/health")[0] == 200, "the second start")
    again = account()
    assert again["changes"] == []
    assert {"time": failed["launch"]["time"], "text": "A launch failed with this change: guard."} in again["evidence"]


def test_it_says_when_nobody_watched(site):
    url = site.add_model("m", "--api-key", "hunter2-hunter2", value=0.95)
    site.host.hold(0, 3000, name="trainer")
    engine = site.launch("m")
    wait_for(lambda: request(f"{url}/health")[0] == 200, "the start")
    assert f"It is running (pid {engine.pid}). Nobody has watched it" in why()

    engine.send_signal(signal.SIGTERM)
    engine.wait()
    text = why()
    assert "nobody watched how" in text
    assert "sidecar serve" in text
    assert "value 0.95 -> 0.8" in text
    assert "trainer" in text
    assert account()["ending"]["outcome"] == "unseen"
    assert "hunter2" not in text + json.dumps(account())


def test_with_nothing_on_record(site):
    site.add_model("qwen")
    assert "No launch is on record" in why()
    assert "No launch of qwen is on record" in why("qwen")
    assert account("qwen") == {"model": "qwen", "launch": None}
    done = run_sidecar("why", "qwem")
    assert done.returncode == 2
    assert "did you mean" in done.stderr


def test_it_takes_the_latest_launch_and_needs_no_config(site):
    site.config_file.write_text("models: [")
    put_on_record("old")
    put_on_record("new [red]\x1b[2J; rm")
    text = why()
    assert text.startswith(r"new [red]\x1b[2J; rm, launch 2")
    assert r"sidecar forget 'new [red]\x1b[2J; rm'" in text
    assert why("old").startswith("old, launch 1")


@pytest.mark.parametrize(
    ("fields", "outcome", "words"),
    [
        ({"seen": Seen(outcome="cancelled", cause="timeout", leader_gone=125.0)}, "cancelled", "timed out after 120 s"),
        (
            {"launched": 12.5, "seen": Seen(outcome="cancelled", cause="timeout", leader_gone=35.0)},
            "cancelled",
            "timed out after 30 s, before it was ready. The sidecar first waited 7.5 s",
        ),
        ({"seen": Seen(outcome="cancelled")}, "cancelled", "no error was seen"),
        ({"launched": None}, "cancelled", "while the wrapper waited"),
        ({"seen": Seen(ready_after=40.0)}, "unseen", "ready after 40 s. It has ended since, and nobody watched"),
        (
            {"seen": Seen(outcome="crashed", cause="out_of_memory"), "wrapped": False},
            "crashed",
            "Free memory on its GPUs",
        ),
        ({"seen": Seen(outcome="failed_start", cause="bad_flag", detail="no --x")}, "failed_start", "says: no --x"),
    ],
)
def test_each_ending(fields, outcome, words):
    put_on_record(**fields)
    assert account()["ending"]["outcome"] == outcome
    assert words in why()


def test_a_sleeper_that_outlived_its_command_has_not_ended():
    server = Member(identify(os.getpid()), "vllm", "api_server")
    put_on_record(boot=boot_id(), wakes=True, seen=Seen(ready_after=9.0, asleep=True, members=[server]))
    assert f"It is asleep (pid {os.getpid()})" in why()


def test_it_compares_item_by_item_with_the_last_launch_that_worked():
    good = {"engine": "vllm 0.20.2", "env": "NCCL_A=1 VLLM_B=1", "flags": 'dtype=half spec={"n": 1, "m": "x"}'}
    put_on_record(setup=good, seen=Seen(ready_after=9.0, outcome="stopped"))
    put_on_record(setup=good | {"engine": "vllm 0.21.0"}, seen=Seen(ready_after=9.0, outcome="crashed"))
    put_on_record(setup={"engine": "vllm 0.22.0", "env": "VLLM_B=1", "flags": 'dtype=half spec={"n": 3, "m": "x"}'})
    assert differences(account()) == {
        "engine": ("vllm 0.20.2", "vllm 0.22.0"),
        "env": ("NCCL_A=1", ""),
        "flags": ('spec={"n": 1, "m": "x"}', 'spec={"n": 3, "m": "x"}'),
    }


def test_without_a_set_up_on_record_it_compares_the_commands():
    put_on_record(argv=["llama-server", "-c", "4096", "-b", "8192"], seen=Seen(ready_after=2.0))
    put_on_record(argv=["llama-server", "-c", "8192", "-b", "8192"])
    assert differences(account()) == {"command": ("-c 4096", "-c 8192")}


def test_why_and_report_take_a_launchs_number(site):
    put_on_record("m", Seen(outcome="failed_start", cause="port_in_use"))
    put_on_record("m", Seen(outcome="stopped", ready_after=3.0))
    put_on_record("2")
    assert why("1").startswith("m, launch 1")
    assert "Launch 2 has started since. If this happens again: stop what holds the port" in why("1")
    assert why("2").startswith("2, launch 3")
    assert why("--launch", "2").startswith("m, launch 2")
    report = " ".join(run_sidecar("report", "1").stdout.split())
    ending = account("1")["ending"]
    assert f"{ending['text']} What to do: {ending['cure']}" in report
    for command in ("why", "report"):
        done = run_sidecar(command, "99")
        assert (done.returncode, "there is no launch 99 on record" in done.stderr) == (2, True)


def test_the_next_plan_is_promised_only_while_it_would_help(site):
    site.write_settings(mode="observe", probe=False)
    site.add_model("m", value=0.95, SIM_STEP_SECONDS=0.5)
    trainer = site.host.hold(0, 3000, name="trainer")
    site.serve()
    site.start_alone("m")
    alert = site.alert("launch_failed")

    def cure():
        return account(env=site.env)["ending"]["cure"]

    assert alert["cure"] == cure()
    assert cure().startswith("Set `mode: fit`, and it will be launched with the value 0.8")
    assert f"trainer (pid {trainer.pid}) held 2.93 GiB" in alert["message"]
    site.write_settings(probe=False)
    planned = plan(site, "m")["changes"]["utilization"]
    assert f"the next plan allows for this, with the value {planned} in place of 0.95" in cure()
    run_sidecar("off")
    assert cure().startswith("Run `sidecar on`")
    run_sidecar("on")
    trainer.grow(20_000)
    assert cure().startswith("Stop trainer, or move it off GPU0.")
    site.models["m"]["cmd"] += " --enforce-eager"
    site.write_config()
    assert cure().startswith("Its command has changed since")
    assert "sidecar why" not in why(env=site.env)
