"""The longest context that a plan promises, against the engine's own limit."""

import pytest

from tests.gpu.steps import plan_of, under_the_daemon, unload, write_config
from tests.support.http import complete
from tests.support.processes import run_sidecar

pytestmark = pytest.mark.timeout(600)


def test_the_longest_context_starts_and_is_near_the_limit(machine, llama_swap_binary):
    # So small a budget leaves under 4 GiB of cache, where a small error in the size is a large one in tokens.
    def configure(*flags):
        write_config(machine, m=machine.command("${PORT}", "--gpu-memory-utilization", "0.11", *flags))

    def start():
        """The tokens that the engine's cache holds."""
        with under_the_daemon(machine, llama_swap_binary) as (swap, daemon):
            status, answer = complete(swap.url)
            assert status == 200, answer
            tokens = daemon.until(lambda: daemon.model("m")["kv_tokens"], "the KV tokens")
            unload(swap, daemon)
        return tokens

    machine.env |= {"SIM_LOAD_MIB": "100", "SIM_ACTIVATION_MIB": "1120"}
    configure()
    print(run_sidecar("plan", "m", env=machine.env).stdout)
    first = plan_of(machine)
    configure("--max-model-len", first["max_context"])
    limit = start()
    second = plan_of(machine)
    for plan in (first, second):
        print(f"max_context {plan['max_context']}, {plan['kv_tokens']} in {plan['kv_tokens_range']}; given {limit}")
    assert 0.85 * limit <= first["max_context"] <= limit
    assert 0.99 * limit <= second["max_context"] <= limit
    configure("--max-model-len", second["max_context"])
    start()
