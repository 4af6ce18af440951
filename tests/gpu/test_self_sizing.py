"""A vLLM that sizes itself (0.34 and later) with a plugin that leaves stray CUDA contexts. It takes two launches."""

import pytest

from sidecar.core.units import MIB
from tests.gpu.steps import plan_of, under_the_daemon, unload, write_config
from tests.support.http import complete
from tests.support.processes import run_sidecar

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def simulated_vllm():
    return "0.35.0"


def one_launch(swap, daemon):
    assert complete(swap.url)[0] == 200
    daemon.until(lambda: daemon.model("m")["state"] == "ready" and daemon.model("m")["kv_tokens"], "the KV tokens")
    launch = daemon.model("m")["launch"]
    unload(swap, daemon)
    plan, seen = launch["plan"], launch["seen"]
    strays = [each["bytes"] // MIB for each in seen["strays"]]
    print(
        f"guard {plan['changes']['guard']}: predicted {plan['kv_tokens']:,} tokens, given {seen['kv_tokens']:,} "
        f"({plan['kv_tokens'] / seen['kv_tokens'] - 1:+.2%}); strays {strays} MiB"
    )
    return plan, seen


def test_the_tokens_are_foretold_with_strays_and_with_the_guard_removing_them(machine, llama_swap_binary):
    machine.add_stray_plugin()
    machine.env["SIM_LOAD_MIB"] = "100"
    write_config(machine, m=machine.command("${PORT}", "--distributed-executor-backend", "mp"))
    if plan_of(machine)["regime"] != "D":
        pytest.skip("needs vLLM 0.34 or later")
    with under_the_daemon(machine, llama_swap_binary) as (swap, daemon):
        first_plan, with_strays = one_launch(swap, daemon)
        machine.settings.write_text("guard: pin\n")
        print(run_sidecar("plan", "m", env=machine.env).stdout)
        keeping = plan_of(machine)
        machine.settings.write_text("guard: auto\n")
        second_plan, without = one_launch(swap, daemon)
    returned, foretold = (
        after["kv_tokens"] - before["kv_tokens"] for before, after in ((with_strays, without), (keeping, second_plan))
    )
    print(f"with the strays on record: predicted {keeping['kv_tokens']:,} tokens")
    print(f"the guard returned {returned:,} tokens, predicted {foretold:,}")

    assert sorted(stray["role"] for stray in with_strays["strays"]) == ["api_server", "engine_core"]
    assert (second_plan["changes"]["guard"], second_plan["changes"]["utilization"], without["strays"]) == (
        "full",
        None,
        [],
    )
    for plan, seen in ((first_plan, with_strays), (keeping, with_strays), (second_plan, without)):
        assert plan["kv_tokens"] == pytest.approx(seen["kv_tokens"], rel=0.02)
    # On a large card the strays are under 2% of the cache, so their own size is checked too.
    assert foretold == pytest.approx(returned, rel=0.1)
    assert f"{foretold:,} tokens" in " ".join(second_plan["reasons"])
