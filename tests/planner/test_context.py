"""How much context a plan promises, and how sure it is."""

import pytest
from msgspec import structs

from sidecar.core.launches import CacheLayout
from sidecar.core.units import GIB, KIB, MIB
from sidecar.planner.plan import make_plan
from tests.support.planning import RTX_3090, Engine, codes, gpu, inputs, said, size

CACHE = int(0.9 * RTX_3090) - 9 * GIB  # at 0.9, by the likely size


def tokens(cache):
    return pytest.approx(cache / (64 * KIB), abs=32)


def test_the_range_is_that_of_the_size_and_the_safe_length_is_its_low_end():
    plan = make_plan(inputs([gpu()], model_size=size(length=1_000_000), max_model_len=65536))
    assert plan.kv_tokens == tokens(CACHE)
    assert plan.kv_tokens_range == (tokens(CACHE - GIB), tokens(CACHE + GIB / 2))
    assert plan.max_context == plan.kv_tokens_range[0] - 16
    assert plan.full_requests == 3.05


def test_no_length_beyond_the_models_own_is_offered():
    assert make_plan(inputs([gpu()], model_size=size(length=8192))).max_context == 8192


@pytest.mark.parametrize(
    ("needed", "verdict", "finding"),
    [
        (CACHE - GIB - 64 * MIB, "unchanged", None),
        (CACHE - GIB / 2, "unchanged", "context_doubtful"),
        (CACHE + GIB / 4, "unchanged", "context_doubtful"),
        (CACHE + GIB, "will_not_fit", "will_not_fit"),
    ],
)
def test_a_context_will_not_fit_only_if_the_whole_range_fails(needed, verdict, finding):
    plan = make_plan(inputs([gpu()], model_size=size(length=1_000_000), max_model_len=int(needed // (64 * KIB))))
    assert plan.verdict == verdict
    assert {"context_doubtful", "will_not_fit"} & set(codes(plan)) == {finding} - {None}
    assert (f"`--max-model-len {plan.max_context}` is safe" in said(plan)) == bool(finding)


@pytest.mark.parametrize("true_size", [8.6 * GIB, 9 * GIB, 10 * GIB])
@pytest.mark.parametrize("held", [0, 4 * GIB])
def test_the_safe_length_starts_wherever_the_truth_lies_in_the_range(true_size, held):
    too_long = inputs([gpu(held=held)], model_size=size(length=1_000_000))
    length = make_plan(too_long).max_context
    assert length > 100_000
    too_long.launch.args.max_model_len = length
    assert Engine(non_kv=true_size).run(too_long)[1].ready_after


def test_one_watched_launch_narrows_the_range_to_almost_nothing():
    first = inputs([gpu()], model_size=size(length=1_000_000), max_model_len=8192)
    _, seen, second = Engine(non_kv=9.4 * GIB).run(first)
    plan = make_plan(second)
    assert 0.995 * seen.kv_tokens < plan.max_context < seen.kv_tokens
    assert 0.995 * seen.kv_tokens < plan.kv_tokens_range[0] < plan.kv_tokens_range[1] < 1.005 * seen.kv_tokens


@pytest.mark.parametrize(("watched_size", "kept"), [(9 * GIB, GIB), (10 * GIB, 0)], ids=["warm", "cold"])
def test_another_length_leaves_room_to_be_compiled(watched_size, kept):
    model = structs.replace(size(length=1_000_000), first_compile=GIB)
    _, seen, second = Engine(non_kv=watched_size).run(inputs([gpu()], model_size=model, max_model_len=8192))
    assert make_plan(second).max_context == pytest.approx(seen.kv_tokens - kept / (64 * KIB), abs=512)


def test_a_fixed_share_of_each_request_is_paid_once_in_the_longest_length():
    model = structs.replace(size(length=1_000_000, doubt=0), cache=CacheLayout(per_token=64 * KIB, state=4 * GIB))
    plan = make_plan(inputs([gpu()], model_size=model, max_model_len=16384))
    assert plan.max_context == tokens(CACHE - 4 * GIB)
    assert plan.full_requests == pytest.approx(CACHE / (5 * GIB), abs=0.01)


def test_no_length_helps_below_the_floor_of_state_blocks():
    model = structs.replace(size(), cache=CacheLayout(per_token=64 * KIB, least=CACHE + GIB))
    plan = make_plan(inputs([gpu()], model_size=model))
    assert (plan.verdict, plan.max_context) == ("will_not_fit", 0)
    assert "--max-num-seqs" in said(plan)
    assert "--max-model-len" not in said(plan)


def test_a_fixed_cache_leaves_no_doubt():
    plan = make_plan(inputs([gpu()], model_size=size(length=1_000_000), max_model_len=8192, kv_cache_bytes=2 * GIB))
    assert (plan.kv_tokens_range, plan.max_context) == ((32768, 32768), 32752)


@pytest.mark.parametrize(("layers", "verdict"), [((22, 10), "unchanged"), ((10, 22), "will_not_fit")])
def test_each_pipeline_stage_is_held_against_its_own_card(layers, verdict):
    stages = [size(non_kv=count * 0.7 * GIB, per_token=count * 4 * KIB, doubt=GIB / 8) for count in layers]
    model = structs.replace(max(stages, key=lambda stage: stage.non_kv), stages=stages)
    cards = [gpu(0, total=24 * GIB), gpu(1, total=12 * GIB)]
    plan = make_plan(inputs(cards, model_size=model, tp=1, pp=2))
    held = min(
        (0.9 * card.total - stage.non_kv) / stage.cache.per_token for card, stage in zip(cards, stages, strict=True)
    )
    assert (plan.verdict, plan.kv_tokens) == (verdict, pytest.approx(max(held, 0), abs=16))


def test_a_plugin_that_was_never_watched_widens_the_range_of_an_engine_that_sizes_itself():
    clean, with_plugin = (
        make_plan(inputs([gpu()], None, regime="D", executor="mp", plugins=plugins)) for plugins in ({}, {"p": "1"})
    )
    assert with_plugin.kv_tokens == clean.kv_tokens
    assert clean.kv_tokens_range[0] - with_plugin.kv_tokens_range[0] == tokens(2 * 370 * MIB)


@pytest.mark.parametrize(("regime", "mib"), [("C2", 520), ("D", 710)])
def test_current_vllm_starts_cublas_before_it_looks_at_free_memory(regime, mib):
    plan = make_plan(inputs([gpu(total=79 * GIB, capability=(9, 0))], regime=regime))
    assert plan.gpus[0].overhead.bytes == mib * MIB
