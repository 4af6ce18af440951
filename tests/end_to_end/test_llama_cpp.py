"""llama.cpp under llama-swap, the wrapper and the daemon, on a simulated host."""

import pytest

from sidecar.core.units import MIB
from tests.support.dry_run import plan
from tests.support.processes import free_port, run_sidecar


def add(site, name, flags=""):
    port, model = free_port(), site.host.gguf(name, weights_mib=8000)
    command = f"{site.host.llama_server} -m {model} --port {port} {flags}"
    site.models[name] = {"cmd": command, "proxy": f"http://127.0.0.1:{port}", "env": []}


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


def test_the_plan_reads_card_by_card(site):
    add(site, "m", "-c 65536 -ngl 99 -ts 3,1")
    site.write_config()
    holder = site.host.hold(0, 14_000, name="whisper")
    done = run_sidecar("plan", "m", env=site.env)
    text = " ".join(done.stdout.split())
    assert done.returncode == 1
    assert "GPU0 GPU1 GiB 23.56 23.56 CUDA's total measured - 13.67 0.00 held by others" in text
    assert "- 6.10 1.71 weights from its files - 6.25 1.75 KV cache" in text
    assert f"on GPU0 with a context of 65,536, and 9.89 GiB is free. On GPU0: whisper (pid {holder.pid})" in text
