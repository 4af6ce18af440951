"""llama.cpp under llama-swap, the wrapper and the daemon, on a simulated host."""

import json

import pytest

from sidecar.core.units import MIB
from tests.support.processes import free_port, run_sidecar


def add(site, name, flags=""):
    port, model = free_port(), site.host.gguf(name, weights_mib=8000)
    command = f"{site.host.llama_server} -m {model} --port {port} {flags}"
    site.models[name] = {"cmd": command, "proxy": f"http://127.0.0.1:{port}", "env": []}


def plan(site, name):
    return json.loads(run_sidecar("plan", name, "--json", env=site.env).stdout)


def test_the_plan_comes_true_is_learned_and_a_spill_is_reported(deploy):
    site = deploy(1)
    add(site, "auto")
    add(site, "fixed", "-c 32768")
    site.settings["models"] = {"auto": {"reserve": {"0": "4GiB"}}}
    site.start()

    expected = plan(site, "auto")
    assert expected["env"] == {"LLAMA_ARG_FIT_TARGET": "5120"}
    assert expected["kv_tokens_range"][0] <= site.ask("auto")["kv_tokens"] <= expected["kv_tokens_range"][1]
    assert 5120 * MIB <= site.host.gpus.free(0) < 5200 * MIB

    estimate = plan(site, "fixed")["needs"]
    assert site.ask("fixed")["gpu_layers"] == 32
    held = site.host.gpus.holdings(0)[0].bytes
    assert estimate == [{"gpu": 0, "bytes": pytest.approx(held, rel=0.01), "source": "estimated", "lower_bound": False}]
    learned = [{"gpu": 0, "bytes": held, "source": "learned", "lower_bound": False}]
    site.until(lambda: site.plan("fixed")["needs"] == learned, "the size to be learned")
    assert site.plan("auto")["needs"][0]["source"] == "estimated"
    site.unload()
    assert site.opened() == []

    site.host.hold(0, 16_000, name="whisper")
    assert "spill" in [finding["code"] for finding in plan(site, "fixed")["findings"]]
    assert site.ask("fixed")["gpu_layers"] < 20
    assert "whisper" in site.alert("spill")["message"]
    assert site.plan("fixed")["needs"] == learned
