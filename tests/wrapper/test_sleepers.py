"""Engines that llama-swap's vllm-wrapper puts to sleep."""

import shlex

import pytest

from sidecar.core.clock import uptime
from sidecar.core.records import Seen
from tests.support.http import get_json
from tests.support.processes import free_port, wait_for
from tests.support.wrapped import EXEC, url_of


def start(site, engine, place):
    address = f"127.0.0.1:{free_port()}"
    command = ["vllm-wrapper", "serve", "--vllm-url", url_of(engine), "--listen", address, "--"]
    prefix = [*EXEC, "--model", "sleepy", "--"]
    command = [*prefix * (place != "inside"), *command, *prefix * (place != "outside"), *engine]
    return site.start(command, f"http://{address}", VLLM_SERVER_DEV_MODE=1, SIM_ACTIVATION_MIB=3000).serves()


def put_to_sleep(running, engine):
    running.process.terminate()
    running.process.wait()
    wait_for(lambda: get_json(f"{url_of(engine)}/is_sleeping")["is_sleeping"])


@pytest.mark.parametrize("place", ["outside", "inside", "both"])
def test_a_sleeper_is_no_orphan_and_its_residue_counts(site, place):
    site.configure(models={name: {"cmd": "engine ${PORT}"} for name in ("sleepy", "new")})
    site.host.hold(0, 2500, graphics=True)
    engine = site.vllm(0.92, "--enable-sleep-mode")
    running = start(site, engine, place)
    assert running.fraction < 0.9
    assert len(site.store.launches()) == running.said.count("Lowers") == 1
    put_to_sleep(running, engine)
    if place != "inside":
        site.store.save_seen(site.record("sleepy").id, Seen(leader_gone=uptime() - 100))
    new = site.launch("new", site.vllm(0.85))
    assert new.fraction < 0.75
    assert "waiting for sleepy" not in new.said
    assert [holder.model for holder in site.holders("new") if holder.kind == "sleeper"] == ["sleepy"]


@pytest.mark.parametrize(("sets", "least", "most"), [("sleepy & new", 0.25, 0.35), ("sleepy | new", 0.75, 0.85)])
def test_a_sleeper_that_may_be_woken_beside_a_launch_keeps_its_full_size(site, sets, least, most):
    engines = {"sleepy": site.vllm(0.6, "--enable-sleep-mode"), "new": site.vllm(0.9)}
    models = {name: {"cmd": shlex.join(map(str, argv)), "proxy": url_of(argv)} for name, argv in engines.items()}
    site.configure(models=models)  # with no companion yet, so that it takes more than its later share
    put_to_sleep(start(site, engines["sleepy"], "outside"), engines["sleepy"])
    site.configure(models=models, matrix={"sets": {"all": sets}})
    assert least < site.launch("new", engines["new"]).fraction < most


@pytest.mark.parametrize("left", ["asleep", "awake"])
def test_a_wake_is_left_alone(site, left):
    engine = site.vllm(0.9, "--enable-sleep-mode")
    first = start(site, engine, "outside")
    if left == "asleep":
        put_to_sleep(first, engine)
    else:
        first.process.kill()
        first.process.wait()
    second = start(site, engine, "outside")
    assert second.fraction == 0.9
    assert "Wakes the sleeping engine" in second.said
    assert "waiting for sleepy" not in second.said
    plan = site.record("sleepy").plan
    assert (plan.argv, plan.env) == (plan.original_argv, {})


def test_a_wake_that_will_not_fit_is_warned_of(site):
    engine = site.vllm(0.9, "--enable-sleep-mode")
    put_to_sleep(start(site, engine, "outside"), engine)
    site.host.hold(0, 8000, graphics=True)
    command = ["vllm-wrapper", "serve", "--vllm-url", url_of(engine), "--listen", f"127.0.0.1:{free_port()}"]
    site.launch("sleepy", [*command, "--", *engine]).says("short. If it fails, restart the engine.")


def test_a_quick_wake_does_not_stand_for_the_time_that_a_start_takes(site):
    engine = site.vllm(0.5, "--enable-sleep-mode")
    for seconds in (500, 1):
        put_to_sleep(start(site, engine, "outside"), engine)
        site.store.save_seen(site.record("sleepy").id, Seen(ready_after=seconds))
    site.launch("slow", site.vllm(0.1), SIM_STEP_SECONDS=300)
    site.launched("slow")
    site.launch("sleepy", site.vllm(0.1)).says("out of time to wait for slow")
