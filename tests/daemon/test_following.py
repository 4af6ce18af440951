"""Launches, llama-swap's streams, and probing ahead."""

import signal
import subprocess

from tests.support.http import complete, request
from tests.support.mock_servers import MockServer, MockSwap
from tests.support.processes import free_port, wait_for


def until_swap(daemon, text):
    daemon.until(lambda: text in daemon.status()["swap"], f"llama-swap to be {text}")


def until_state(daemon, model, state):
    daemon.until(lambda: daemon.model(model)["state"] == state, f"{model} to be {state}")


def seen(daemon, model):
    return (daemon.model(model)["launch"] or {}).get("seen", {})


def probed(daemon, model):
    return {gpu["overhead"]["source"] for gpu in daemon.get(f"/plan/{model}")["gpus"]} == {"measured"}


def test_the_bell_brings_fast_sampling_without_llama_swap(site):
    site.write_settings(sample_interval=60)
    url = site.add_model("m", tp=2, SIM_STEP_SECONDS=0.5)
    daemon = site.serve()
    until_swap(daemon, "found no running llama-swap")
    site.launch("m")
    daemon.until(lambda: daemon.model("m")["state"] == "ready", "the launch", seconds=50)
    detail = daemon.get("/launches/1")
    assert detail["launch"]["seen"]["watched_start"]
    assert len({own[0] for _, own, _ in detail["samples"]}) >= 3
    assert request(f"{url}/health")[0] == 200


def test_it_reconnects_when_llama_swap_is_down_refuses_or_reloads(site):
    port = free_port()
    site.add_model("m")
    daemon = site.serve("--swap-url", f"http://127.0.0.1:{port}")
    until_swap(daemon, "cannot reach")
    with MockSwap({"m": "stopped"}, key="right-word", port=port) as swap:
        until_swap(daemon, "401")
        site.write_config(apiKeys=["right-word"])
        until_swap(daemon, "connected")
        swap.end_streams()
        daemon.until(lambda: swap.is_streaming(None), "a new stream")
    until_swap(daemon, "cannot reach")
    with MockSwap({"m": "stopped"}, key="other-word", port=port):
        site.write_settings(swap_api_key="other-word")
        until_swap(daemon, "connected")
    assert set(swap.paths) == {"/api/events"}
    assert "-word" not in daemon.output()


def test_a_silent_llama_swap_is_given_up_for_a_new_address(site):
    silent, working = site.enter(MockServer(None)), site.enter(MockSwap())
    site.write_settings(swap_url=silent.url)
    daemon = site.serve()
    until_swap(daemon, "does not answer")
    site.write_settings(swap_url=working.url)
    until_swap(daemon, "connected")


def test_the_cause_is_found_after_30_mb_of_log_and_a_reload_in_mid_start(site):
    site.add_model("org/m", value=0.95, SIM_FLOOD_MIB=30, SIM_STEP_SECONDS=0.3)
    site.host.hold(0, 4000)
    swap = site.enter(MockSwap({"org/m": "stopped"}))
    daemon = site.serve("--swap-url", swap.url)
    until_swap(daemon, "connected")
    swap.set_state("org/m", "starting")
    engine = site.launch("org/m", mode="observe", output=subprocess.PIPE)
    swap.write_log("org/m", engine.stdout.read(4096))
    daemon.until(lambda: swap.is_streaming("org/m"), "the log stream")
    swap.end_streams()
    daemon.until(lambda: swap.is_streaming("org/m") and swap.is_streaming(None), "new streams")
    size = 0
    while chunk := engine.stdout.read1(2**20):
        swap.write_log("org/m", chunk)
        size += len(chunk)
    engine.wait()
    swap.set_state("org/m", "stopped")
    assert size > 29 * 2**20
    daemon.until(lambda: seen(daemon, "org/m").get("cause") == "refused", "the cause")
    daemon.until(lambda: daemon.alerts("launch_failed"), "the alert")
    assert set(swap.paths) == {"/api/events", "/logs/stream/org/m"}


def test_a_poll_follows_no_redirect(site, tmp_path):
    elsewhere = site.enter(MockServer())
    port = site.enter(MockServer(302, headers={"Location": f"{elsewhere.url}/upstream/m/health"}))
    engine = tmp_path / "llama-server"
    engine.write_text("#!/bin/sh\nexec sleep 600\n")
    engine.chmod(0o700)
    site.models["m"] = {"cmd": f"{engine} --port {port.port}", "proxy": port.url, "env": []}
    site.write_config()
    daemon = site.serve()
    site.launch("m")
    daemon.until(lambda: port.paths.count("/health") >= 2, "two polls")
    assert (elsewhere.paths, daemon.model("m")["state"]) == ([], "starting")
    port.statuses = [200]
    until_state(daemon, "m", "ready")


def test_under_real_llama_swap_it_finds_the_address_and_key_and_follows_swaps(site):
    derived = site.config_file.with_name("derived.yaml")
    site.write_settings(derived_config=str(derived))
    site.add_model("org/a", tp=2)
    site.add_model("b", "--no-such-flag")
    site.write_config(apiKeys=["swap-word"])
    daemon = site.serve()
    swap = site.run_swap(derived)
    until_swap(daemon, "connected")
    assert daemon.get("/launches") == {"launches": []}

    def ask(model):
        body = {"model": model, "prompt": "Hello"}
        return request(f"{swap.url}/v1/completions", body, {"Authorization": "Bearer swap-word"})[0]

    assert ask("org/a") == 200
    daemon.until(lambda: seen(daemon, "org/a").get("weights"), "the weights, from the log")
    daemon.until(lambda: daemon.model("org/a")["kv_tokens"], "the KV tokens")
    swap.process.send_signal(signal.SIGHUP)
    until_state(daemon, "org/a", "stopped")
    daemon.until(lambda: seen(daemon, "org/a").get("outcome") == "stopped", "the outcome")
    assert not daemon.alerts()
    assert ask("b") >= 500
    daemon.until(lambda: seen(daemon, "b").get("cause") == "bad_flag", "the cause")
    assert len(daemon.get("/launches?model=org/a")["launches"]) == 1


def test_it_watches_an_unwrapped_model(site):
    site.add_model("m")
    swap = site.run_swap(site.config_file)
    assert complete(swap.url)[0] == 200
    daemon = site.serve()
    daemon.until(lambda: daemon.model("m")["state"] == "ready" and daemon.model("m")["kv_tokens"], "the model")
    assert daemon.model("m")["launch"]["wrapped"] is False
    assert {holder["model"] for holder in daemon.status()["gpus"][0]["holders"]} == {"m"}


def test_it_probes_ahead_only_on_idle_gpus(site):
    url = site.add_model("running", CUDA_VISIBLE_DEVICES=0)
    engine = site.launch("running")
    wait_for(lambda: request(f"{url}/health")[0] == 200, "the launch")
    site.add_model("both", tp=2)
    site.add_model("beside", CUDA_VISIBLE_DEVICES=1)
    site.write_settings(probe=True)
    daemon = site.serve()
    daemon.until(lambda: probed(daemon, "beside"), "the probe on the idle card")
    assert not probed(daemon, "both")
    engine.terminate()
    daemon.until(lambda: probed(daemon, "both"), "the probe on both cards")
    daemon.until(lambda: not any(gpu["holders"] for gpu in daemon.status()["gpus"]), "the probe's memory to go")
    assert not daemon.alerts()


def test_a_launch_wins_over_a_probe_that_hangs(site):
    site.add_model("m")
    site.write_settings(probe=True, probe_timeout=600)
    site.host.gpus.set_fault("probe-hang", True)
    daemon = site.serve()
    (rank,) = daemon.until(lambda: daemon.status()["gpus"][0]["holders"], "the probe")
    site.host.gpus.set_fault("probe-hang", False)
    site.launch("m")
    until_state(daemon, "m", "ready")
    assert rank["pid"] not in [holder["pid"] for holder in daemon.status()["gpus"][0]["holders"]]
    assert daemon.model("m")["launch"]["plan"]["verdict"] == "unchanged"


def test_a_failed_probe_ahead_is_not_repeated_and_leaves_the_launch_its_own(site):
    site.add_model("m", CUDA_VISIBLE_DEVICES=0)
    site.write_settings(probe=True)
    site.host.gpus.set_fault("probe-missing", True)
    daemon = site.serve()
    daemon.until(lambda: "ahead for m gave no result" in daemon.output(), "the probe to fail")
    site.host.gpus.set_fault("probe-missing", False)
    site.add_model("later", CUDA_VISIBLE_DEVICES=1)
    daemon.until(lambda: "Probed ahead for later" in daemon.output(), "the next pass over the models")
    assert not probed(daemon, "m")
    site.launch("m")
    until_state(daemon, "m", "ready")
    assert daemon.model("m")["launch"]["plan"]["gpus"][0]["overhead"]["source"] == "measured"
