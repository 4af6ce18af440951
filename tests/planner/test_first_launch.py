"""Plans made with no history."""

from unittest.mock import ANY

import pytest

from sidecar.core.launches import Changes
from sidecar.core.readings import Snapshot
from sidecar.core.units import GIB, KIB, MIB
from sidecar.planner.plan import make_plan
from tests.support.planning import RTX_3090, cards, codes, gpu, inputs, probed, said, size


def value_of(*arguments, **keywords):
    return make_plan(inputs(*arguments, **keywords)).utilization.planned


def test_a_refused_value_goes_down_to_leave_a_gib_and_names_the_holder():
    plan = make_plan(inputs(cards(8, 3 * GIB)))
    assert (plan.verdict, plan.limiting_gpu) == ("corrected", 0)
    assert (plan.utilization.planned, plan.utilization.limit) == (0.813, 0.856)
    assert GIB <= plan.gpus[0].room < GIB + RTX_3090 / 1000
    assert sum(card.idle for card in plan.gpus) == 21 * GIB
    assert "Xorg (pid 4242, desktop) holds 3.00 GiB" in said(plan)
    assert "No value gives that memory back" in said(plan)
    assert plan.kv_tokens_requested - plan.kv_tokens == pytest.approx(0.087 * RTX_3090 / (64 * KIB), abs=16)


def test_a_value_that_passes_with_too_little_room_goes_down():
    plan = make_plan(inputs(cards(2, 1750 * MIB)))
    assert (plan.utilization.planned, codes(plan)[0]) == (0.868, "thin")


@pytest.mark.parametrize("value", [0.5, 0.9, 0.96, 0.98])
@pytest.mark.parametrize("held", [0, 63 * MIB])
def test_on_clean_cards_a_value_that_passes_stays(value, held):
    plan = make_plan(inputs(cards(2, held), value))
    assert (plan.verdict, plan.changes) == ("unchanged", Changes())


def test_a_bold_value_gets_back_the_room_it_has_on_clean_cards_and_no_more():
    clean = make_plan(inputs(cards(1), 0.96)).gpus[0].room
    plan = make_plan(inputs(cards(1, 300 * MIB), 0.96))
    assert clean <= plan.gpus[0].room < clean + RTX_3090 / 1000 < GIB


def test_a_slightly_greedy_value_is_lowered_and_the_rest_called_unattributed():
    card = gpu(0, 24 * GIB - 22.76 * GIB - 300 * MIB, 24 * GIB, name="unattributed", kind="unattributed")
    plan = make_plan(inputs([card], 0.97))
    assert plan.utilization.limit == 0.948
    assert 0.9 <= plan.utilization.planned <= 0.94
    assert "970 MiB unattributed" in said(plan)


def test_a_context_that_does_not_fit_is_reported_with_the_length_that_would():
    per_token = 3.05 * GIB / 180_000
    model = size(0.93 * RTX_3090 - 2.17 * GIB, per_token)
    plan = make_plan(inputs(cards(1), 0.93, model_size=model, max_model_len=180_000))
    assert (plan.verdict, plan.changes) == ("will_not_fit", Changes())
    assert "901 MiB short" in said(plan)
    assert f"About {plan.kv_tokens:,} tokens would fit" in said(plan)
    assert plan.kv_tokens == pytest.approx(180_000 * 2.17 / 3.05, abs=32)


def test_a_context_that_only_just_fits_keeps_the_value_beside_a_desktop():
    model = size(0.93 * RTX_3090 - 3.03 * GIB, 3 * GIB / 50_000, length=50_000)
    plan = make_plan(inputs(cards(1, 1200 * MIB), 0.93, model_size=model))
    assert (plan.verdict, codes(plan)[0], plan.findings[0].level) == ("unchanged", "kept_for_context", "warning")


def test_a_model_of_unknown_size_is_lowered_only_if_it_would_be_refused():
    assert value_of(cards(1, 1750 * MIB), model_size=False) == 0.9
    assert value_of(cards(1, 3 * GIB), model_size=False) == 0.817


def test_the_margin_shrinks_before_the_context_does():
    model = size(0.84 * RTX_3090 - 2 * GIB, 2 * GIB / 8192)
    plan = make_plan(inputs(cards(1, 3 * GIB), model_size=model))
    assert (plan.utilization.planned, plan.verdict) == (0.84, "corrected")
    assert "thin_room" in codes(plan)


def test_an_automatic_length_is_shortened_with_a_warning():
    plan = make_plan(inputs(cards(1, 3 * GIB), model_size=size(length=262_144), auto_length=True))
    assert (plan.utilization.planned, plan.context) == (0.817, plan.kv_tokens)
    assert "context_shortened" in codes(plan)


def test_a_desktop_counts_only_on_the_cards_that_the_model_uses():
    host = cards(2, 1.5 * GIB)
    assert value_of(host, 0.95) == 0.877
    assert make_plan(inputs(host, 0.95, uses=[1])).verdict == "unchanged"


def test_a_reserve_leaves_the_desktop_room_to_grow():
    plan = make_plan(inputs(cards(2, 1.5 * GIB), 0.9, reserve={0: 2 * GIB}))
    assert 3 * GIB <= plan.gpus[0].room < 3 * GIB + RTX_3090 / 1000
    assert value_of(cards(2), 0.9, reserve={5: 2 * GIB}) == 0.9


def test_unequal_cards_get_no_fraction_and_the_small_one_is_named():
    host = [gpu(0), gpu(1, total=7.79 * GIB)]
    plan = make_plan(inputs(host, model_size=size(7.7 * GIB)))
    assert (plan.verdict, plan.limiting_gpu, plan.changes) == ("will_not_fit", 1, Changes())
    assert "No value helps: GPU1" in said(plan)
    assert "GPU0 alone" in said(plan)


def test_orphans_are_named_and_the_command_is_left_alone_where_nothing_fits():
    host = [gpu(index, 13 * GIB, 16 * GIB, name="VLLM::Worker", kind="orphan", model="old") for index in (0, 1)]
    plan = make_plan(inputs(host, 0.8))
    assert (plan.verdict, plan.changes) == ("will_not_fit", Changes(rescue=ANY))
    assert "VLLM::Worker (pid 4242, orphan of old) holds 13.00 GiB" in said(plan)
    assert "`kill 4242`" in said(plan)


def test_two_models_that_share_a_card_keep_their_fractions():
    first = gpu(0, 0.35 * 32 * GIB + 300 * MIB, 32 * GIB, name="a", kind="starting", model="a")
    assert make_plan(inputs([first], 0.2, model_size=size(3.5 * GIB))).verdict == "unchanged"


def test_memory_on_its_way_back_never_gets_a_tiny_fraction():
    pool = gpu(0, 0.86 * 121 * GIB, 121 * GIB, kind="leaving", model="old", unified=True)
    plan = make_plan(inputs([pool], 0.8))
    assert (plan.changes, codes(plan)[0]) == (Changes(rescue=ANY), "kept_for_leavers")
    assert "still leaving" in said(plan)


def test_unified_memory_is_lowered_for_now_and_never_raised():
    pool = gpu(0, (121.69 - 109.53) * GIB, 121.69 * GIB, kind="unattributed", unified=True)
    assert 0.88 < value_of([pool], 0.91) < 109.53 / 121.69
    assert value_of([pool], 0.5, mode="max") == 0.5


@pytest.mark.parametrize(("regime", "default"), [("B", 0.9), ("C1", 0.9), ("C2", 0.92), ("C3", 0.92), (None, 0.9)])
def test_with_no_value_written_the_default_is_the_ceiling(regime, default):
    assert make_plan(inputs(cards(1), None, regime=regime)).utilization.requested == default
    assert make_plan(inputs(cards(1), None, regime=regime)).changes == Changes()
    assert value_of(cards(1, 3 * GIB), None, regime=regime) == 0.817


def test_nccl_lowers_what_is_free_only_where_it_comes_before_the_snapshot():
    host = cards(2, 3 * GIB)
    probe = probed(host, 300 * MIB, 900 * MIB)
    late, early = (make_plan(inputs(host, regime=regime, probe=probe)) for regime in ("B", "C1"))
    assert (late.gpus[0].overhead.bytes, early.gpus[0].overhead.bytes) == (300 * MIB, 970 * MIB)
    assert early.gpus[0].overhead.source == "measured"


def test_the_oldest_engines_take_others_out_of_their_own_budget():
    clean, shared = (make_plan(inputs(cards(1, held), regime="A")) for held in (0, 3 * GIB))
    assert shared.changes == Changes()
    assert clean.kv_tokens - shared.kv_tokens == 3 * GIB // (64 * KIB)


def test_an_engine_that_sizes_itself_is_left_alone_unless_memory_is_reserved():
    host = [gpu(0, 3 * GIB), gpu(1)]
    options = {
        "regime": "D",
        "model_size": size(11.2 * GIB, GIB / 1024, 1024),
        "probe": probed(host, 0, 0.498 * GIB - 70 * MIB),
    }
    alone = make_plan(inputs(host, None, **options))
    assert (alone.verdict, alone.utilization.planned) == ("unchanged", None)
    assert alone.kv_tokens / 1024 == pytest.approx(7.86, abs=0.02)
    reserved = make_plan(inputs(host, None, reserve={0: 4 * GIB}, **options))
    assert reserved.utilization.planned == 0.639
    assert reserved.kv_tokens / 1024 == pytest.approx(3.84, abs=0.02)
    assert value_of(host, 0.95, **options) == 0.95
    assert value_of(host, 0.95, fixed_sizing=True, **options) < 0.86


def test_a_fixed_cache_changes_the_value_only_to_pass_the_check():
    assert value_of(cards(1, 1750 * MIB), kv_cache_bytes=2 * GIB) == 0.9
    plan = make_plan(inputs(cards(1, 3 * GIB), kv_cache_bytes=2 * GIB))
    assert 0.84 < plan.utilization.planned < plan.utilization.limit
    assert plan.kv_tokens == 32_768
    assert make_plan(inputs(cards(1, 3 * GIB), kv_cache_bytes=13 * GIB)).verdict == "will_not_fit"


def test_observe_reports_what_fit_would_do_and_changes_nothing():
    plan = make_plan(inputs(cards(2, 3 * GIB), mode="observe", plugins={"genesis": "7"}))
    assert (plan.verdict, plan.changes, plan.utilization.planned) == ("unchanged", Changes(), 0.9)
    assert "Not applied: Lowers 0.9 to 0.813" in said(plan)


def test_max_takes_all_but_the_room_and_what_neighbours_need():
    assert value_of(cards(1), 0.5, mode="max") == 0.945
    assert value_of(cards(1), 0.5, mode="max", beside={0: 6 * GIB}) == 0.69
    assert value_of(cards(1), 0.9, mode="max", beside={0: 6 * GIB}) == 0.69
    assert value_of(cards(1), 0.5, mode="max", beside=None) == 0.5
    assert value_of(cards(1), 0.9, mode="max", beside={0: 23 * GIB}) == 0.9


def test_a_value_that_cannot_reach_the_engine_is_not_claimed():
    blocked = {"takes_value": False, "takes_env": False, "obstacle": "the file fixes it", "remedy": "use ${U}"}
    plan = make_plan(inputs(cards(1, 3 * GIB), **blocked))
    assert (plan.verdict, plan.changes, plan.utilization.planned) == ("passthrough", Changes(rescue=ANY), 0.9)
    assert all(part in said(plan) for part in ("the file fixes it", "Not applied: Lowers", "use ${U}"))


def test_a_scripts_own_default_is_never_guessed():
    assert make_plan(inputs(cards(1, 3 * GIB), None, launcher="script")).verdict == "passthrough"


@pytest.mark.parametrize(
    ("snapshot", "cause"),
    [
        (Snapshot(gpus=[], error="driver not loaded"), "driver not loaded"),
        (Snapshot(gpus=[]), "no NVIDIA GPU"),
        (Snapshot(gpus=[gpu(0, total=0, error="it is lost")]), "GPU0 cannot be read"),
        (Snapshot(gpus=[gpu(0, mig=True)]), "MIG"),
    ],
)
def test_where_a_plan_would_be_a_guess_the_launch_passes_through(snapshot, cause):
    given = inputs(cards(1))
    given.snapshot = snapshot
    plan = make_plan(given)
    assert plan.verdict == "passthrough"
    assert cause in said(plan)


def test_sglang_is_not_charged_twice_for_what_others_hold():
    assert value_of(cards(1, 3 * GIB), 0.8, engine="sglang", regime=None) == 0.8
    squeezed = make_plan(inputs(cards(1, 10 * GIB), 0.9, engine="sglang", regime=None, model_size=size(5 * GIB)))
    assert 2 * GIB <= squeezed.gpus[0].room < 2.02 * GIB


def test_sglangs_imbalance_abort_is_foretold():
    plan = make_plan(inputs(cards(2, 3 * GIB), 0.8, engine="sglang", regime=None))
    assert (plan.verdict, "unbalanced" in codes(plan)) == ("will_not_fit", True)
    allowed = {"SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0"}
    assert make_plan(inputs(cards(2, 3 * GIB), 0.8, engine="sglang", regime=None, env=allowed)).verdict == "unchanged"


def test_a_freer_set_of_cards_is_advised():
    assert "CUDA_VISIBLE_DEVICES=1,2 would give each rank 3.00 GiB more" in said(
        make_plan(inputs(cards(4, 3 * GIB), uses=[0, 1]))
    )
    assert "better_gpus" not in codes(make_plan(inputs(cards(2, 3 * GIB))))


def test_a_reserve_gives_way_to_the_context_like_any_margin():
    tight = size(0.9 * RTX_3090 - 4.5 * GIB, 4 * GIB / 8192)
    assert value_of(cards(1), model_size=tight, reserve={0: 4 * GIB}) == 0.9
    assert value_of(cards(1), 0.8, model_size=False, reserve={0: 8 * GIB}) == 0.8
    assert codes(make_plan(inputs(cards(1), reserve={0: GIB // 2})))[0] == "fine"
    assert codes(make_plan(inputs(cards(1), reserve={0: 4 * GIB})))[0] == "reserved"


def test_max_falls_back_on_fit_where_the_neighbours_cannot_be_given_room():
    plan = make_plan(inputs(cards(1, 3 * GIB), model_size=size(16 * GIB), mode="max", beside={0: 7 * GIB}))
    assert (plan.utilization.planned, "not_raised" in codes(plan)) == (0.817, True)
    assert value_of(cards(1), 0.8, model_size=False, mode="max", beside={0: 15 * GIB}) == 0.8


def test_doubt_about_the_context_gets_part_of_the_room():
    model = size(0.817 * RTX_3090 - 2 * GIB - 50 * MIB, 2 * GIB / 8192)
    assert 640 * MIB <= make_plan(inputs(cards(1, 3 * GIB), model_size=model)).gpus[0].room < 670 * MIB


def test_a_value_that_will_be_refused_promises_no_kv_tokens():
    assert make_plan(inputs(cards(1, 21 * GIB))).kv_tokens is None


def test_max_leaves_a_self_sizing_engine_alone_where_nothing_is_gained():
    assert value_of(cards(1, 3 * GIB), regime="D", mode="max") == 0.9
    assert value_of(cards(1), 0.5, regime="D", mode="max") == 1
