from unittest.mock import ANY

from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.core.launches import Changes
from sidecar.core.units import GIB, MIB
from sidecar.planner.plan import make_plan
from tests.support.planning import RTX_3090, VERSIONS, Engine, gpu, inputs, size

HELD = st.lists(st.integers(0, 8 * GIB) | st.integers(0, RTX_3090) | st.integers(0, 100 * MIB), min_size=1, max_size=4)
VALUES = st.none() | st.integers(500, 10_000).map(lambda steps: steps / 10_000)
SIZES = st.just(False) | st.builds(
    size, st.integers(GIB, 22 * GIB), st.sampled_from([4096, 65_536]), st.integers(512, 200_000)
)
CHECKED = st.sampled_from(["B", "C1", "C2", "C3"])


def host(held):
    return [gpu(index, size) for index, size in enumerate(held)]


@settings(max_examples=1500)
@given(HELD, st.integers(0, 2 * GIB), VALUES, SIZES, CHECKED, st.sampled_from(["fit", "max"]), st.booleans())
def test_more_overhead_never_raises_a_value(held, more, value, model, regime, mode, auto):
    options = {"regime": regime, "model_size": model, "mode": mode, "auto_length": auto}
    before = make_plan(inputs(host(held), value, **options))
    after = make_plan(inputs(host([min(RTX_3090, held[0] + more), *held[1:]]), value, **options))
    if after.verdict != "will_not_fit":  # that one runs the user's command, which is no choice of value
        assert after.utilization.planned <= before.utilization.planned


@settings(max_examples=1000)
@given(HELD, VALUES, SIZES, st.sampled_from(list(VERSIONS)), st.integers(0, 4 * GIB), st.booleans())
def test_fit_never_exceeds_the_users_value_and_its_sums_add_up(held, value, model, regime, reserve, auto):
    plan = make_plan(inputs(host(held), value, regime=regime, model_size=model, reserve={0: reserve}, auto_length=auto))
    if plan.verdict == "corrected":
        assert 0 < plan.changes.utilization < (plan.utilization.requested or 1.0)
        assert plan.utilization.planned <= (plan.utilization.limit or 1.0)
    else:
        assert plan.changes == Changes(rescue=ANY)
    for card in plan.gpus:
        assert card.free - card.overhead.bytes - card.strays.bytes - card.budget == card.room


@settings(max_examples=300)
@given(st.integers(0, 8 * GIB), st.integers(700, 990), st.integers(0, 1200 * MIB), st.integers(0, 400 * MIB))
def test_values_settle_and_a_launch_that_worked_is_never_broken(held, steps, load, stray):
    engine, start = Engine(load=[load], stray=stray, curable=False), inputs(host([held, 0]), steps / 1000)
    results, _ = engine.runs(start, 8)
    assert {*results[2:]} == {(results[2][0], None)}
    start.settings.mode = "observe"
    if engine.run(start)[1].cause is None:
        assert {cause for _, cause in results} == {None}
