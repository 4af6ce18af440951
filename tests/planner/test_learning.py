"""Plans made from earlier launches."""

from unittest.mock import ANY

import pytest
from msgspec import structs

from sidecar.core.launches import Changes
from sidecar.core.records import GpuSeen, Seen, Stray
from sidecar.core.units import GIB, KIB, MIB
from sidecar.planner.plan import make_plan
from tests.support.planning import RTX_3090, Engine, after, cards, codes, gpu, inputs, on, probed, said, size

H100 = 81_079 * MIB
GENESIS = {"genesis_v7": "7.63"}


def h100(held=0):
    return [gpu(0, held, H100, name="python", kind="other", capability=(9, 0))]


def eight_3090s(**more):
    """The report that this project began with: 0.4 GiB a card, 9 strays, and 1.2 GiB of growth under load."""
    per_token = 5.89 * GIB / 460_993
    engine = Engine(
        non_kv=15.31 * GIB, per_token=int(per_token), load=[1.2 * GIB], overhead=0.4 * GIB, stray=2.6 * GIB / 9
    )
    given = inputs(
        cards(8), model_size=size(15.31 * GIB, per_token, 262_144), plugins=GENESIS, auto_length=True, **more
    )
    return engine, structs.replace(given, probe=probed(given.gpus, 0, 0.4 * GIB - 70 * MIB))


def test_the_eight_card_case_without_the_guard():
    engine, given = eight_3090s(guard="off")
    results, given = engine.runs(given, 4)
    assert [cause for _, cause in results] == ["refused", "out_of_memory", None, None]
    best = make_plan(structs.replace(given, settings=structs.replace(given.settings, mode="max")))
    assert best.utilization.limit == 0.872
    assert best.gpus[0].strays.source == "learned"
    assert "engine's own stray CUDA contexts take 2.60 GiB" in said(best)


@pytest.mark.parametrize(
    ("guard", "limit", "value", "tokens"), [("off", 0.872, 0.811, 297_000), ("pin", 0.958, 0.896, 454_000)]
)
def test_the_eight_card_case_once_its_growth_is_known(guard, limit, value, tokens):
    engine, given = eight_3090s(guard=guard)
    modest = structs.replace(given.launch, args=structs.replace(given.launch.args, utilization=0.7))
    *_, watched = engine.run(structs.replace(given, launch=modest))
    plan = make_plan(structs.replace(watched, launch=given.launch))
    assert (plan.utilization.limit, plan.utilization.planned) == (limit, value)
    assert plan.kv_tokens == pytest.approx(tokens, rel=0.005)


def test_one_3090_beside_a_desktop_in_a_new_engine_and_the_oldest():
    engine = Engine(non_kv=16.4 * GIB, per_token=128 * KIB, overhead=0.35 * GIB, load=[0.3 * GIB])
    host, model = cards(1, 1.8 * GIB), size(16.4 * GIB, 128 * KIB)
    *_, watched = engine.run(inputs(host, 0.8, regime="C3", model_size=model, probe=probed(host, 0.35 * GIB)))
    watched.launch = inputs(host, None, regime="C3", model_size=model).launch
    plan = make_plan(watched)
    assert (plan.utilization.requested, plan.utilization.planned) == (0.92, 0.874)
    assert plan.kv_tokens == pytest.approx(34_300, rel=0.002)
    oldest = make_plan(inputs(host, 0.966, regime="A", model_size=model, probe=probed(host, 0.35 * GIB)))
    assert oldest.kv_tokens == pytest.approx(34_300, rel=0.005)


def test_the_guard_pins_at_once_and_releases_when_strays_are_on_record():
    engine, given = eight_3090s()
    first, seen, given = engine.run(given)
    assert (first.changes, seen.cause) == (Changes(guard="pin", rescue=ANY), None)
    assert "genesis_v7" in said(first)
    assert "up to 9 stray CUDA contexts" in said(first)
    for _ in range(30):  # longer than the history, in which the strays no longer show
        plan, seen, given = engine.run(given)
        assert (plan.changes, seen.strays) == (Changes(guard="full", rescue=ANY), [])


def test_with_nine_strays_on_record_the_plan_shows_what_comes_back():
    engine, given = eight_3090s(guard="off")
    *_, given = engine.run(given)
    given.settings.guard = "auto"
    plan = make_plan(given)
    assert plan.changes == Changes(guard="full", rescue=ANY)
    assert plan.returned == pytest.approx(8 * 2.6 * GIB, abs=MIB)
    assert "gives back 20.80 GiB" in said(plan)


@pytest.mark.parametrize("plugins", [None, GENESIS])
def test_strays_that_no_guard_removes_are_sized_around_and_the_value_stays_put(plugins):
    results, _ = Engine(stray=330 * MIB, curable=False).runs(inputs(cards(8), plugins=plugins), 30)
    assert results == [(0.9, "refused"), *[(0.817, None)] * 29]


def test_a_late_stray_is_allowed_for():
    plan, seen, _ = Engine().run(given := inputs(cards(2), 0.95))
    seen.strays = [Stray(0, 7, "VLLM::Worker", "worker", 800 * MIB, late=True)]
    again = make_plan(after(given, seen, plan))
    assert (again.gpus[0].reserve, again.gpus[0].room > 1300 * MIB) == (800 * MIB, True)


@pytest.mark.parametrize(
    ("held", "value", "load"),
    [(0, 0.9889, [151, 454, 224]), (11_878, 0.82, [151, 678, 870, 1536, 1434])],
    ids=["edge", "foreign-fitted"],
)
def test_running_out_of_memory_is_cured_by_the_third_launch_and_for_good(held, value, load):
    engine = Engine(non_kv=5274 * MIB, overhead=526 * MIB, load=[each * MIB for each in load])
    results, _ = engine.runs(inputs(h100(held * MIB), value), 45)
    assert results[0] == (value, "out_of_memory")
    assert {*results[2:]} == {(results[2][0], None)}


@pytest.mark.parametrize(("allocation", "least"), [(100, 2 * 1012), (1500, 1012 + 1500 + 512)])
def test_the_next_room_is_twice_the_failed_one_or_holds_the_failed_allocation(allocation, least):
    given = inputs(cards(2, 1000 * MIB), 0.9, probe=probed(cards(2), 330 * MIB), regime="C1")
    plan, _, given = Engine(load=[1010 * MIB if allocation == 100 else 0, allocation * MIB]).run(
        structs.replace(given, settings=structs.replace(given.settings, mode="observe"))
    )
    given.settings.mode = "fit"
    assert plan.gpus[0].room // MIB == 1012
    assert make_plan(given).wanted_room.bytes // MIB == pytest.approx(least, abs=1)


def test_weights_that_do_not_fit_teach_nothing_about_room():
    seen = Seen(
        gpus=[GpuSeen(index=0, total=RTX_3090, peak=RTX_3090 - MIB)], outcome="failed_start", cause="out_of_memory"
    )
    assert make_plan(after(inputs(cards(1)), seen)).changes == Changes()


def test_room_that_has_served_is_enough():
    watching = inputs(cards(1, 1500 * MIB), mode="observe")
    plan, seen, given = Engine(overhead=300 * MIB).run(watching)
    assert (plan.gpus[0].room < GIB, seen.served) == (True, True)
    given.settings.mode = "fit"
    assert make_plan(given).verdict == "unchanged"


def test_a_passing_shortage_is_not_learned():
    _, given = Engine().runs(inputs(cards(2, 6 * GIB)), 3)
    assert make_plan(on(given, cards(2))).changes == Changes()
    assert (
        make_plan(on(given, cards(2, 5.5 * GIB))).utilization.planned > given.history[0].plan.utilization.planned + 0.02
    )


def test_a_desktop_that_breathes_does_not_move_the_value():
    given, values = inputs(cards(2, 3 * GIB)), set()
    for step in range(12):
        plan, _, given = Engine().run(on(given, cards(2, 3 * GIB + (step % 3 - 1) * 40 * MIB)))
        values.add(plan.utilization.planned)
    assert len(values) == 1


def test_kv_tokens_are_learned_and_carry_over_to_another_value():
    engine = Engine(non_kv=11 * GIB, per_token=80 * KIB)
    *_, given = engine.run(inputs(cards(2)))
    plan, seen, _ = engine.run(on(given, cards(2, 5 * GIB)))
    assert (plan.non_kv.source, plan.verdict) == ("learned", "corrected")
    assert plan.kv_tokens == pytest.approx(seen.kv_tokens, rel=0.001)


def test_a_start_that_a_neighbour_disturbed_is_no_guide_to_kv():
    plan, seen, _ = Engine(non_kv=14 * GIB).run(given := inputs(cards(1)))
    seen.disturbed = True
    assert make_plan(after(given, seen, plan)).non_kv.source == "estimated"


def test_a_lowering_that_ends_in_too_little_kv_is_undone():
    engine = Engine(non_kv=0.9 * RTX_3090 - 550 * MIB, load=[100 * MIB])
    results, _ = engine.runs(inputs(cards(2, 1750 * MIB)), 4)
    assert results == [(0.868, "kv_too_small"), (0.9, None), (0.9, None), (0.9, None)]


def test_a_crash_is_cured_at_the_cost_of_an_automatic_length():
    given = inputs(cards(1), 0.97, auto_length=True, model_size=size(length=10**6))
    results, _ = Engine(overhead=300 * MIB).runs(given, 3)
    assert [cause for _, cause in results] == ["out_of_memory", None, None]


def test_max_leaves_little_unused_after_one_run_under_load():
    engine = Engine(load=[150 * MIB])
    *_, given = engine.run(inputs(cards(2, GIB), 0.7))
    given.settings.mode = "max"
    results, given = engine.runs(given, 5)
    assert {*results} == {(results[0][0], None)}
    assert given.history[0].seen.gpus[0].free_at_peak < 0.02 * RTX_3090


@pytest.mark.parametrize("part", ["engine", "plugins", "env", "cards", "flags"])
def test_after_a_change_of_set_up_old_numbers_are_estimates(part):
    _, given = Engine(load=[1500 * MIB]).runs(inputs(cards(2, 3 * GIB)), 3)
    assert make_plan(given).wanted_room.source == "learned"
    plan = make_plan(structs.replace(given, setup=given.setup | {part: "other"}))
    assert (plan.wanted_room.source, plan.non_kv.source) == ("estimated", "estimated")
    assert plan.wanted_room.bytes > 1500 * MIB


def test_a_value_that_has_passed_the_check_overrules_an_estimate_that_says_no():
    given = inputs(cards(1), 0.99, mode="observe")
    *_, given = Engine(overhead=200 * MIB, load=[]).run(given)
    given.settings.mode = "fit"
    assert make_plan(given).changes == Changes()


def test_an_unforeseen_refusal_is_not_repeated():
    results, _ = Engine(overhead=900 * MIB, load=[]).runs(inputs(cards(2), 0.97), 3)
    assert [cause for _, cause in results] == ["refused", None, None]


def test_the_engines_own_figure_for_its_overhead_outranks_the_probe():
    given = inputs(cards(1), probe=probed(cards(1), 300 * MIB))
    plan = make_plan(after(given, Seen(gpus=[GpuSeen(index=0, total=RTX_3090, overhead=777 * MIB)])))
    assert (plan.gpus[0].overhead.bytes, plan.gpus[0].overhead.source) == (777 * MIB, "learned")


def test_a_correction_that_did_not_arrive_teaches_nothing():
    plan, seen, _ = Engine(non_kv=14 * GIB).run(given := inputs(cards(1, 3 * GIB)))
    seen.utilization = 0.5
    again = make_plan(after(given, seen, plan))
    assert (again.non_kv.source, again.wanted_room.source) == ("estimated", "estimated")


def test_sglang_gets_one_device_a_process_where_its_workers_strayed():
    given = inputs(cards(2), 0.8, engine="sglang", regime=None)
    plan = make_plan(after(given, Seen(strays=[Stray(0, 7, "sglang::scheduler", "worker", 400 * MIB)], ready_after=9)))
    assert (plan.changes.env, "one_device" in codes(plan)) == ({"SGLANG_ONE_VISIBLE_DEVICE_PER_PROCESS": "1"}, True)


@pytest.mark.parametrize("load", [300, 900, 1200])
def test_an_automatic_length_does_not_make_the_value_creep(load):
    given = inputs(cards(1, 3 * GIB), auto_length=True, model_size=size(length=10**6))
    results, _ = Engine(overhead=300 * MIB, load=[load * MIB]).runs(given, 12)
    assert {*results[1:]} == {(results[1][0], None)}
    assert results[1][0] <= results[0][0]


def test_what_auto_last_gave_is_held_while_the_room_allows():
    given = inputs(cards(1, 3 * GIB), auto_length=True, model_size=size(length=10**6))
    first, _, given = Engine(overhead=300 * MIB).run(given)
    assert make_plan(on(given, cards(1, 3 * GIB + 400 * MIB))).utilization.planned == first.utilization.planned
    assert make_plan(on(given, cards(1, 3 * GIB + 800 * MIB))).utilization.planned < first.utilization.planned


def test_a_crash_that_an_intruder_caused_is_not_learned():
    plan, seen, _ = Engine(overhead=300 * MIB).run(given := inputs(cards(1), 0.8))
    seen.outcome, seen.cause, seen.failed_allocation = "crashed", "out_of_memory", 500 * MIB
    assert make_plan(after(given, seen, plan)).verdict == "corrected"
    seen.intruded = 4 * GIB
    assert make_plan(after(given, seen, plan)).verdict == "unchanged"


def test_the_guard_is_tried_where_no_value_works():
    engine = Engine(stray=1500 * MIB)
    results, _ = engine.runs(inputs(cards(2), max_model_len=180_000), 3)
    assert results == [(0.9, "refused"), (0.9, None), (0.9, None)]


@pytest.mark.parametrize("caught", [0, 2])
def test_a_refusal_too_quick_to_sample_is_cured_from_its_log_and_not_kept(caught):
    given = inputs(cards(8))
    strays = [Stray(0, pid, "vllm", "api_server", 330 * MIB) for pid in range(caught)]
    free = {0: RTX_3090 - (400 + 9 * 330) * MIB}
    given = after(given, Seen(outcome="failed_start", cause="refused", strays=strays, reported_free=free))
    plan, _, given = Engine().run(given)
    assert plan.utilization.planned == 0.817
    assert make_plan(given).utilization.planned == 0.9


def test_a_script_of_unknown_version_is_lowered_only_as_far_as_it_needs():
    given = inputs(cards(1, 500 * MIB), None, regime=None, launcher="script")
    plan = make_plan(after(given, Seen(utilization=0.98)))
    assert (plan.utilization.requested, plan.utilization.planned) == (0.98, 0.924)
