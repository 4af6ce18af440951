"""When a plan asks the guard for a rescue or a cap, and what it learns from the answer."""

import pytest

from sidecar.core.guard import GuardReport, GuardSeen, Lowering, Rescue
from sidecar.core.launches import Changes
from sidecar.core.plans import CardShare
from sidecar.core.records import GpuSeen, Seen
from sidecar.core.units import GIB, MIB
from sidecar.planner.inputs import Sharing
from sidecar.planner.plan import make_plan
from tests.support.planning import RTX_3090, after, cards, codes, gpu, inputs, said, size

REPORT = GuardReport(stamp="1", model="m")
CRASH = Seen(outcome="failed_start", cause="cuda_error")


def script(gpus, **more):
    """Nothing is known of it, not even its cards."""
    given = inputs(gpus, None, engine="unknown", launcher="script", model_size=False, guard_only=True, **more)
    given.launch.takes_guard, given.launch.takes_value, given.launch.gpus = True, False, None
    return given


def reported(gpus, value=0.9, **more):
    return inputs(gpus, value, launcher="script", guard_only=True, takes_env=False, **more)


@pytest.mark.parametrize(
    ("given", "rescue"),
    [
        (inputs(cards(1, 3 * GIB)), None),
        (inputs(cards(2), plugins={"patcher": "1"}), Rescue(GIB, 9 * GIB)),
        (inputs(cards(1, 21 * GIB)), Rescue(GIB, 9 * GIB)),
        (inputs(cards(1, 21 * GIB), guard="off"), None),
        (inputs(cards(1, 21 * GIB), mode="observe"), None),
        (inputs(cards(1, 21 * GIB), model_size=size(30 * GIB)), None),
        (inputs([gpu(0, 13 * GIB, kind="leaving")]), Rescue(GIB, 9 * GIB)),
        (script(cards(2)), None),
        (script([gpu(0), gpu(1, 100 * MIB)]), Rescue(GIB)),
        (script(cards(1, GIB), reserve={0: 2 * GIB}), Rescue(3 * GIB)),
        (script(cards(1, GIB), guard_obstacle="the folder is shared"), None),
        (reported(cards(1)), None),
        (reported(cards(1, 500 * MIB)), Rescue(GIB, 9 * GIB)),
    ],
)
def test_who_gets_the_rescue(given, rescue):
    plan = make_plan(given)
    assert plan.changes.rescue == rescue
    assert any(each.code == "rescue" and each.level == "change" for each in plan.findings) == bool(rescue)


def test_a_cap_is_the_value_that_a_native_command_would_get():
    native, plan = make_plan(inputs(cards(1, 3 * GIB))), make_plan(reported(cards(1, 3 * GIB)))
    assert (plan.changes.utilization, plan.changes.cap) == (None, native.changes.utilization)
    assert (plan.utilization, plan.kv_tokens) == (native.utilization, native.kv_tokens)
    assert "Asks the guard to lower 0.9 to 0.817" in said(plan)


def test_the_guard_is_never_asked_to_raise():
    plan = make_plan(reported(cards(1), 0.5, mode="max"))
    assert plan.changes == Changes() and "not_raised" in codes(plan)


def test_without_the_guard_no_cap_is_claimed():
    blocked = make_plan(reported(cards(1, 3 * GIB), guard_obstacle="the folder is shared"))
    blamed = make_plan(after(reported(cards(1, 3 * GIB)), CRASH))
    for plan, cause in ((blocked, "no_guard"), (blamed, "on_trial")):
        assert (plan.changes, plan.utilization.planned, codes(plan).count(cause)) == (Changes(), 0.9, 1)
        assert "Not applied" in said(plan)


def test_a_script_loses_the_guard_after_two_failures_that_it_survives_without():
    given = script(cards(1, GIB))
    for _ in range(2):
        assert make_plan(given).changes.rescue
        given = after(given, CRASH)
        assert make_plan(given).omitted == ["guard"]
        given = after(given, Seen(ready_after=9, outcome="stopped"))
    assert (make_plan(given).changes, "withdrawn" in codes(make_plan(given))) == (Changes(), True)


def test_a_script_that_is_refused_without_the_guard_gets_it_back():
    on_trial = after(script(cards(1, 5 * GIB)), CRASH)
    assert make_plan(after(on_trial, Seen(outcome="failed_start", cause="refused"))).changes.rescue


@pytest.mark.parametrize(
    ("guard", "source"),
    [
        (GuardSeen(capped=Lowering(0.9, 0.817)), "learned"),
        (GuardSeen(capped=Lowering(0.9, 0.817), rescued=Lowering(0.817, 0.7)), "learned"),
        (None, "estimated"),
    ],
)
def test_a_size_is_learned_only_from_the_budget_that_the_engine_had(guard, source):
    seen = Seen(ready_after=9, kv_bytes=7 * GIB, kv_tokens=114_688, guard=guard, utilization=guard and guard.value)
    non_kv = make_plan(after(reported(cards(1, 3 * GIB)), seen)).non_kv
    assert non_kv.source == source
    assert not guard or non_kv.bytes == pytest.approx(guard.value * RTX_3090 - 7 * GIB, abs=MIB)


def test_no_size_is_learned_where_only_some_ranks_were_rescued():
    guard, held = GuardSeen(rescued=Lowering(0.9, 0.7)), [GpuSeen(index=n, total=RTX_3090, peak=GIB) for n in (0, 1)]
    seen = Seen(ready_after=9, kv_bytes=12 * GIB, kv_tokens=114_688, gpus=held, guard=guard, utilization=0.7)
    assert make_plan(after(inputs(cards(2), guard="pin"), seen)).non_kv.source == "estimated"


@pytest.mark.parametrize("make", [inputs, reported])
def test_an_unset_value_is_not_given_more_than_vllm_would_fall_back_on(make):
    reserve = {"regime": "D", "reserve": {0: 200 * MIB}}
    assert make_plan(make(cards(1), 0.99, **reserve)).changes.value == 0.936
    assert make_plan(make(cards(1), None, **reserve, report=REPORT)).changes.value == 0.92
    sharing = Sharing(companions=["small"], shares=[CardShare(gpu=0, bytes=RTX_3090 - 200 * MIB, beside=["small"])])
    assert make_plan(make(cards(1), None, regime="D", sharing=sharing, report=REPORT)).changes.value == 0.92
