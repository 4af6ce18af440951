"""The whole product on one card. Each test runs on the simulator, and with real vLLM where that is found.

Run with `-s -m gpu` to see the figures.
"""

import re

import pytest

from sidecar.core.units import GIB, MIB
from tests.gpu.steps import kv_tokens, launched, plan_of, show, under_the_daemon, unload, write_config
from tests.support.http import complete, request
from tests.support.llama_swap import running_llama_swap
from tests.support.processes import SIDECAR, run_sidecar

pytestmark = pytest.mark.timeout(600)

MP = ("--distributed-executor-backend", "mp")


def test_a_launch_that_overhead_stops_serves_through_the_wrapper(machine, llama_swap_binary):
    command = machine.command("${PORT}", "--gpu-memory-utilization", "0.9")
    write_config(machine, unaided=command, m=[*SIDECAR, "exec", "--model", "${MODEL_ID}", "--", *command])
    machine.env["SIM_LOAD_MIB"] = "100"
    held = (machine.gpu().total * 15 // 100 // GIB + 1) * 1024  # 12 GiB on an H100
    with (
        machine.holding(held) as holder,
        running_llama_swap(llama_swap_binary, machine.config, env=machine.env) as swap,
    ):
        status, answer = complete(swap.url, "unaided")
        assert (status, "exited prematurely" in answer) == (500, True)
        print(run_sidecar("plan", "m", env=machine.env).stdout)
        plan = plan_of(machine)
        status, answer = complete(swap.url)
        assert status == 200, answer
        print(answer[:300])
        gpu = machine.gpu()
    print(f"{held} MiB held; planned {plan['utilization']}; {gpu.free // MIB} MiB free after a completion")
    assert plan["verdict"] == "corrected"
    assert plan["gpus"][0]["overhead"]["source"] == "measured"
    assert {(each.pid == holder, each.kind) for each in gpu.holders if each.pid} == {(True, "other"), (False, "model")}


def test_the_guard_gives_back_what_a_plugin_takes(machine):
    total = machine.gpu().total
    tight = (*MP, "--gpu-memory-utilization", f"{(total - machine.tight_mib * MIB) / total:.4f}")
    with launched(machine, *tight, wrapped=False) as clean:
        assert clean.serves, clean.log()
    machine.add_stray_plugin()
    with launched(machine, *tight, wrapped=False) as unaided:
        assert "is less than desired GPU memory utilization" in unaided.log()
    show(unaided.log(), "ValueError: Free memory")

    machine.settings.write_text("guard: full\n")
    machine.env["SIM_LOAD_MIB"] = "100"
    with launched(machine, *tight) as guarded:
        show(guarded.log())
        assert guarded.serves, guarded.log()
        holders = [each.name for each in machine.gpu().holders if each.pid]
        assert complete(guarded.url)[0] == 200
    print(f"at {tight[-1]}: {kv_tokens(clean.log())} KV tokens clean, {kv_tokens(guarded.log())} guarded")
    assert [name.startswith("VLLM::Worker") for name in holders] == [True]
    assert "Lowers" not in guarded.log()
    assert kv_tokens(guarded.log()) == pytest.approx(kv_tokens(clean.log()), rel=0.01)
    assert (guarded.process.returncode, "Traceback" in guarded.log()) == (0, False), guarded.log()


def test_the_guard_leaves_the_computing_process_alone(machine):
    machine.add_stray_plugin()
    machine.settings.write_text("guard: full\n")
    with launched(machine, "--gpu-memory-utilization", "0.5") as guarded:
        show(guarded.log())
        assert [each.name for each in machine.gpu().holders if each.pid] == ["VLLM::EngineCore"]
        assert complete(guarded.url)[0] == 200
    assert "MainProcess released" in guarded.log()
    assert "EngineCore released" not in guarded.log()


def test_the_daemon_follows_a_launch_and_the_next_one_profits(machine, llama_swap_binary):
    write_config(machine, m=machine.command("${PORT}", "--gpu-memory-utilization", "0.8"))
    with under_the_daemon(machine, llama_swap_binary) as (swap, daemon):
        assert complete(swap.url)[0] == 200
        assert machine.load(daemon.model("m")["launch"]["url"]) == {200}
        daemon.until(lambda: daemon.model("m")["launch"]["seen"]["served"], "the load to be noticed")
        holders = [each for each in daemon.status()["gpus"][0]["holders"] if each["pid"]]
        assert [(each["name"], each["model"]) for each in holders] == [("VLLM::EngineCore", "m")]  # and not the daemon
        first = daemon.model("m")
        blocks = re.search(r'num_gpu_blocks="(\d+)"', request(f"{first['launch']['url']}/metrics")[1])
        assert (first["state"], first["kv_tokens"], daemon.alerts()) == ("ready", int(blocks[1]) * 16, [])
        with machine.holding(1024) as intruder:
            assert [alert["pid"] for alert in daemon.until(lambda: daemon.alerts("intruder"), "the alert")] == [
                intruder
            ]
        unload(swap, daemon)

        machine.settings.write_text("mode: max\n")
        assert complete(swap.url)[0] == 200
        assert machine.load(daemon.model("m")["launch"]["url"]) == {200}
        gpu = machine.gpu()
        daemon.until(lambda: daemon.model("m")["kv_tokens"], "the KV tokens")
        second = daemon.model("m")
        plan = second["launch"]["plan"]
        print(
            f"KV tokens at 0.8: {first['kv_tokens']}; "
            f"at {plan['utilization']['planned']}: {second['kv_tokens']}, predicted {plan['kv_tokens']}"
        )
        print(
            f"growth learned: {plan['lessons']['growth'] // MIB} MiB; "
            f"unused after the load: {gpu.free // MIB} MiB, {gpu.free / gpu.total:.2%}"
        )
        assert plan["utilization"]["planned"] > 0.8
        assert plan["kv_tokens"] == pytest.approx(second["kv_tokens"], rel=0.01)
        assert gpu.free <= 0.02 * gpu.total


def test_a_plugins_launch_gets_the_full_guard_by_itself(machine, llama_swap_binary):
    machine.add_stray_plugin()
    write_config(machine, m=machine.command("${PORT}", *MP, "--gpu-memory-utilization", "0.9"))
    with under_the_daemon(machine, llama_swap_binary) as (swap, daemon):
        launches = []
        for _ in range(2):
            assert complete(swap.url)[0] == 200
            daemon.until(lambda: daemon.model("m")["state"] == "ready", "the model")
            launches.append(daemon.model("m")["launch"])
            unload(swap, daemon)
        print(run_sidecar("report", "m", env=machine.env).stdout)
    found = [
        (each["plan"]["changes"]["guard"], sorted(stray["role"] for stray in each["seen"]["strays"]))
        for each in launches
    ]
    assert found == [("pin", ["api_server", "engine_core"]), ("full", [])]
