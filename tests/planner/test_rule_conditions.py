"""Both sides of the rules' finer conditions, which the other tests do not tell apart."""

import pytest
from msgspec import structs

from sidecar.core.plans import CardShare, Shortfall
from sidecar.core.records import Seen
from sidecar.core.units import GIB, MIB
from sidecar.planner.explain import shortfall_text
from sidecar.planner.inputs import Sharing
from sidecar.planner.plan import make_plan
from tests.support.modelled_host import Mishap, ModelledHost
from tests.support.planning import Engine, after, cards, codes, inputs, said, size


def levels(plan, code):
    return [finding.level for finding in plan.findings if finding.code == code]


def script(gpus, **more):
    given = inputs(gpus, None, engine="unknown", launcher="script", model_size=False, guard_only=True, **more)
    given.launch.takes_guard, given.launch.takes_value = True, False
    return given


@pytest.mark.parametrize(
    ("count", "guard", "level"), [(2, "pin", "warning"), (1, "full", "warning"), (1, "pin", "info")]
)
def test_a_missing_guard_is_a_warning_only_where_it_would_give_memory_back(count, guard, level):
    assert levels(make_plan(inputs(cards(count), guard=guard, takes_guard=False)), "no_guard") == [level]


def test_an_obstacle_to_the_guard_and_to_the_rescue_is_said_once():
    plan = make_plan(inputs(cards(2, 21 * GIB), guard="pin", guard_obstacle="the folder is read-only"))
    assert levels(plan, "no_guard") == ["warning"]


@pytest.mark.parametrize("make", [inputs, script])
@pytest.mark.parametrize("guard", ["auto", "pin"])
def test_the_rescue_says_that_it_loads_the_guard_only_if_nothing_else_does(make, guard):
    plan = make_plan(make(cards(2, 21 * GIB), guard=guard))
    (text,) = (finding.text for finding in plan.findings if finding.code == "rescue")
    assert (text.startswith("Adds the guard"), levels(plan, "guard")) == (
        (True, []) if guard == "auto" else (False, ["change"])
    )


@pytest.mark.parametrize(("cause", "gets_it"), [("refused", True), ("bad_flag", False)])
def test_a_script_on_clean_cards_gets_the_rescue_after_a_refusal(cause, gets_it):
    given = after(script(cards(1)), Seen(outcome="failed_start", cause=cause))
    assert bool(make_plan(given).changes.rescue) == gets_it


@pytest.mark.parametrize(("reserved", "room"), [(0, 3 * GIB), (1, GIB)])
def test_a_rescue_leaves_the_reserve_of_its_own_cards(reserved, room):
    assert make_plan(inputs(cards(2, 21 * GIB), uses=[0], reserve={reserved: 2 * GIB})).changes.rescue.room == room


def test_only_a_learned_size_takes_a_value_right_up_to_the_start_check():
    watched, new = (ModelledHost(context=70_000, estimate=(-300, 0, 1)) for _ in range(2))
    watched.launch()
    watched.desktop = new.desktop = 2420
    assert (watched.launch(load=[]).value, watched.plan().utilization.limit) == (0.886, 0.887)
    assert new.plan().utilization.planned == 0.881  # 128 MiB below the check, since its overhead is a guess


def test_a_learned_size_that_the_check_cannot_hold_keeps_a_margin():
    watched = ModelledHost(context=70_000)
    watched.launch()
    watched.desktop = 2460
    assert watched.plan().verdict == "will_not_fit"


@pytest.mark.parametrize(
    ("options", "moved", "is_kept"),
    [
        ({}, 20, True),
        ({}, -100, True),
        ({}, 100, False),
        ({"estimate": None}, -100, True),
        ({"mode": "max", "value": 0.5}, -100, True),
        ({"mode": "max", "value": 0.5}, -200, False),
    ],
)
def test_the_last_value_is_kept_only_while_it_is_near(options, moved, is_kept):
    host = ModelledHost(desktop=3000, load=(780,), **options)
    last = host.launches(3)[-1].value
    host.desktop += moved
    host.store.save_card_periods("GPU-0", [])
    assert (host.plan().utilization.planned == last) == is_kept


def test_the_last_value_is_kept_for_a_model_of_unknown_size():
    given = after(inputs(cards(1, 3 * GIB), model_size=False), Seen(ready_after=20.0))
    given.snapshot.gpus = cards(1, 3 * GIB - 100 * MIB)
    assert make_plan(given).utilization.planned == 0.817


@pytest.mark.parametrize(("moved", "value"), [(0, 0.82), (200, 0.829)])
def test_the_last_value_is_kept_only_while_it_has_the_slack(moved, value):
    host = ModelledHost(context=55_000, desktop=3000, load=(200,), estimate=(-1, 0, 1))
    assert [host.launch().value, host.launch(Mishap(while_loading=moved)).value] == [0.82, 0.82]
    assert host.plan().utilization.planned == value


@pytest.mark.parametrize(("held", "level"), [(0, "info"), (3 * GIB, "warning")])
def test_a_value_out_of_reach_is_a_warning_only_if_it_should_change(held, level):
    assert levels(make_plan(inputs(cards(1, held), takes_value=False)), "passthrough") == [level]


def test_sglang_is_raised_only_once_it_has_been_watched_under_load():
    given = inputs(cards(1), 0.6, engine="sglang", regime=None, mode="max", model_size=size(5 * GIB))
    assert "until it has been watched under load" in said(make_plan(given))
    assert "raised" in codes(make_plan(Engine(non_kv=5 * GIB).run(given)[2]))


def test_max_goes_below_the_users_value_for_a_model_that_may_run_beside_it():
    plan = make_plan(inputs(cards(1), mode="max", beside={0: 6 * GIB}))
    assert (plan.utilization.planned, "neighbours" in codes(plan)) == (0.69, True)


def test_a_share_allows_for_an_unsure_overhead_only_until_the_size_is_learned():
    """This vLLM pays for its overhead out of its budget."""
    given = inputs(cards(1), regime="A", model_size=size(doubt=32 * MIB))
    seen = Seen(ready_after=20.0, kv_bytes=make_plan(given).gpus[0].budget - 9 * GIB)
    sharing = Sharing(companions=["other"], shares=[CardShare(gpu=0, bytes=GIB, beside=["other"])])
    plans = (make_plan(structs.replace(each, sharing=sharing)) for each in (given, after(given, seen)))
    spare = [(plan.gpus[0].budget - 9 * GIB - 512 * MIB) / MIB for plan in plans]
    assert spare == [pytest.approx(256 + 256 + 32 + 12, abs=13), pytest.approx(256 + 16 + 12, abs=13)]


def test_a_long_list_of_models_that_do_not_fit_is_cut_short():
    def text(count):
        models = [f"m{number}" for number in range(count)]
        return shortfall_text(Shortfall(models=models, gpu=0, bytes=GIB, last=None, source="learned"))

    assert text(2).startswith("m0 + m1 may run together")
    assert "m29" not in text(30)
