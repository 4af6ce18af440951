"""Scripts that the sidecar knows nothing about, corrected by the guard under llama-swap and the daemon."""

import json

import pytest

from tests.support.dry_run import plan
from tests.support.processes import SIDECAR, run_sidecar
from tests.support.recording_engine import write_program
from tests.support.scripts import add_script
from tests.support.site import Site

GUARD_VARIABLES = {"PYTHONPATH", "SIDECAR_GUARD_RESCUE_MIB"}


def added_variables(site):
    names = {line.partition("=")[0] for line in (site.folder / "env").read_text().splitlines()}
    return {name for name in names - site.env.keys() if name.startswith(("SIDECAR_GUARD", "PYTHON", "VLLM"))}


def why(site):
    return " ".join(run_sidecar("why", "m", env=site.env).stdout.split())


def again(site):
    site.seen("m", "ready_after")
    site.unload()
    site.seen("m", "ended")
    return site.ask("m")


def test_a_script_is_rescued_at_its_first_launch_and_planned_from_its_second(deploy):
    site = deploy(2)
    holder = site.host.hold(1, 4096)
    add_script(site, "--gpu-memory-utilization 0.9", before="export CUDA_VISIBLE_DEVICES=1")
    site.start()
    assert site.ask("m")
    assert added_variables(site) == GUARD_VARIABLES
    site.seen("m", "served")
    first = site.launches("m")[-1]
    assert first["seen"]["guard"]["rescued"] == {"before": 0.9, "after": 0.775}
    assert (first["plan"]["verdict"], first["seen"]["utilization"]) == ("passthrough", 0.775)
    assert "so it lowered the value to 0.775" in why(site)

    listed = json.loads(run_sidecar("models", "--json", env=site.env).stdout)["models"]["m"]
    assert (listed["engine"], listed["utilization"], listed["handling"]) == ("vllm", 0.9, "corrected")
    plan = site.plan("m")
    assert (plan["engine"], [gpu["index"] for gpu in plan["gpus"]], plan["context"]) == ("vllm", [1], 8192)
    assert plan["non_kv"]["source"] == "learned"
    answer = again(site)
    assert answer["kv_tokens"] == pytest.approx(plan["kv_tokens"], rel=0.002)
    assert answer["gpu_memory_utilization"] == site.seen("m", "guard")["capped"]["after"] < 0.8
    assert site.launches("m")[-1]["seen"]["guard"]["rescued"] is None
    assert site.opened() == []

    holder.end()
    assert again(site)["gpu_memory_utilization"] == 0.9
    assert added_variables(site) == set()


def test_a_start_that_fails_after_its_value_was_lowered_is_not_called_rescued(deploy):
    site = deploy(1)
    site.host.hold(0, 14_000)
    add_script(site, "--gpu-memory-utilization 0.9", weights_mib=9000)
    site.start()
    assert site.ask("m") is None and site.seen("m", "outcome") == "failed_start"
    assert "The guard tried to rescue the start" in why(site)


def test_a_cap_is_not_applied_to_other_weights_behind_the_same_script(deploy):
    site = deploy(1)
    site.settings["reserve"] = {0: "12GiB"}
    site.host.hold(0, 512)
    add_script(site, "--gpu-memory-utilization 0.9")
    site.start()
    assert site.ask("m") and again(site)["gpu_memory_utilization"] < 0.5
    add_script(site, "--gpu-memory-utilization 0.9", weights_mib=16000)
    assert again(site)["gpu_memory_utilization"] == 0.9
    site.seen("m", "ready_after")
    assert "was planned for another model" in why(site) and "The guard lowered" not in why(site)
    assert site.plan("m")["weights"]["bytes"] > 15 * 2**30


def test_strays_behind_a_script_cost_one_start(deploy):
    site = deploy(4)
    site.host.plugin("patcher")
    add_script(site, "-tp 4 --gpu-memory-utilization 0.93")
    site.start()
    assert site.ask("m") is None and added_variables(site) == set()
    assert site.ask("m") and again(site)["gpu_memory_utilization"] == 0.93
    site.seen("m", "ready_after")
    last = site.launches("m")[-1]
    assert (last["plan"]["changes"]["guard"], last["seen"]["strays"], last["seen"]["guard"]["rescued"]) == (
        "full",
        [],
        None,
    )


def test_where_the_guard_is_lost_nothing_is_claimed_and_the_cure_works(deploy):
    site = deploy(1)
    site.host.hold(0, 4096)
    add_script(site, "--gpu-memory-utilization 0.9", before="export PYTHONPATH=/opt/mine")
    site.start()
    assert site.ask("m") is None
    assert (site.seen("m", "cause"), site.launches("m")[-1]["seen"]["guard"]) == ("refused", None)
    assert "No line of the guard was seen" in why(site) and "Begin its value with `${PYTHONPATH:+$PYTHONPATH:}`" in why(
        site
    )
    add_script(site, "--gpu-memory-utilization 0.9", before="export PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}/opt/mine")
    assert site.ask("m")


def test_a_script_that_the_guards_variable_breaks_goes_without_it(deploy):
    site = deploy(1)
    site.host.hold(0, 512)
    write_program(site.folder / "own" / "needed.py", "")
    write_program(site.folder / "paths.inc", f"export PYTHONPATH=${{PYTHONPATH:-{site.folder}/own}}\n")
    add_script(site, before=f'. {site.folder}/paths.inc; {site.host.python} -c "import needed" || exit 1')
    site.start()
    assert site.ask("m") is None
    assert site.ask("m") and added_variables(site) == set()
    assert site.launches("m")[-1]["plan"]["omitted"] == ["guard"]


@pytest.mark.parametrize("mode", ["fit", "observe"])
def test_a_wrapper_deep_inside_a_script_takes_the_guard_over(deploy, mode):
    site = deploy(1)
    site.host.hold(0, 4096)
    add_script(site, "--gpu-memory-utilization 0.9", prefix=f"{' '.join(SIDECAR)} exec --mode {mode} --")
    site.start()
    answer = site.ask("m")
    assert added_variables(site) == GUARD_VARIABLES
    assert (answer and answer["argv"][-1] < "0.8") == (True if mode == "fit" else None)
    [launch] = site.launches("m")
    assert (launch["launcher"], launch["seen"]["guard"]) == ("native", None)


@pytest.mark.parametrize("switch", ["nothing", "guard", "mode", "sidecar off"])
def test_each_switch_leaves_the_environment_as_it_was(site, switch):
    site.host.hold(0, 4096)
    site.write_settings(**{"guard": {"guard": "off"}, "mode": {"mode": "observe"}}.get(switch, {}))
    if switch == "sidecar off":
        run_sidecar("off", env=site.env)
    script = write_program(site.folder / "start.sh", f"#!/bin/sh\nenv > {site.folder}/env\n")
    assert run_sidecar("exec", "--model", "m", "--", script, env=site.env).returncode == 0
    assert added_variables(site) == (GUARD_VARIABLES if switch == "nothing" else set())


def test_a_native_launch_survives_strays_that_nobody_had_seen(deploy):
    site = deploy(2)
    site.host.plugin("patcher")
    site.add_model("m", tp=2, value=0.97)
    site.start()
    assert site.ask("m")
    assert site.seen("m", "guard")["rescued"]["before"] == 0.97
    site.seen("m", "served")
    assert not [each for each in site.daemon.alerts() if "did not arrive" in str(each)]
    assert plan(site, "m")["changes"]["guard"] == "full"


@pytest.mark.parametrize(("version", "order"), [("0.35.0", ("m", "other")), ("0.20.2", ("other", "m"))])
def test_after_one_launch_a_script_shares_a_card_in_either_order(sim, version, order):
    with Site(sim(1, vllm_version=version), sample_interval=0.2) as site:
        add_script(site)
        site.add_model("other", value=None)
        site.config["groups"] = {"both": {"swap": False, "members": ["m", "other"]}}
        site.start()
        assert site.ask("m") and added_variables(site) == GUARD_VARIABLES
        site.seen("m", "served")
        site.unload()
        site.seen("m", "ended")
        first, second = (site.ask(model)["kv_tokens"] for model in order)
        assert first == pytest.approx(second, rel=0.1)
        assert site.seen("m", "guard")["capped"]["after"] < 0.5
        assert "as it was asked" in why(site)
        assert f"value {'unset' if version == '0.35.0' else 0.92} -> 0.4" in why(site)
        assert " 1 -> 0.4" not in why(site)

        site.write_settings(share=False)
        site.unload()
        site.seen("m", "ended"), site.seen("other", "ended")
        assert site.ask("m") and added_variables(site) == set()
