"""A launch beside a model that is running, or on cards of different sizes, through the real commands."""

import re

import pytest

from sidecar.core.units import GIB, KIB
from sidecar.sim.host import H100, RTX_3090, card
from tests.support.dry_run import TOGETHER, plan
from tests.support.http import request
from tests.support.processes import SIDECAR, run_sidecar
from tests.support.site import VALUE, Site

UNEQUAL = [card(47.4), card(15.6)]


def together(host, **settings):
    site = Site(host, probe=False, **settings)
    site.config = TOGETHER
    site.env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    return site


def serving_after_load(site, order):
    """All start before any is loaded, so each still has its growth to come."""
    urls = {name: site.start_alone(name) for name in order}
    body = {"model": "m", "prompt": "Hello"}
    return {name for name, url in urls.items() if request(f"{url}/v1/completions", body)[0] == 200}


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_a_model_that_spans_unequal_cards_needs_the_same_on_each(sim, order):
    with together(sim(UNEQUAL, vllm_version="0.35.0")) as site:
        site.add_model("a", value=None, tp=2, weights_mib=8000)
        site.add_model("b", value=None, weights_mib=25_000)
        found = plan(site)
        large, small = (need["bytes"] for need in found["models"]["a"]["needs"])
        assert (large, found["together"]["shortfalls"]) == (small, [])
        assert serving_after_load(site, order) == {"a", "b"}


def test_the_part_of_a_budget_that_a_larger_card_never_gives_is_not_waited_for(sim):
    with together(sim(UNEQUAL)) as site:
        site.add_model("a", value=0.9, tp=2, weights_mib=8000)
        site.add_model("b", value=0.9, weights_mib=25_000)
        site.write_settings(share=False)
        assert site.ask("a")[VALUE] == 0.9  # of 47 GiB, but it takes 14 as on the smaller card
        site.write_settings()
        # What is left after the first's budget, both CUDA contexts, and 1 GiB of room for each.
        assert site.ask("b")[VALUE] == pytest.approx((47.4 - 0.9 * 15.6 - 0.39 - 0.29 - 2) / 47.4, abs=0.002)


@pytest.mark.parametrize("version", ["0.8.5", "0.20.2", "0.35.0"])
def test_what_a_larger_card_never_gives_is_shown_as_idle_and_not_as_cache(sim, version):
    with Site(sim(UNEQUAL, vllm_version=version), probe=False) as site:
        site.add_model("a", value=0.9, tp=2, weights_mib=8000, CUDA_DEVICE_ORDER="PCI_BUS_ID")
        large, small = plan(site, "a")["gpus"]
        bars = [line for line in run_sidecar("plan", "a", env=site.env).stdout.splitlines() if line.startswith("GPU")]
        site.start_alone("a")
        free = [site.host.gpus.free(gpu) for gpu in (0, 1)]
    assert (large["idle"], small["idle"]) == (pytest.approx(free[0] - free[1], abs=0.01 * GIB), 0)
    cells = [bar.count("▓") * each.total for bar, each in zip(bars, UNEQUAL, strict=True)]
    assert cells[0] == pytest.approx(cells[1], rel=0.3)


def test_the_sum_for_a_larger_card_that_is_the_tightest_ends_in_the_cache_that_it_gets(sim):
    with Site(sim(UNEQUAL), probe=False) as site:
        site.host.hold(0, 12_000)
        site.add_model("a", value=0.9, tp=2, weights_mib=4000, CUDA_DEVICE_ORDER="PCI_BUS_ID")
        found, text = plan(site, "a"), run_sidecar("plan", "a", env=site.env).stdout
    assert found["limiting_gpu"] == 0
    cache = float(re.search(r"= +([\d.]+) GiB KV cache", text)[1]) * GIB
    assert cache == pytest.approx(found["kv_tokens"] * 64 * KIB, rel=0.01)


@pytest.mark.parametrize(("weights_mib", "serving"), [(8600, {"a", "b"}), (9150, {"a"}), (9600, {"a"})])
def test_a_launch_that_would_be_refused_never_takes_a_running_models_room_for_load(sim, weights_mib, serving):
    with together(sim([RTX_3090])) as site:
        site.add_model("a", value=0.49, weights_mib=4000)
        site.add_model("b", value=0.9, weights_mib=weights_mib)
        site.write_settings(share=False)  # so that it keeps its value
        site.start_alone("a")
        site.write_settings()
        site.start_alone("b")
        site.start_alone = lambda name: site.models[name]["proxy"]
        assert serving_after_load(site, "ba") == serving


def test_the_strays_of_a_running_model_do_not_count_as_its_growth(sim):
    values = []
    for stray in (0, 400):
        with together(sim([RTX_3090])) as site:
            site.add_model("a", value=None, SIM_STRAY_MIB=stray)
            site.add_model("b", value=None)
            site.start_alone("a")
            values.append(site.ask("b")[VALUE])
    assert (values[0] - values[1]) * RTX_3090.total == pytest.approx(0.39 * GIB, abs=0.03 * GIB)


@pytest.mark.parametrize(("weights_mib", "leaves_room"), [(10_100, True), (10_300, False)])
def test_no_room_is_left_for_a_fixed_model_that_would_then_take_the_room_for_load(sim, weights_mib, leaves_room):
    with together(sim([RTX_3090])) as site:
        site.add_model("a", value=None, weights_mib=9000)
        path = site.host.gguf("b", weights_mib)
        site.models["b"] = {"cmd": f"{site.host.llama_server} -m {path} -c 8192 -ngl 99 --port ${{PORT}}"}
        site.write_config()
        found = plan(site)
    assert found["together"]["shortfalls"] == []
    said = " ".join(found["models"]["a"]["reasons"])
    assert (found["models"]["a"]["utilization"]["planned"] < 0.92) == leaves_room
    assert ("It leaves no room for b until it has been watched" in said) == (not leaves_room)


def test_no_room_is_left_for_a_tuned_model_that_would_then_take_the_room_for_load(sim):
    with together(sim([H100])) as site:
        site.add_model("a", "--max-model-len", 2048, value=None, weights_mib=22_000)
        site.add_model("b", "--max-model-len", 2048, value=0.683, weights_mib=54_200)
        said = " ".join(plan(site, "a")["reasons"])
        assert serving_after_load(site, "ab") == {"a"}
    assert "It leaves no room for b until it has been watched" in said


def test_beside_a_model_that_has_served_a_high_estimate_does_not_cost_the_room_for_load(sim):
    with together(sim([H100])) as site:
        site.add_model("a", "--max-model-len", 2048, value=None, weights_mib=22_000)
        site.add_model("b", "--max-model-len", 2048, value=None, weights_mib=53_000)
        assert [name for name in "ab" if site.ask(name)] == ["a", "b"]


def test_a_capacity_that_is_too_small_is_not_given_as_the_reason_and_both_still_start(sim):
    with together(sim([RTX_3090])) as site:
        site.add_model("a", value=None, weights_mib=12_000)
        site.add_model("b", value=None, weights_mib=2000)
        for entry in site.models.values():
            entry["capacities"] = {"gpu0": 12_000}
        site.config = {
            "routing": {"router": {"use": "capacity", "settings": {"capacity": {"pools": {"gpu0": 24_000}}}}}
        }
        site.write_config()
        assert "the least that it needs, though it declares only 11.72 GiB" in plan(site, "a")["reasons"][0]
        assert serving_after_load(site, "ba") == {"a", "b"}


def test_the_entry_that_lacks_the_wrapper_is_named_where_others_have_it(sim, llama_swap_binary):
    with together(sim([RTX_3090])) as site:
        site.add_model("a", value=None)
        site.add_model("b", value=0.99)
        site.models["a"]["cmd"] = f"{' '.join(SIDECAR)} exec --model a -- {site.models['a']['cmd']}"
        site.write_config()
        site.run_swap(site.config_file)
        assert "Nothing is applied to b, as its entry does not start with `sidecar exec`." in plan(site, "b")["reasons"]
