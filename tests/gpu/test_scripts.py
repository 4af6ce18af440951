"""Scripts that nobody described, on one card under llama-swap. Run with `-s -m gpu` to see the figures."""

import json
import shlex

import pytest

from sidecar.core.units import GIB, MIB
from tests.gpu.steps import plan_of, show, under_the_daemon, unload, write_config
from tests.support.http import complete
from tests.support.recording_engine import write_program

pytestmark = pytest.mark.timeout(600)


def script_for(machine, *arguments):
    """The command for llama-swap. Neither it nor the settings tell the engine, the model or the value."""
    serve = shlex.join(machine.command("PORT", *arguments)).replace("--port PORT", '--port "$1"')
    return [str(write_program(machine.config.with_name("start.sh"), f"#!/bin/sh\nexec {serve}\n")), "${PORT}"]


def launch_of(daemon, model="m"):
    daemon.until(lambda: daemon.model(model)["state"] == "ready", f"{model} to be seen ready")
    launch = daemon.model(model)["launch"]
    show("\n".join([*launch["plan"]["reasons"], *launch["seen"]["lines"]]), "guard|KV cache size")
    return launch


def test_a_script_serves_at_its_first_launch_beside_another_program(machine, llama_swap_binary):
    """For a vLLM that checks its free memory at the start, so up to 0.33."""
    write_config(machine, m=script_for(machine, "--gpu-memory-utilization", "0.9"))
    machine.env["SIM_LOAD_MIB"] = "100"
    held = (machine.gpu().total * 15 // 100 // GIB + 1) * 1024  # 12 GiB on an H100
    with machine.holding(held), under_the_daemon(machine, llama_swap_binary) as (swap, daemon):
        status, answer = complete(swap.url)
        assert status == 200, answer
        launch, gpu, plan = launch_of(daemon), machine.gpu(), plan_of(machine)
    guard = launch["seen"]["guard"]
    print(f"{held} MiB held; {guard}; {gpu.free // MIB} MiB free after a completion")
    print(f"KV tokens: {launch['seen']['kv_tokens']}; next plan: {plan['utilization']}, {plan['kv_tokens']} tokens")
    assert launch["plan"]["argv"] == launch["plan"]["original_argv"]
    assert guard["rescued"]["before"] == 0.9 and guard["rescued"]["after"] == launch["seen"]["utilization"] < 0.85
    assert plan["changes"]["cap"] == pytest.approx(guard["rescued"]["after"], abs=0.01)


@pytest.mark.parametrize("simulated_vllm", ["0.35.0"])
def test_a_script_shares_the_card_with_a_companion_after_one_launch(machine, llama_swap_binary):
    write_config(machine, m=script_for(machine), other=machine.command("${PORT}"))
    config = json.loads(machine.config.read_text())
    machine.config.write_text(json.dumps(config | {"groups": {"both": {"swap": False, "members": ["m", "other"]}}}))
    machine.env["SIM_LOAD_MIB"] = "678"
    with under_the_daemon(machine, llama_swap_binary) as (swap, daemon):
        assert complete(swap.url)[0] == 200
        first = launch_of(daemon)
        print(f"first launch: {first['seen']['guard']}; {machine.gpu().free // MIB} MiB free")
        unload(swap, daemon)
        for model in ("m", "other", "m"):
            status, answer = complete(swap.url, model)
            assert status == 200, answer
        script, other, gpu = launch_of(daemon), launch_of(daemon, "other"), machine.gpu()
    held = {holder.model: holder.bytes // MIB for holder in gpu.holders if holder.model}
    print(f"{script['seen']['guard']['capped']}; MiB held: {held}; {gpu.free // MIB} free")
    print(f"KV tokens: script {script['seen']['kv_tokens']}, companion {other['seen']['kv_tokens']}")
    assert first["seen"]["guard"]["capped"] is None
    assert script["seen"]["guard"]["capped"]["after"] == script["plan"]["changes"]["cap"] < 0.6
    assert script["seen"]["kv_tokens"] == pytest.approx(other["seen"]["kv_tokens"], rel=0.15)
