"""No memory failure twice, and no lesson from what was not one."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from sidecar.core.units import GIB, MIB
from sidecar.sim.host import H100
from tests.support.site import VALUE


def first_answer(site, model="m"):
    """Each retry follows at once."""
    answer = next(filter(None, (site.ask(model) for _ in range(3))), None)
    assert answer, f"three launches failed\n{site.daemon.output()}"
    return answer


def again(site, model="m"):
    site.seen(model, "ready_after")
    site.seen(model, "served")
    site.unload()
    return site.ask(model)


def guards(site):
    return [launch["plan"]["changes"]["guard"] for launch in site.launches("m")]


@pytest.mark.parametrize(
    ("tp", "value", "plugin", "swap"),
    [(8, 0.9, True, True), (2, 0.96, False, True), (2, 0.96, True, False), (1, 0.98, False, False)],
)
def test_strays_that_no_guard_removes_are_fitted_around_and_the_value_stays(deploy, tp, value, plugin, swap):
    site = deploy(tp)
    if plugin:
        site.host.plugin("patcher", stray=False)
    site.add_model("m", tp=tp, value=value, SIM_STRAY_MIB=330, SIM_STEP_SECONDS=0.5)
    site.start(swap=swap)
    served = first_answer(site)[VALUE]
    if plugin:  # it loads the guard, whose rescue saves even the first start
        assert site.seen("m", "guard")["rescued"] and len(site.launches("m")) == 1
        served = again(site)[VALUE]
    else:
        assert site.launches("m")[0]["seen"]["cause"] == "refused"
    assert served < value
    assert again(site)[VALUE] == served
    site.seen("m", "ready_after")
    assert site.plan("m")["utilization"]["planned"] == served


@pytest.mark.parametrize(
    ("value", "held", "load"),
    [(0.9889, 0, "151,224,454"), (0.82, 11878, "151,678,768,1536,1536")],
    ids=["edge", "foreign-fitted"],
)
def test_a_load_that_was_recorded_to_run_out_is_survived_by_the_third_launch(deploy, value, held, load):
    site = deploy([H100])
    if held:
        site.host.hold(0, held)
    site.add_model("m", value=value, SIM_LOAD_MIB=load)
    site.start()
    served = first_answer(site)[VALUE]
    first = site.launches("m")[0]["seen"]
    assert (first["outcome"], first["cause"]) == ("crashed", "out_of_memory")
    assert again(site)[VALUE] == served < value


@pytest.mark.parametrize("cause", ["bad_flag", "port_in_use", "timeout"])
def test_a_failure_with_another_cause_does_not_cost_the_guard(deploy, cause):
    site = deploy(2)
    site.host.plugin("patcher")
    site.config["healthCheckTimeout"] = 15 if cause == "timeout" else 120
    flags = ["--no-such-flag"] * (cause == "bad_flag")
    site.add_model("m", *flags, tp=2, SIM_STEP_SECONDS=60 if cause == "timeout" else 0)
    entry = site.models["m"]
    site.start()
    with socket.socket() as clash:
        if cause == "port_in_use":
            clash.bind(("127.0.0.1", int(entry["proxy"].rpartition(":")[2])))
        assert site.ask("m") is None
    assert site.seen("m", "cause") == cause
    plan = site.plan("m")
    assert (guards(site), plan["omitted"]) == (["pin"], [])
    assert plan["changes"]["guard"] != "off"


def test_a_guard_that_breaks_the_start_is_withdrawn_and_stays_so(deploy):
    site = deploy(2)
    site.host.plugin("patcher")
    site.add_model("m", tp=2, value=0.85, SIM_CRASH_WITH_GUARD=1)
    site.start()
    assert site.ask("m") is None
    assert site.ask("m")
    assert again(site) is None
    assert site.ask("m")
    assert again(site)
    assert [guard != "off" for guard in guards(site)] == [True, False, True, False, False]
    assert "withdrawn" in [finding["code"] for finding in site.plan("m")["findings"]]


def test_a_lowering_that_ends_in_too_little_kv_is_undone(deploy):
    site = deploy()
    site.host.hold(0, 1800, name="Xorg", graphics=True)
    # Activations far beyond any estimate leave the 1 GiB that the context needs, but only at the user's value.
    site.add_model("m", weights_mib=12_000, SIM_ACTIVATION_MIB=8650, SIM_LOAD_MIB=100)
    site.start()
    assert site.ask("m") is None
    assert site.seen("m", "cause") == "kv_too_small"
    assert site.launches("m")[0]["plan"]["changes"]["utilization"] < 0.9
    assert site.ask("m")[VALUE] == 0.9


def test_a_passing_shortage_is_not_learned_and_a_reload_is_advised(deploy):
    site = deploy()
    site.add_model("m")
    site.start()
    neighbour = site.host.hold(0, 9000)
    assert site.ask("m")[VALUE] < 0.6
    neighbour.end()
    assert "a reload would now give" in site.alert("degraded")["message"]
    assert again(site)[VALUE] == 0.9
    site.until(lambda: not site.daemon.alerts(), "the alert to close")
    assert site.opened() == ["degraded"]


def test_a_neighbour_that_lets_go_during_profiling_is_reported_as_a_race(deploy):
    site = deploy()
    site.add_model("m", value=0.5, weights_mib=2000, SIM_STEP_SECONDS=2)
    site.start()
    neighbour = site.host.hold(0, 8000)
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(site.ask, "m")
        site.until(lambda: len(sizes := site.host.gpus.holdings(0)) > 1 and min(s.bytes for s in sizes) > GIB)
        neighbour.end()
        assert asked.result() is None
    assert site.seen("m", "cause") == "memory_freed"
    assert "a race with a neighbour" in site.alert("launch_failed")["message"]
    assert site.plan("m")["verdict"] == "unchanged"


def test_a_late_stray_is_allowed_for_in_the_next_plan(deploy):
    site = deploy(2)
    site.add_model("m", tp=2, value=0.92)
    site.start(swap=False)
    stray = "/sim/stray?rank=1&device=0&mib=1200"  # it leaves too little for the first load
    site.start_alone("m")
    site.seen("m", "ready_after")
    assert site.tell("m", stray) == 200
    assert site.alert("stray_context")["bytes"] == 1200 * MIB
    site.unload()
    assert site.ask("m")[VALUE] < 0.92
    assert site.tell("m", stray) == 200
    assert [gpu["reserve"] for gpu in site.launches("m")[-1]["plan"]["gpus"]] == [1200 * MIB, 0]


def test_a_correction_that_does_not_arrive_is_reported(deploy):
    site = deploy()
    site.add_model("m")
    overruling = 'import sys, vllm\nsys.argv += ["--gpu-memory-utilization", "0.7"]\n'
    site.host.vllm.write_text(site.host.vllm.read_text().replace("import vllm\n", overruling))
    site.host.hold(0, 1800, name="Xorg", graphics=True)
    site.start()
    assert site.ask("m")[VALUE] == 0.7
    assert "The correction did not arrive" in site.alert("degraded")["message"]


def test_a_crash_that_an_intruder_caused_leaves_the_value_alone(deploy):
    site = deploy()
    site.add_model("m", value=0.8)
    site.start()
    assert site.ask("m")[VALUE] == 0.8
    intruder = site.host.hold(0, site.host.gpus.free(0) // 2**20 - 50)
    site.tell("m", "/sim/grow?rank=0&mib=200")
    assert site.seen("m", "cause") == "out_of_memory"
    assert site.seen("m", "intruded") > 3 * GIB
    intruder.end()
    assert site.ask("m")[VALUE] == 0.8


def test_running_out_of_memory_is_cured_where_the_driver_gives_no_sizes_by_process(deploy):
    site = deploy()
    site.host.fault("no-process-memory")
    site.add_model("m", value=0.97)
    site.start()
    assert site.ask("m") is None
    assert site.seen("m", "cause") == "out_of_memory"
    assert site.ask("m")[VALUE] < 0.95


def test_a_start_that_is_refused_at_once_is_not_refused_again(deploy):
    site = deploy(8)
    site.host.plugin("patcher")
    site.settings["guard"] = "off"
    site.add_model("m", tp=8, SIM_STEP_SECONDS=0)
    site.start()
    assert site.ask("m") is None
    assert site.seen("m", "cause") == "refused"
    assert site.ask("m")[VALUE] < 0.83
