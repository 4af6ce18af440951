"""One odd event costs little, and not for good. Unless said: one 3090, 12,000 MiB of weights, and 0.9."""

import time

import pytest
from msgspec import structs

from sidecar.core.launches import Changes
from sidecar.core.plans import Plan
from sidecar.core.records import Seen
from sidecar.core.units import GIB, MIB
from sidecar.planner.plan import make_plan
from sidecar.state.learning import learn
from tests.support.modelled_host import RTX_3060, RTX_3090, Mishap, ModelledHost
from tests.support.planning import after, cards, codes, gpu, inputs, record_of, said, size

TOKENS = 72_880  # at 0.9
UNEXPLAINED = Mishap(failure={"outcome": "failed_start", "cause": "unknown"})
BRIEF_INTRUDER = Mishap(under_load=1536, allocation=200)


def values(runs):
    return [run.value for run in runs]


def guards(runs):
    return [run.plan.changes.guard for run in runs]


# Slack


def test_a_lowering_keeps_slack_for_a_desktop_that_grows_during_the_load():
    host = ModelledHost(context=70_000)
    host.launch()
    host.desktop = 1536
    run = host.launch(Mishap(while_loading=60), load=[400])
    assert (run.value, run.served) == (0.9, True)
    assert "kept_for_context" in codes(run.plan)


@pytest.mark.parametrize(("moved", "slack"), [(0, 256), (100, 256), (150, 300), (200, 400)])
def test_the_slack_is_256_mib_or_twice_what_others_moved(moved, slack):
    host = ModelledHost(context=68_000)
    host.launch()
    host.launch(Mishap(while_loading=moved))
    host.desktop = 2000
    run = host.launch(load=[])
    assert run.value < 0.9
    assert slack <= run.cache - 68_000 / 8 <= slack + 48


def test_a_large_move_during_one_start_lapses():
    host = ModelledHost(context=60_000, desktop=1800)
    first = host.launch()
    host.launch(Mishap(while_loading=3000))
    assert values(host.launches(6, load=[200])) == [0.9] * 5 + [pytest.approx(first.value, abs=0.01)]


@pytest.mark.parametrize(
    "event", [lambda host: host.move_desktop(9000, 1800), lambda host: host.launch(Mishap(while_loading=4000))]
)
def test_a_game_or_a_neighbour_does_not_keep_the_value_from_being_lowered(event):
    host = ModelledHost(context=40_000, desktop=1800)
    host.launch()
    event(host)
    run = host.launch()
    assert (run.value < 0.88, run.served) == (True, True)


@pytest.mark.parametrize("estimate", [(-900, -600, 300), None], ids=["hopeful files", "no files"])
def test_after_a_disturbed_start_that_ran_out_the_value_is_not_lowered_on_a_guess(estimate):
    host = ModelledHost(context=65_536, estimate=estimate)
    assert host.launch(Mishap(while_loading=200, allocation=1700)).seen.cause == "out_of_memory"
    assert host.launch(Mishap(while_loading=200)).served


def test_a_shortage_is_cured_even_if_every_start_is_disturbed():
    host = ModelledHost(estimate=None, load=(900, 1500))
    runs = [host.launch(Mishap(while_loading=150)) for _ in range(3)]
    assert [run.served for run in runs] == [False, True, True]


@pytest.mark.parametrize("auto", [False, True])
def test_a_value_that_would_pass_stays_while_the_size_is_unknown(auto):
    plan = make_plan(inputs(cards(2, 1750 * MIB), model_size=False, auto_length=auto))
    assert (plan.changes, "kept_for_context" in codes(plan)) == (Changes(), True)


@pytest.mark.parametrize(("desktop", "has_slack"), [(2200, True), (2500, False)])
def test_a_value_that_only_just_misses_the_check_keeps_its_slack_before_its_room(desktop, has_slack):
    host = ModelledHost(context=68_000)
    host.launch()
    host.desktop = desktop
    assert host.launch(Mishap(while_loading=240), load=[]).started == has_slack


def test_a_value_that_has_served_as_written_returns_after_launches_that_were_lowered():
    host = ModelledHost(desktop=1500, estimate=None, load=(300,))
    assert values(host.launches(3)) == [0.9] * 3
    host.launch(BRIEF_INTRUDER)
    assert [value == 0.9 for value in values(host.launches(7))] == [False] * 5 + [True] * 2


# Running out of memory


def test_an_allocation_that_no_value_could_hold_teaches_nothing():
    host = ModelledHost()
    host.launch(Mishap(allocation=40_000))
    plan = host.plan()
    assert (plan.changes, plan.kv_tokens, plan.lessons.least_room) == (Changes(), TOKENS, 0)
    assert (host.store.learned("m")[0].shortages, "room_bounded" in codes(plan)) == ([], False)


def test_an_allocation_beyond_the_bound_gets_advice_and_no_room():
    host = ModelledHost(context=None)
    host.launch(Mishap(allocation=8400))
    run = host.launch()
    assert run.seen.context == TOKENS
    assert "fewer batched tokens, or fewer sequences" in said(run.plan)
    host.launches(4)
    assert "room_bounded" not in codes(host.plan())


def test_room_that_would_pass_the_bound_stops_at_half_of_the_cache():
    host = ModelledHost(context=None, load=(500, 6000))
    host.launch()
    run = host.launch()
    assert (run.served, "room_bounded" in codes(run.plan)) == (True, True)
    assert TOKENS / 2 <= run.seen.context <= TOKENS / 2 + 200


def test_running_out_once_lapses_after_five_launches_that_did_not_use_the_room():
    host = ModelledHost()
    assert host.launch(BRIEF_INTRUDER).seen.cause == "out_of_memory"
    runs = host.launches(24)
    assert values(runs) == [0.812] * 5 + [0.9] * 19
    assert "in 5 more launches" in said(runs[0].plan)
    assert "in 1 more launch." in said(runs[4].plan)


def test_a_launch_that_uses_the_room_or_serves_nothing_does_not_count_towards_the_lapse():
    host = ModelledHost()
    host.launch(BRIEF_INTRUDER)
    host.launches(4)
    host.launch(load=[2500])
    for _ in range(6):
        host.launch(Mishap(failure={"outcome": "crashed", "served": False}))
    assert values(host.launches(6)) == [0.812] * 5 + [0.9]


def test_running_out_twice_lasts_until_the_set_up_changes():
    host = ModelledHost()
    for _ in range(2):
        host.launch(BRIEF_INTRUDER)
        runs = host.launches(25)
    assert values(runs) == [0.812] * 25
    assert "lapses" not in said(runs[-1].plan)
    host.regime = "C3"
    assert host.launch().value == 0.9


def test_an_engine_that_sizes_itself_gets_a_value_after_running_out():
    host = ModelledHost(regime="D", value=None, load=(600, 900))
    first, *later = host.launches(8)
    assert (first.plan.changes, first.seen.cause) == (Changes(), "out_of_memory")
    assert {(run.value, run.served) for run in later} == {(0.886, True)}  # 1,024 + 900 + 512 MiB stay free


# Refusals


@pytest.mark.parametrize("is_logged", [False, True])
def test_one_refusal_that_an_intruder_caused_does_not_outweigh_a_start_that_passed(is_logged):
    host = ModelledHost()
    host.launch()
    assert host.launch(Mishap(at_check=4000, is_sampled=is_logged)).seen.cause == "refused"
    assert host.plan().changes == Changes()


@pytest.mark.parametrize("is_logged", [False, True])
def test_one_refusal_at_a_first_launch_does_not_cost_the_context(is_logged):
    host = ModelledHost(context=70_000, estimate=(-900, -600, 300))
    host.launch(Mishap(at_check=2500, is_sampled=is_logged))
    assert host.launch().served


def test_a_refusal_that_nothing_explains_lapses_once_and_then_lasts():
    runs = ModelledHost(value=0.97, overhead=800, load=()).launches(30)
    assert [at for at, run in enumerate(runs) if run.seen.cause == "refused"] == [0, 6]


# Blame


def test_a_failure_that_names_its_own_cause_blames_nothing():
    host = ModelledHost([RTX_3090] * 2, plugin=True, mode="max", value=0.7)
    lost = Mishap(failure=UNEXPLAINED.failure | {"outside_cause": "network"})
    runs = [host.launch(lost), host.launch(), host.launch(lost), *host.launches(2)]
    assert {(run.plan.changes.guard, run.value > 0.9) for run in runs} == {("pin", True)}


def test_a_change_returns_after_one_failure_and_stays_off_after_two():
    host = ModelledHost([RTX_3090] * 2, plugin=True)
    runs = [host.launch(UNEXPLAINED), *host.launches(5), host.launch(UNEXPLAINED), *host.launches(3)]
    assert guards(runs) == ["pin", "off", *["pin"] * 5, "off", "off", "off"]


def test_two_failures_with_five_good_launches_between_them_withdraw_nothing():
    host = ModelledHost([RTX_3090] * 2, plugin=True)
    runs = [host.launch(UNEXPLAINED), *host.launches(6), host.launch(UNEXPLAINED), *host.launches(2)]
    assert guards(runs)[-3:] == ["pin", "off", "pin"]


def test_a_withdrawn_guard_stays_off_through_launches_that_were_passed_through():
    given, worked = inputs(cards(2), plugins={"patcher": "1"}), Seen(ready_after=20, served=True, outcome="stopped")
    for seen in (Seen(**UNEXPLAINED.failure), worked) * 2:
        given = after(given, seen)
    for _ in range(25):
        given = after(given, worked, Plan(model="m", verdict="passthrough"))
        assert make_plan(given).changes.guard == "off"


# Figures


@pytest.mark.parametrize("totals", [[RTX_3090, RTX_3060], [RTX_3060, RTX_3090], [RTX_3090, RTX_3090 - 500]])
def test_on_unequal_cards_the_tightest_ranks_figure_is_learned(totals):
    host = ModelledHost(totals, weights=6000, overhead=400, load=(200,), estimate=None)
    run, plan = host.launch(), host.plan()
    assert (plan.non_kv.source, plan.non_kv.bytes / MIB) == ("learned", pytest.approx(6600, abs=8))
    assert plan.kv_tokens == pytest.approx(run.seen.kv_tokens, abs=16)


def test_on_unequal_cards_no_tokens_are_promised_where_the_weights_cannot_load():
    host = ModelledHost([RTX_3090, RTX_3060], weights=6000, overhead=400)
    host.launch()
    host.desktop = 18_500
    plan = host.plan()
    assert (plan.verdict, plan.kv_tokens) == ("will_not_fit", None)


def test_a_record_that_does_not_say_whose_cache_it_has_is_read_in_the_way_that_is_possible():
    host = ModelledHost([RTX_3090, RTX_3060], weights=6000, overhead=400)
    host.launch(Mishap(logged={"kv_of_first_rank": None}))
    assert host.plan().non_kv.bytes / MIB == pytest.approx(6600, abs=8)


@pytest.mark.parametrize("cache", [30 * GIB, 10 * GIB], ids=["negative", "less than the weights"])
def test_an_impossible_size_is_not_learned(cache):
    host = ModelledHost()
    host.launch(Mishap(logged={"kv_bytes": cache, "kv_tokens": cache // 2**17}))
    assert host.plan().non_kv.source == "estimated"


@pytest.mark.parametrize("burial", [lambda host: host.wakes(60), lambda host: host.other_models_run(2100)])
def test_what_was_learned_outlasts_wakes_and_pruning(burial):
    host = ModelledHost([RTX_3090] * 2, plugin=True, load=(900, 1500))
    for mishap in (UNEXPLAINED, None, UNEXPLAINED, None, None):
        host.launch(mishap)
    before = host.plan()
    assert (before.changes.guard, before.non_kv.source, before.utilization.planned < 0.9) == ("off", "learned", True)
    burial(host)
    host.store.prune(keep_days=0)
    assert not [record for record in host.store.launches("m") if record.setup]
    assert host.plan() == before


def test_failed_starts_do_not_push_out_what_good_ones_taught():
    host = ModelledHost()
    host.launch()
    before = host.plan()
    for _ in range(60):
        host.launch(Mishap(failure={"outcome": "failed_start", "cause": "port_in_use"}))
    assert host.plan() == before


@pytest.mark.parametrize(
    "facts", [{"kv_bytes": 9 * GIB}, {"kv_tokens": 5000}, {"ready_after": 0.0}, {"utilization": 0.9}], ids=str
)
def test_the_newest_launch_that_showed_a_figure_is_kept(facts):
    given = after(inputs(cards(1)), Seen(**facts))
    for _ in range(10):
        given = after(given, Seen(outcome="cancelled"))
    assert [record.seen for record in given.history] == [Seen(outcome="cancelled"), Seen(**facts)]


def test_growth_before_any_load_raises_the_estimate_of_room():
    host = ModelledHost()
    host.launch(Mishap(failure={"outcome": "crashed", "served": False}), load=[900])
    assert (host.plan().wanted_room.source, host.plan().wanted_room.bytes / MIB) == (
        "estimated",
        pytest.approx(1412, abs=1),
    )


@pytest.mark.parametrize(("launcher", "guard"), [("native", "pin"), ("script", "off")])
def test_a_missing_module_speaks_against_the_guard_only_in_a_script(launcher, guard):
    seen = Seen(outcome="failed_start", cause="unknown", outside_cause="missing_module")
    given = inputs(cards(2), plugins={"patcher": "1"})
    record = structs.replace(record_of(given, make_plan(given), seen), launcher=launcher)
    assert make_plan(structs.replace(given, learned=learn([], record))).changes.guard == guard


# Others on the card


@pytest.mark.parametrize(("leaving", "value"), [(100, 0.388), (10_900, 0.388), (11_200, 0.9)])
def test_a_halved_value_is_dropped_only_if_what_is_leaving_would_be_enough(leaving, value):
    card, leaver = gpu(0, (13_200 - leaving) * MIB), gpu(0, leaving * MIB, name="vllm", kind="leaving")
    card = structs.replace(card, free=card.free - leaving * MIB, holders=card.holders + leaver.holders)
    assert make_plan(inputs([card], model_size=size(4 * GIB))).utilization.planned == pytest.approx(value, abs=0.01)


@pytest.mark.parametrize(
    ("options", "is_lower"), [({"desktop": 3000}, True), ({"mode": "max", "value": 0.7}, True), ({}, False)]
)
def test_only_a_value_that_changes_anyway_allows_for_the_desktops_peak(options, is_lower):
    still, moving = (ModelledHost(**{"desktop": 500} | options) for _ in range(2))
    moving.move_desktop(moving.desktop + 1200, moving.desktop)
    assert (still.launch().value - moving.launch().value) * RTX_3090 == pytest.approx(1200 * is_lower, abs=25)


def test_a_desktops_peak_lapses_unless_it_is_usual():
    for peaks, is_kept in ((1, False), (2, False), (3, True)):
        host = ModelledHost(desktop=3000)
        for _ in range(peaks):
            host.move_desktop(4200, 3000)
            host.launch()
        assert (host.launches(6)[-1].value < 0.8) == is_kept


def test_one_game_costs_at_most_2_gib():
    still, gaming = ModelledHost(desktop=3000), ModelledHost(desktop=3000)
    gaming.move_desktop(12_000, 3000)
    assert still.launch().cache - gaming.launch().cache == pytest.approx(2048, abs=25)


def test_a_desktop_that_has_gone_is_not_allowed_for():
    host = ModelledHost(desktop=1500, mode="max", value=0.7)
    host.move_desktop(0)
    assert host.plan().utilization.planned == ModelledHost(mode="max", value=0.7).plan().utilization.planned


# Wording


def test_a_value_that_is_kept_from_the_last_launch_is_no_raise_to_less():
    host = ModelledHost(mode="max", load=(900,), desktop=980)
    host.launches(2)
    for host.desktop in range(1000, 800, -10):
        plan = host.plan()
        assert ("raised" in codes(plan)) == (plan.utilization.planned > 0.9)


def test_a_plan_reads_the_same_in_every_time_zone(monkeypatch):
    host = ModelledHost([RTX_3090] * 2, plugin=True, load=(900, 1500))
    for mishap in (UNEXPLAINED, None, UNEXPLAINED, None):
        host.launch(mishap)
    texts = set()
    for zone in ("UTC0", "NZST-12", None):
        monkeypatch.setenv("TZ", zone) if zone else monkeypatch.undo()
        time.tzset()
        texts.add(said(host.plan()))
    assert [text.count("2027-01-15 08:0") for text in texts] == [2]
