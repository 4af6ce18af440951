"""Each of the planner's rules, in a case that comes out differently without it."""

import re
from pathlib import Path

import pytest
from msgspec import structs

from sidecar.core.learned import CardPeriod
from sidecar.core.plans import CardShare
from sidecar.core.probes import ProbeResult, Trial, Tuning
from sidecar.core.records import Seen, Stray
from sidecar.core.units import GIB, MIB
from sidecar.planner import plan as planner
from sidecar.planner.inputs import Sharing
from sidecar.planner.rules import RULES
from tests.support.planning import RTX_3090, Engine, after, cards, codes, gpu, inputs, on, probed, size

NAMES = [rule.__name__ for rule in RULES]
NVLS = {"NCCL_NVLS_ENABLE": "0"}
TUNING = Tuning(
    time=0,
    baseline=ProbeResult(time=0),
    trials=[Trial(env=NVLS, result=ProbeResult(time=0), saved=96 * MIB, helps=True)],
)


def sglang_after_strays():
    strays = [Stray(0, 7, "sglang::scheduler", "worker", 400 * MIB)]
    return after(inputs(cards(2), 0.8, engine="sglang", regime=None), Seen(strays=strays, ready_after=9))


def desktop_moved_a_little():
    _, given = Engine(overhead=300 * MIB).runs(inputs(cards(1, 3 * GIB)), 3)
    return on(given, cards(1, 3 * GIB + 40 * MIB))


def started_against_the_estimate():
    return after(inputs(cards(1), model_size=size(40 * GIB)), Seen(ready_after=9, outcome="stopped"))


def after_a_huge_allocation():
    return Engine(load=[11 * GIB]).run(inputs(cards(1)))[2]


def refused_once():
    return after(inputs(cards(1), model_size=False), Seen(outcome="failed_start", cause="refused"))


def desktop_at(low, high):
    return {0: [CardPeriod(0, int(low), int(high))]}


def broken_p2p():
    return inputs(cards(2), probe=structs.replace(probed(cards(2), 300 * MIB), p2p_broken=True))


def half_a_card():
    return Sharing(companions=["b"], shares=[CardShare(gpu=0, bytes=RTX_3090 // 2, beside=["b"])])


def beside_a_growing_model():
    growth = Sharing(growth=[CardShare(gpu=0, bytes=2 * GIB, beside=["b"])])
    return inputs([gpu(0, 8 * GIB, kind="model", model="b")], sharing=growth)


def needing(share):
    """A model that needs this share of a 3090 to hold its context, give or take very little."""
    return size(share * RTX_3090 - 512 * MIB, doubt=2 * MIB)


# By rule: the inputs, the value that the engine gets, and the code with which the plan says why.
CASES = {
    "add_guard": (lambda: inputs(cards(2), plugins={"patcher": "1"}), 0.9, "guard"),
    "isolate_workers": (sglang_after_strays, 0.8, "one_device"),
    "disable_broken_p2p": (broken_p2p, 0.9, "p2p_broken"),
    "tune_nccl": (lambda: inputs(cards(2, 1750 * MIB), tuning=TUNING), 0.872, "tuned"),
    "bound_learned_room": (after_a_huge_allocation, 0.9, "room_bounded"),
    "forbid_risky_raise": (lambda: inputs([gpu(unified=True)], 0.5, mode="max"), 0.5, "not_raised"),
    "raise_to_max": (lambda: inputs(cards(1), 0.5, mode="max"), 0.945, "raised"),
    "pass_start_check": (lambda: inputs(cards(1, 3 * GIB)), 0.817, "refused"),
    "keep_headroom": (lambda: inputs(cards(2, 1750 * MIB)), 0.868, "thin"),
    "allow_for_desktop": (
        lambda: inputs(cards(1, 3 * GIB), card_periods=desktop_at(3 * GIB, 4 * GIB)),
        0.774,
        "refused",
    ),
    "hold_context": (lambda: inputs(cards(2, 1750 * MIB), model_size=needing(0.87)), 0.881, "thin_room"),
    "trade_room_for_context": (lambda: inputs(cards(1, 3 * GIB), model_size=needing(0.84)), 0.84, "thin_room"),
    "retry_lone_refusal": (refused_once, 0.9, "retried"),
    "spare_running_models": (beside_a_growing_model, 0.541, "shared"),
    "await_leavers": (lambda: inputs([gpu(0, 13 * GIB, kind="leaving")]), 0.9, "kept_for_leavers"),
    "hold_to_share": (lambda: inputs(cards(1), model_size=size(5 * GIB), sharing=half_a_card()), 0.445, "shared"),
    "keep_last_value": (desktop_moved_a_little, 0.817, "refused"),
    "give_up": (lambda: inputs(cards(1, 21 * GIB)), 0.9, "will_not_fit"),
    "trust_served_launch": (started_against_the_estimate, 0.9, "has_served"),
    "add_rescue": (lambda: inputs(cards(1, 3 * GIB), guard_only=True), 0.817, "rescue"),
    "keep_unreachable_value": (lambda: inputs(cards(1, 3 * GIB), takes_value=False), 0.9, "passthrough"),
    "only_observe": (lambda: inputs(cards(1, 3 * GIB), mode="observe"), 0.9, "observing"),
}


def outcome(given, code):
    plan = planner.make_plan(given)
    return plan.utilization.planned, code in codes(plan)


def test_the_manual_lists_the_same_rules_in_the_same_order():
    manual = (Path(__file__).parents[2] / "docs" / "planning.md").read_text(encoding="utf-8")
    table = manual.partition("| Rule | What it does |\n")[2].partition("\n\n")[0]
    assert re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE) == NAMES


@pytest.mark.parametrize("name", NAMES)
def test_a_rule_acts_and_says_why_and_is_missed_if_removed(name, monkeypatch):
    make_inputs, value, code = CASES[name]
    given = make_inputs()
    assert outcome(given, code) == (value, True)
    monkeypatch.setattr(planner, "RULES", [rule for rule in RULES if rule.__name__ != name])
    assert outcome(given, code) != (value, True)
