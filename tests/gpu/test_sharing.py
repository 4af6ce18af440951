"""Two vLLM models with no value on one card, under llama-swap. It takes six launches."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from sidecar.core.units import MIB
from tests.gpu.steps import show, write_config
from tests.support.http import complete, get_json, request
from tests.support.llama_swap import running_llama_swap
from tests.support.processes import SIDECAR, read_log, run_sidecar, wait_for

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(params=["0.20.2", "0.35.0"])
def simulated_vllm(request):
    """A real machine has whichever is on PATH."""
    if request.param != "0.20.2" and request.node.get_closest_marker("gpu"):
        pytest.skip("one run covers the installed vLLM")
    return request.param


def load_both(url):
    """The statuses of many short prompts and a few long ones, sent to both models at once."""
    tokens = random.Random(1)
    bodies = [
        {"model": model, "prompt": tokens.choices(range(1000), k=length), "max_tokens": 16}
        for length in [200] * 64 + [16_000] * 2
        for model in "ab"
    ]
    with ThreadPoolExecutor(len(bodies)) as pool:
        return set(pool.map(lambda body: request(f"{url}/v1/completions", body)[0], bodies))


def write_group(machine, *wrapper):
    write_config(
        machine,
        a=[*wrapper, *machine.command("${PORT}")],
        b=[*wrapper, *machine.command("${PORT}", "--max-model-len", "20000")],
    )
    config = json.loads(machine.config.read_text())
    for entry in config["models"].values():
        entry["concurrencyLimit"] = 100
    config |= {"logToStdout": "both", "groups": {"both": {"swap": False, "members": ["a", "b"]}}}
    machine.config.write_text(json.dumps(config))


def test_unaided_the_second_model_fails(machine, llama_swap_binary):
    write_group(machine)
    machine.env["SIM_LOAD_MIB"] = "100"
    with running_llama_swap(llama_swap_binary, machine.config, env=machine.env) as swap:
        statuses = [complete(swap.url, model)[0] for model in "ab"]
        log = read_log(swap.log)
    lack = "is less than desired GPU memory utilization|out of memory"
    show(log, f"KV cache size|{lack}")
    assert statuses == [200, 500]
    assert re.search(lack, log), log


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_two_models_with_no_value_both_serve_load(machine, llama_swap_binary, order):
    write_group(machine, *SIDECAR, "exec", "--model", "${MODEL_ID}", "--")
    machine.env["SIM_LOAD_MIB"] = "830"
    print(run_sidecar("plan", env=machine.env).stdout)
    plans = json.loads(run_sidecar("plan", "--json", env=machine.env).stdout)["models"]

    with running_llama_swap(llama_swap_binary, machine.config, env=machine.env) as swap:
        logs = {}
        for model in order:
            status, answer = complete(swap.url, model)
            logs[model] = read_log(swap.log)[sum(map(len, logs.values())) :]
            show(logs[model], "sidecar: |KV cache size|Error")
            assert status == 200, answer
        before = machine.gpu()
        assert load_both(swap.url) == {200}
        after = machine.gpu()
        states = [each["state"] for each in get_json(f"{swap.url}/running")["running"]]
        assert states == ["ready", "ready"]
    wait_for(lambda: not machine.gpu().holders, "the memory to come back")

    held = {model: sum(each.bytes for each in after.holders if each.model == model) for model in order}
    for model in order:
        value = float(re.search(r"(0\.\d+): it is held", logs[model])[1])
        tokens = int(re.findall(r"KV cache size: ([\d,]+) tokens", logs[model])[-1].replace(",", ""))
        print(f"{model}: {value}, {tokens:,} tokens (planned {plans[model]['kv_tokens']:,}), {held[model] // MIB} MiB")
        assert value == pytest.approx(plans[model]["utilization"]["planned"], abs=0.01)
    print(f"free: {before.free // MIB} MiB before the load and {after.free // MIB} after, of {after.total // MIB}")
    assert after.free <= 0.1 * after.total
