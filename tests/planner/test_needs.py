"""The plan for llama.cpp: a model with 8,000 MiB of weights, 128 KiB of KV a token and a context of 131,072."""

import time

import pytest
from msgspec import structs

from sidecar.core.readings import Snapshot
from sidecar.core.records import GpuSeen, Seen
from sidecar.core.settings import ModelSettings
from sidecar.core.units import GIB, MIB
from sidecar.planner.demand import claim_of
from sidecar.planner.inputs import PlanInputs
from sidecar.planner.plan import make_plan
from sidecar.sim.gguf import write_llama
from tests.support.ggufs import small_gguf
from tests.support.planning import RTX_3090, after, codes, gpu, said
from tests.support.recording_engine import command, resolved

TARGET = "LLAMA_ARG_FIT_TARGET"


@pytest.fixture
def case(tmp_path):
    model = write_llama(tmp_path / "m.gguf", 8000 * MIB, 32, 131072)

    def make(flags="", held_mib=0, cards=1, path=model, env=None, **settings):
        gpus = [gpu(index, held_mib * MIB * (index == 0), name="whisper", kind="other") for index in range(cards)]
        launch = resolved(command(f"llama-server -m {path} {flags}", HOME="/none", **env or {}), gpus)
        launch.demand.changed = 0  # the records of `after` are dated in the past
        own = ModelSettings(**{"mode": "fit", **settings})
        return PlanInputs(model="m", launch=launch, snapshot=Snapshot(gpus=gpus), settings=own, setup={"flags": flags})

    return make


def watched(inputs, peak_mib, **seen):
    free = inputs.gpus[0].free - peak_mib * MIB
    card = GpuSeen(index=0, total=RTX_3090, peak=peak_mib * MIB, free_at_peak=free)
    return after(inputs, Seen(**{"gpus": [card], "ready_after": 1.0, **seen}))


def need(inputs):
    (only,) = make_plan(inputs).needs
    return round(only.bytes / MIB), only.source


def test_a_fixed_context(case):
    plan = make_plan(case("-c 32768"))
    assert need(case("-c 32768")) == (300 + 8000 + 4096 + 128, "estimated")
    assert (plan.verdict, plan.kv_tokens, plan.kv_tokens_range, plan.changes.env) == (
        "unchanged",
        32768,
        (32768, 32768),
        {},
    )
    assert plan.gpus[0].room == RTX_3090 - plan.needs[0].bytes


def test_an_automatic_context_needs_8192_tokens_and_takes_what_is_left(case):
    plan, claim = make_plan(case(held_mib=9000)), claim_of(case())
    assert need(case()) == need(case("-c 8192"))
    assert (codes(plan), plan.context) == (["fitted"], 44_544)
    assert "44,544 tokens, of the model's 131,072. On GPU0: whisper" in said(plan)
    assert plan.kv_tokens_range[0] < plan.kv_tokens < plan.kv_tokens_range[1]
    assert claim.elastic and claim.margin == {0: GIB}
    assert RTX_3090 - claim.ask[0] == pytest.approx(GIB, abs=64 * MIB)


@pytest.mark.parametrize(
    ("flags", "held_mib", "code", "verdict"),
    [
        ("-c 65536 -ngl 99", 7500, "fine", "unchanged"),
        ("-c 65536 -ngl 99", 7450 + 200, "may_not_fit", "unchanged"),
        ("-c 65536 -ngl 99", 9000, "will_not_fit", "will_not_fit"),
        ("-c 65536 --fit off", 9000, "will_not_fit", "will_not_fit"),
        ("-ngl 99", 16_000, "will_not_fit", "will_not_fit"),
        ("-c 65536", 7000, "spill", "unchanged"),
        ("", 23_500, "spill", "unchanged"),
        ("", 24_100, "will_not_fit", "will_not_fit"),
    ],
)
def test_when_memory_is_short(case, flags, held_mib, code, verdict):
    plan = make_plan(case(flags, held_mib - 100))
    assert (codes(plan), plan.verdict, "whisper" in said(plan)) == ([code], verdict, code != "fine")


def test_the_longest_context_fits(case):
    longest = make_plan(case("-c 131072 -ngl 99", 9000)).max_context
    verdicts = [codes(make_plan(case(f"-c {length} -ngl 99", 9000))) for length in (longest, longest + 8192)]
    assert verdicts == [["fine"], ["will_not_fit"]]
    assert make_plan(case("-ngl 99", 20_000)).max_context == 0


def test_only_the_cards_in_use_have_a_need(case):
    assert [each.gpu for each in make_plan(case("-sm none -mg 1", cards=3)).needs] == [1]
    first, second = make_plan(case("-c 32768 -ts 1,3", cards=2)).gpus
    assert (first.parts.cache, second.parts.cache) == (9 * 128 * MIB, 23 * 128 * MIB)


def test_a_reserve_shortens_only_an_automatic_context_and_says_so(case):
    reserve = {"reserve": {0: 4 * GIB}}
    plan = make_plan(case(**reserve))
    assert (plan.verdict, plan.changes.env, plan.context) == ("corrected", {TARGET: "5120"}, 83_200)
    assert "shortens the context from about 115,200 tokens to 83,200" in said(plan)
    left_alone = (case("-c 100000"), case("-fitt 512"), case(env={TARGET: 512}), case(mode="observe"))
    for inputs in left_alone:
        assert (
            make_plan(structs.replace(inputs, settings=structs.replace(inputs.settings, **reserve))).changes.env == {}
        )
    huge = make_plan(case(reserve={0: 23 * GIB}))
    assert (huge.context, "spill" in codes(huge)) == (8192, False)


def test_the_target_is_left_out_after_a_launch_failed_with_it(case):
    failed = after(case(reserve={0: 4 * GIB}), Seen(outcome="failed_start", cause="unknown", ended=1.0))
    plan = make_plan(failed)
    assert (plan.changes.env, plan.omitted, codes(plan)[0]) == ({}, [TARGET], "on_trial")


def test_a_watched_launch_replaces_the_estimate(case):
    assert need(watched(case("-c 32768"), 13_000)) == (13_000, "learned")
    assert need(watched(case("-c 32768 -ngl 99"), 10_000)) == (10_000, "learned")
    assert codes(
        make_plan(structs.replace(watched(case("-c 32768"), 14_000), snapshot=case(held_mib=9500).snapshot))
    ) == ["spill"]
    crowded = watched(case("-c 32768 -ngl 99", 11_000), 13_100)
    assert make_plan(structs.replace(crowded, snapshot=case(held_mib=11_300).snapshot)).verdict == "will_not_fit"


@pytest.mark.parametrize(
    ("flags", "held_mib", "peak_mib", "seen"),
    [
        pytest.param("", 9000, 14_000, {}, id="--fit chose the context"),
        pytest.param("-c 32768", 12_000, 11_000, {}, id="--fit moved layers"),
        pytest.param("-c 32768 -ngl 99", 0, 5000, {}, id="less than the weights"),
        pytest.param("-c 32768", 0, 9000, {"ready_after": None}, id="it never became ready"),
    ],
)
def test_a_launch_that_does_not_show_its_size_teaches_nothing(case, flags, held_mib, peak_mib, seen):
    assert need(watched(case(flags, held_mib), peak_mib, **seen)) == need(case(flags, held_mib))


def test_a_new_file_is_estimated_again(case):
    inputs = watched(case("-c 32768"), 13_000)
    inputs.launch.demand.changed = time.time()
    assert need(inputs) == need(case("-c 32768"))


def test_a_launch_that_has_served_with_less_than_its_weights_on_the_card_is_not_said_not_to_fit(case):
    crowded = case("-c 32768 -ngl 99", 18_000)
    assert make_plan(crowded).verdict == "will_not_fit"
    plan = make_plan(watched(crowded, 5000, served=True))
    assert (plan.verdict, codes(plan)[0]) == ("unchanged", "has_served")


def test_an_unknown_size_until_it_has_been_watched(case, tmp_path):
    odd = case(path=small_gguf(tmp_path / "odd.gguf", "rwkv7", like="llama"))
    plan = make_plan(odd)
    assert (plan.needs[0].lower_bound, plan.kv_tokens, "rwkv7" in said(plan)) == (True, None, True)
    missing = case(path=tmp_path / "none.gguf")
    plan = make_plan(missing)
    assert (plan.verdict, plan.needs, codes(plan)) == ("passthrough", [], ["size_unknown"])
    for inputs in (odd, missing):
        assert need(watched(inputs, 3000)) == (3000, "learned")
        assert not make_plan(watched(inputs, 3000)).needs[0].lower_bound
    assert make_plan(watched(missing, 23_000)).needs == []  # --fit may have filled the card


def test_a_model_that_is_meant_to_spill_is_expected_to_hold_what_empty_cards_take(case, tmp_path):
    assert make_plan(case("-c 32768", 20_000)).resident == (8000 + 4096) * MIB
    assert make_plan(case()).resident == (8000 + 512) * MIB
    assert 22 * GIB < make_plan(case(path=write_llama(tmp_path / "b.gguf", 60 * GIB, 32, 8192))).resident < 23 * GIB
    assert make_plan(case("--sleep-idle-seconds 60")).resident is None
