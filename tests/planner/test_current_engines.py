"""vLLM from 0.34, `vllm preload`, and SGLang's own default. The values are worked out from the engines' formulas."""

from unittest.mock import ANY

import pytest
from msgspec import structs

from sidecar.core.launches import Changes
from sidecar.core.readings import Holder
from sidecar.core.records import GpuSeen, Seen, Stray
from sidecar.core.units import GIB, MIB
from sidecar.engines.registry import engine_for
from sidecar.planner.plan import make_plan
from tests.support.planning import RTX_3090, after, cards, codes, gpu, inputs, on, said, size

CONTEXT = 300 * MIB
TRANSFER, LMCACHE = "--kv-transfer-config ", '"kv_connector":"LMCacheMPConnector"'
PRELOAD = {"load-format": "ipc_cache"}


def current(gpus, value=None, **more):
    return inputs(gpus, value, **{"regime": "D", "guard": "off", **more})


def text_of(plan, code):
    return next(finding.text for finding in plan.findings if finding.code == code)


def started(given, strays=(), non_kv=9 * GIB):
    """What a vLLM that sizes itself shows of a launch on one card."""
    cache = given.gpus[0].free - CONTEXT - sum(stray.bytes for stray in strays) - GIB - non_kv
    return Seen(strays=list(strays), ready_after=9, kv_bytes=cache, kv_tokens=cache // 65536, sizes_itself=True)


def api_servers(count):
    return [Stray(0, 10 + at, f"VLLM::APIServer_{at}", "api_server", CONTEXT) for at in range(count)]


STRAYS = [Stray(0, 1, "vllm", "api_server", CONTEXT), Stray(0, 2, "VLLM::EngineCore", "engine_core", CONTEXT)]


def test_a_tenant_is_no_refusal_but_its_cost_is_said():
    plan = make_plan(current(cards(1, 3 * GIB)))
    assert (plan.verdict, plan.kv_tokens) == ("unchanged", 168_176)
    assert "168,176 tokens instead of 217,328" in text_of(plan, "others_cost")
    assert "Others hold 3.00 GiB of GPU0 (Xorg)" in text_of(plan, "free_the_card")
    assert "others_cost" not in codes(make_plan(current(cards(1))))


def test_a_tenant_costs_nothing_where_the_value_leaves_it_room():
    assert {"others_cost", "free_the_card"}.isdisjoint(codes(make_plan(current(cards(1, 3 * GIB), 0.7))))


def test_a_tenant_on_one_card_leaves_as_much_idle_on_each_other():
    plan = make_plan(current([gpu(0), gpu(1), gpu(2, 3 * GIB), gpu(3), gpu(4)], uses=[0, 1, 2, 3]))
    assert (plan.limiting_gpu, [card.idle for card in plan.gpus]) == (2, [3 * GIB, 3 * GIB, 0, 3 * GIB])
    assert len({card.budget for card in plan.gpus}) == 1
    assert "9.00 GiB stays idle" in text_of(plan, "others_cost")
    assert "CUDA_VISIBLE_DEVICES=0,1,3,4" in text_of(plan, "better_gpus")


def test_a_reserve_comes_on_top_of_the_engines_own_margin():
    assert make_plan(current(cards(1), reserve={0: 4 * GIB})).changes.utilization == 0.775
    wide_steps = structs.replace(size(), activations=4 * GIB)  # its margin is then 3 GiB
    assert make_plan(current(cards(1), reserve={0: 4 * GIB}, model_size=wide_steps)).changes.utilization == 0.69


def test_after_running_out_it_gets_more_room_than_its_margin():
    given = current(cards(1))
    peak = GpuSeen(index=0, total=RTX_3090, peak=RTX_3090 - 100 * MIB, free_at_peak=100 * MIB)
    crash = structs.replace(
        started(given), gpus=[peak], outcome="crashed", cause="out_of_memory", failed_allocation=GIB
    )
    plan = make_plan(after(given, crash))
    assert (plan.wanted_room.bytes, plan.changes.utilization) == (2.5 * GIB, 0.881)


def test_strays_are_not_learned_as_the_models_size_and_the_guard_returns_them():
    given = current(cards(1), plugins={"p": "1"})
    given = after(given, started(given, STRAYS))
    kept = make_plan(given)
    assert (kept.non_kv.bytes, kept.kv_tokens) == (9 * GIB, 217_328 - 9600)
    assert "`guard: full`" in text_of(kept, "guard_would_help")
    assert "9,600 tokens" in text_of(kept, "guard_would_help")
    given.settings.guard = "auto"
    removed = make_plan(given)
    assert (removed.changes, removed.kv_tokens) == (Changes(guard="full", rescue=ANY), 217_328)
    assert "9,600 tokens" in text_of(removed, "guard")
    assert {"others_cost", "guard_would_help"}.isdisjoint(codes(removed))


def test_what_is_learned_beside_a_tenant_holds_without_it():
    given = current(cards(1, 3 * GIB))
    plan = make_plan(on(after(given, started(given)), cards(1)))
    assert (plan.non_kv.source, plan.kv_tokens) == ("learned", 217_328)


@pytest.mark.parametrize(("flags", "left"), [({}, 0), ({"api-server-count": "3"}, 3)])
def test_the_strays_of_several_api_servers_remain_under_the_guard(flags, left):
    given = inputs(cards(1), plugins={"p": "1"}, memory_flags=flags)
    plan = make_plan(after(given, Seen(strays=[*STRAYS, *api_servers(left)], ready_after=9)))
    assert (plan.changes.guard, plan.gpus[0].strays.bytes, plan.returned) == ("full", left * CONTEXT, 2 * CONTEXT)


@pytest.mark.parametrize(
    ("flags", "config", "value"),
    [
        (f"{TRANSFER}{{{LMCACHE}}}", b"", 0.817),
        (TRANSFER + '{"kv_connector_extra_config":{"connectors":[{' + LMCACHE + "}]}}", b"", 0.817),
        ("--config f.yaml", b"enable-extensible-kv-cache: false", 0.817),
        ("--config f.yaml --enable-extensible-kv-cache", b"enable-extensible-kv-cache: false", None),
        (TRANSFER + "{" + LMCACHE + ',"kv_connector_extra_config":{"lmcache.mp.use_vmm_api":true}}', b"", None),
        ("--kv-offloading-backend lmcache", b"", None),
    ],
)
def test_flags_that_turn_self_sizing_off_bring_the_start_check_back(flags, config, value):
    given = current(cards(1, 3 * GIB))
    given.launch.args = engine_for("vllm").read_arguments(["m", *flags.split()], lambda _: config)
    assert make_plan(given).changes.utilization == value


@pytest.mark.parametrize("seen", [Seen(outcome="failed_start", cause="refused"), Seen(sizes_itself=False)])
def test_a_log_that_shows_self_sizing_off_does_too_until_one_shows_it_on(seen):
    given = after(current(cards(1, 3 * GIB)), seen)
    assert (make_plan(given).regime, make_plan(given).changes.utilization) == ("C3", 0.817)
    given = after(given, Seen(outcome="cancelled"))
    assert make_plan(given).changes.utilization == 0.817
    assert make_plan(after(given, Seen(sizes_itself=True, ready_after=9))).changes.utilization is None


def preloaded(version, value=0.92, flags=PRELOAD, name="python3", others=0, **more):
    weights = int(8.1 * GIB)
    card = gpu(0, weights + CONTEXT + others)
    card.holders = [Holder(pid=5, name=name, bytes=weights + CONTEXT), Holder(pid=6, name="python3", bytes=others)]
    given = inputs([card], value, memory_flags=flags, model_size=size(weights + GIB // 2), **more)
    given.launch.installation = engine_for("vllm").installation_of_version(version)
    return make_plan(given)


def test_preloaded_weights_count_inside_the_budget():
    plan, alone = preloaded("0.33.0"), make_plan(inputs(cards(1), 0.92, model_size=size(int(8.1 * GIB) + GIB // 2)))
    assert (plan.verdict, plan.kv_tokens) == ("unchanged", alone.kv_tokens)
    assert "8.10 GiB on GPU0" in text_of(plan, "preloaded")
    assert preloaded("0.33.0", 0.96).verdict == "unchanged"
    beside = preloaded("0.33.0", others=3 * GIB)
    assert (beside.changes.utilization, "hold 3.00 GiB" in text_of(beside, "free_the_card")) == (0.805, True)
    assert "others_cost" not in codes(preloaded("0.35.0", None))


def test_preloaded_weights_are_not_counted_twice_beside_a_fixed_cache():
    plan = preloaded("0.33.0", kv_cache_bytes=12 * GIB)
    assert (plan.verdict, plan.gpus[0].budget, "fixed_kv" in codes(plan)) == ("unchanged", 12.5 * GIB, False)


def test_weights_are_not_taken_as_preloaded_without_the_flag_or_from_another_program():
    for plan in (preloaded("0.33.0", flags={}), preloaded("0.33.0", name="VLLM::EngineCore")):
        assert (plan.changes.utilization, "preloaded" in said(plan)) == (0.588, False)


def test_before_0_32_the_start_check_does_not_allow_for_preloaded_weights():
    plan = preloaded("0.31.0")
    assert plan.changes.utilization == 0.588
    assert plan.kv_tokens == pytest.approx((0.588 * RTX_3090 - GIB // 2) / 65536, abs=16)


def sglang(gpus, version="1.0.1", **more):
    given = inputs(gpus, None, engine="sglang", regime=None, **more)
    given.launch.installation.version = version
    return given


@pytest.mark.parametrize(
    ("version", "more", "value"),
    [
        ("1.0.1", {}, 0.697),
        (None, {}, 0.697),
        ("0.5.21", {}, 0.704),
        ("0.5.18", {}, 0.833),
        ("0.5.9", {}, 0.847),
        ("0.5.9", {"memory_flags": {"speculative-algorithm": "EAGLE"}}, 0.764),
        ("1.0.1", {"max_seqs": 8}, 0.707),
        ("1.0.1", {"memory_flags": {"cuda-graph-max-bs-decode": "8"}}, 0.707),
        ("1.0.1", {"max_batched_tokens": 8192}, 0.445),
        ("1.0.1", {"model_size": structs.replace(size(), latent=True)}, 0.651),
        ("1.0.1", {"model_size": structs.replace(size(), vision_work=24 * 1024**2)}, 0.662),
    ],
)
def test_sglangs_default(version, more, value):
    assert make_plan(sglang(cards(1), version, **more)).utilization.requested == value


def test_a_reserve_that_sglangs_default_leaves_free_changes_nothing():
    assert make_plan(sglang(cards(1), reserve={0: 3 * GIB})).changes == Changes()
    assert make_plan(sglang(cards(1), reserve={0: 8 * GIB})).changes.utilization < 0.697


def test_sglangs_default_follows_the_smallest_card_of_the_host_and_then_its_log():
    given = sglang([gpu(0, total=80 * GIB), gpu(1)], uses=[0])
    assert make_plan(given).utilization.requested == 0.697
    assert make_plan(after(given, Seen(utilization=0.6, ready_after=9))).utilization.requested == 0.6


def test_sglang_with_unbalanced_cards_is_promised_no_length():
    plan = make_plan(sglang(cards(2, 4 * GIB), model_size=size()))
    assert (plan.verdict, plan.max_context, plan.kv_tokens) == ("will_not_fit", 0, None)


def test_a_fixed_cache_that_is_too_small_for_the_context_is_said():
    def plan(cache):
        return make_plan(inputs(cards(1), 0.9, model_size=size(), kv_cache_bytes=cache))

    assert "needs 512 MiB of KV cache" in text_of(plan(256 * MIB), "context_doubtful")
    assert "`--max-model-len 4080` is safe" in text_of(plan(256 * MIB), "context_doubtful")
    assert "context_doubtful" not in codes(plan(GIB))


def test_a_context_within_the_range_of_a_vllm_that_sizes_itself_only_may_not_fit():
    def plan(length):
        return make_plan(current(cards(1), model_size=size(length=300_000), max_model_len=length))

    high = plan(8192).kv_tokens_range[1]
    assert (plan(high - 64).verdict, plan(high + 64).verdict) == ("unchanged", "will_not_fit")
    assert "and the free memory leaves" in text_of(plan(high - 64), "context_doubtful")
