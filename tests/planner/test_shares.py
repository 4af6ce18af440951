"""The division of a card, on footprints that are given in plain numbers."""

import json
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from sidecar.core.plans import CardShare
from sidecar.core.readings import Holder
from sidecar.core.records import Seen
from sidecar.core.units import GIB, MIB
from sidecar.planner.capacity import capacities
from sidecar.planner.footprints import CardFootprint, Footprint, footprint_of
from sidecar.planner.inputs import Sharing
from sidecar.planner.plan import make_plan
from sidecar.planner.shares import SharedCard, Space, declared_bytes
from sidecar.planner.together import fitting_sets, shortfall
from tests.support.configs import load
from tests.support.planning import Engine, after, gpu, inputs, on, size


def elastic(model, need, ask, *, written=False, margin=0, most=None, gpus=(0,)):
    card = CardFootprint(least=need, need=need, sure=need, most=most or ask, ask=ask, margin=margin, last=ask + margin)
    return Footprint(model=model, cards=dict.fromkeys(gpus, card), written=written)


def fixed(model, size, **more):
    return elastic(model, size, size, **more)


def routing_of(models, capacities=None, **keys):
    entries = {model: {"cmd": "run ${PORT}", "capacities": (capacities or {}).get(model)} for model in models}
    return load(json.dumps({"models": entries, **keys})).routing


def shares_of(*footprints, space=100, residue=None, **keys):
    """By default all run together."""
    models = {each.model: each for each in footprints}
    routing = routing_of(models, **keys or {"groups": {"all": {"swap": False, "members": list(models)}}})
    card = SharedCard(0, space, models, Space(free={0: space}, residue=residue or {}), routing, ())
    return {model: share.bytes for model in models if (share := card.share_of(model))}


def test_nothing_is_divided_where_the_asks_fit_or_the_needs_do_not():
    assert shares_of(elastic("a", 10, 50), elastic("b", 10, 50)) == {}
    assert shares_of(elastic("a", 60, 90), elastic("b", 41, 90)) == {}
    assert shares_of(elastic("a", 60, 90), elastic("b", 40, 90)) == {"a": 60, "b": 40}


def test_each_gets_its_need_and_an_equal_part_of_the_rest_but_none_more_than_it_has_use_for():
    assert shares_of(elastic("a", 30, 90), elastic("b", 10, 90)) == {"a": 60, "b": 40}
    assert shares_of(elastic("a", 30, 90), elastic("b", 10, 90), elastic("c", 5, 10)) == {"a": 55, "b": 35, "c": 10}
    assert shares_of(elastic("chat", 30, 95), elastic("embed", 8, 95, most=8)) == {"chat": 92, "embed": 8}


def test_a_written_value_is_kept_while_the_needs_of_the_rest_fit_beside_it():
    assert shares_of(elastic("a", 10, 80, written=True), elastic("b", 20, 90)) == {"a": 80, "b": 20}
    assert shares_of(elastic("a", 10, 80, written=True), elastic("b", 22, 90)) == {"a": 44, "b": 56}


def test_the_margin_of_one_that_may_start_last_stays_free():
    assert shares_of(elastic("a", 10, 90), fixed("b", 20, margin=5)) == {"a": 75, "b": 20}
    assert shares_of(elastic("a", 10, 90), elastic("b", 10, 90, margin=6)) == {"a": 50, "b": 50}


def test_a_share_is_the_least_over_the_combinations_that_fit():
    models = elastic("a", 10, 90), fixed("b", 20), fixed("c", 30), fixed("d", 95)
    assert shares_of(*models, matrix={"sets": {"s": "a & (b | c | d)"}})["a"] == 70


def test_a_combination_that_does_not_fit_leaves_room_only_for_its_residents():
    models = elastic("a", 50, 90), elastic("b", 50, 90), fixed("embed", 20)
    groups = {"all": {"swap": False, "members": ["a", "b", "embed"]}}
    assert shares_of(*models, groups=groups) == {}
    preloaded = shares_of(*models, groups=groups, hooks={"on_startup": {"preload": ["embed"]}})
    assert (preloaded["a"], preloaded["b"]) == (80, 80)


def test_models_that_clash_on_another_card_never_meet_on_this_one():
    models = {each.model: each for each in (elastic("a", 30, 90, gpus=(0, 1)), elastic("b", 30, 90, gpus=(0, 1)))}
    routing = routing_of(models, matrix={"sets": {"s": "a & b"}})
    assert SharedCard(0, 100, models, Space(free={0: 100, 1: 50}), routing, ()).share_of("a") is None


def test_a_sleeper_has_its_residue_back_only_where_it_is_awake():
    models, sets = (elastic("a", 10, 90), elastic("b", 10, 90), fixed("c", 30)), {"s": "a & b"}
    assert shares_of(*models, space=90, residue={"c": {0: 10}}, matrix={"sets": sets})["b"] == 45
    assert shares_of(*models, space=90, residue={"c": {0: 10}}, matrix={"sets": {"s": "b & c"}})["b"] == 70


@pytest.mark.parametrize(("pool", "amount"), [(24 * 1024, 6 * 1024), (24, 6), (100, 25), (4, 1)])
def test_a_pool_is_in_mib_gib_or_parts_of_the_card_and_shrinks_with_it(pool, amount):
    router = {"use": "capacity", "settings": {"capacity": {"pools": {"gpu0": pool}}}}
    routing = routing_of("a", {"a": {"gpu0": amount}}, routing={"router": router})
    assert [declared_bytes(routing, "a", 0, 24 * GIB, space * GIB) for space in (24, 20)] == [6 * GIB, 5 * GIB]


SIZES = st.lists(st.tuples(st.integers(1, 60), st.integers(0, 80), st.booleans()), min_size=6, max_size=6)
MATRICES = st.sampled_from(
    ["(a | b) & (c | d) & (e | f)", "a & (b | c | d | e | f)", "a & b & c | c & d | (e | f) & a", "a & b & c & d & e"]
)


@pytest.mark.parametrize("too_many", [False, True], ids=["exact", "bounded"])
@given(sizes=SIZES, matrix=MATRICES)
def test_whatever_fits_by_its_needs_fits_by_its_shares(too_many, sizes, matrix):
    models = {
        model: elastic(model, need, min(100, need + more), written=written)
        for model, (need, more, written) in zip("abcdef", sizes, strict=True)
    }
    routing = routing_of(models, matrix={"sets": {"s": matrix}})
    card = SharedCard(0, 100, models, Space(free={0: 100}), routing, ())
    if too_many:
        card.combinations = None
    cards = {model: each.cards[0] for model, each in models.items()}
    taken = {model: share.bytes if (share := card.share_of(model)) else each.ask for model, each in cards.items()}
    assert all(each.need <= taken[model] <= each.ask for model, each in cards.items())
    for combination in routing.combinations("abcdef", (), 99):
        if sum(cards[model].need for model in combination) <= 100:
            assert sum(taken[model] for model in combination) <= 100


def test_astronomically_many_combinations_still_give_shares_that_fill_the_card():
    models = [elastic(f"m{number}", 10, 9000) for number in range(200)]
    matrix = {"sets": {"s": " & ".join(f"(m{number} | m{number + 1})" for number in range(0, 200, 2))}}
    assert set(shares_of(*models, space=10_000, matrix=matrix).values()) == {100}


def test_a_shortfall_names_the_model_that_fails_where_the_other_order_works():
    greedy = CardFootprint(least=95, need=95, sure=95, most=95, ask=95, last=40)
    short = shortfall([Footprint(model="greedy", cards={0: greedy}), fixed("small", 20)], 0, Space(free={0: 100}))
    assert (short.models, short.bytes, short.last) == (["greedy", "small"], 15, "small")
    assert shortfall([fixed("a", 60), fixed("b", 50)], 0, Space(free={0: 100})).last is None


@given(st.lists(st.dictionaries(st.integers(0, 2), st.integers(1, 9), min_size=1), min_size=1, max_size=7))
def test_the_recommended_sets_are_exactly_the_largest_that_fit(sizes):
    models = [
        Footprint(model=f"m{at}", cards={gpu: CardFootprint.fixed(size) for gpu, size in each.items()})
        for at, each in enumerate(sizes)
    ]
    fitting = [
        {f"m{at}" for at in chosen}
        for count in range(1, len(models) + 1)
        for chosen in combinations(range(len(models)), count)
        if all(sum(sizes[at].get(gpu, 0) for at in chosen) <= 10 for gpu in range(3))
    ]
    found = {frozenset()}
    for part in fitting_sets(models, frozenset(), dict.fromkeys(range(3), 10), 1000).parts:
        found = {before.union(chosen) for before in found for chosen in part}
    assert found == {frozenset(each) for each in fitting if not any(each < other for other in fitting)}


def test_every_recommended_set_keeps_the_persistent_models_that_it_can():
    models = [fixed("embed", 10), fixed("rerank", 20), elastic("a", 40, 90), elastic("b", 40, 90), fixed("big", 85)]
    sets = fitting_sets(models, frozenset(["embed", "rerank"]), {0: 100}, 9)
    assert (sets.kept, sets.parts, sets.evicting) == (["embed", "rerank"], [[["a"], ["b"]]], {"big": ["embed"]})


@given(SIZES)
def test_recommended_capacities_hold_each_need_and_keep_out_no_set_that_fits(sizes):
    models = {
        model: elastic(model, need * MIB, min(100, need + more) * MIB, written=written)
        for model, (need, more, written) in zip("abcdef", sizes, strict=True)
    }
    amounts = {model: each["gpu0"] for model, each in capacities(models, {0: 100 * MIB}).amounts.items()}
    needs = {model: each.cards[0].need // MIB for model, each in models.items()}
    for chosen in (each for count in range(1, 7) for each in combinations(models, count)):
        assert (sum(amounts[model] for model in chosen) <= 100) == (sum(needs[model] for model in chosen) <= 100)


@pytest.mark.parametrize(
    ("kind", "regime", "held", "doubt"),
    [("desktop", "C2", False, GIB), ("model", "C2", False, 0), ("model", "D", False, GIB), ("model", "D", True, 0)],
)
def test_a_tight_share_keeps_the_pessimistic_size_unless_it_would_have_had_less_unaided(kind, regime, held, doubt):
    sharing = Sharing(companions=["b"], shares=[CardShare(gpu=0, bytes=6 * GIB, beside=["b"])])
    sharing.freed = {0: 18 * GIB} if held else {}
    cards, doubtful = [gpu(0, 4 * GIB, kind=kind)], size(5 * GIB, doubt=GIB)
    plan = make_plan(inputs(cards, regime=regime, model_size=doubtful, sharing=sharing))
    assert plan.gpus[0].budget == pytest.approx(5 * GIB + 512 * MIB + 256 * MIB + doubt, abs=25 * MIB)


@pytest.mark.parametrize(("share", "mode", "is_warned"), [(7, "fit", True), (7, "observe", False), (9, "fit", False)])
def test_a_model_that_must_exceed_its_share_says_who_may_run_short(share, mode, is_warned):
    sharing = Sharing(companions=["b"], shares=[CardShare(gpu=0, bytes=share * GIB, beside=["b"])])
    plan = make_plan(inputs([gpu(0)], model_size=size(5 * GIB, doubt=GIB), sharing=sharing, mode=mode))
    said = [finding.text for finding in plan.findings if finding.code == "beyond_share"]
    # 6 GiB at the pessimistic end, 0.5 of cache, 0.25 of slack, 0.3 of CUDA context and 1 of room
    text = "To be sure to start, it takes 1.05 GiB more than its share of GPU0, so b may run short."
    assert said == [text] * is_warned


def test_a_margin_that_every_member_keeps_is_nobodys_share():
    assert shares_of(elastic("a", 10, 90, margin=10), elastic("b", 10, 90, margin=10)) == {"a": 45, "b": 45}
    assert shares_of(elastic("a", 10, 90, margin=10), elastic("b", 10, 90)) == {"a": 50, "b": 50}


def beside_growth(non_kv, regime="C2", value=0.9, freed=0):
    """A running model holds half the card, and has 1 GiB to come."""
    sharing = Sharing(growth=[CardShare(gpu=0, bytes=GIB, beside=["b"])], freed={0: freed} if freed else {})
    half = gpu(0, 12 * GIB, total=24 * GIB + 300 * MIB, kind="model", model="b")
    return inputs([half], value, regime=regime, model_size=size(non_kv * GIB), sharing=sharing)


@pytest.mark.parametrize(
    ("non_kv", "budget"),
    [(9, 10.5), (10.3, 10.5), (10.75, 10.5), (11.2, None)],
    ids=["its doubt goes", "its likely size goes", "what is left is tried", "the running model's room stays"],
)
def test_what_a_refused_launch_gives_up_for_a_running_model(non_kv, budget):
    plan = make_plan(beside_growth(non_kv))
    assert (plan.verdict == "will_not_fit") == (budget is None)
    assert plan.has_finding("spares_running") == (budget is None)
    assert not plan.has_finding("beyond_share")
    assert plan.has_finding("context_doubtful") == (budget is not None)
    if budget:
        assert plan.gpus[0].budget == pytest.approx(budget * GIB, abs=25 * MIB)


def test_a_learned_size_is_not_given_up_for_its_own_room():
    seen = Seen(ready_after=9, outcome="stopped", kv_bytes=int(0.9 * 24.293 * GIB - 10 * GIB), kv_tokens=194_368)
    given = beside_growth(10)
    learned = after(on(given, [gpu(0, total=24 * GIB + 300 * MIB)]), seen)
    plan = make_plan(on(learned, given.snapshot.gpus))
    assert (plan.non_kv.source, plan.gpus[0].budget) == ("learned", pytest.approx(10.75 * GIB, abs=25 * MIB))


@pytest.mark.parametrize(
    ("regime", "value", "freed", "is_lowered"),
    [
        ("C2", 0.45, 0, False),
        ("C2", 0.45, GIB // 2, False),
        ("C2", 0.45, 2 * GIB, True),
        ("D", None, 0, False),
        ("D", None, GIB, False),
        ("D", None, 3 * GIB, True),
    ],
)
def test_a_launch_that_would_start_unaided_gives_up_nothing_for_a_running_model(regime, value, freed, is_lowered):
    assert make_plan(beside_growth(9, regime, value, freed)).has_finding("shared") == is_lowered


def test_a_rescue_leaves_a_running_model_its_growth():
    given = beside_growth(9)
    given.launch.guard_only = True
    assert make_plan(given).changes.rescue.room == 2 * GIB


def test_a_model_that_is_too_large_anyway_is_not_said_to_spare_a_running_one():
    plan = make_plan(beside_growth(13))
    assert (plan.verdict, plan.has_finding("spares_running")) == ("will_not_fit", False)


def test_a_launch_that_has_started_so_before_still_does_and_names_whose_room_it_takes():
    given = beside_growth(11.2)
    served = after(structs.replace(given, sharing=Sharing()), Seen(ready_after=9, outcome="stopped"))
    plan, again = make_plan(served), make_plan(structs.replace(served, sharing=given.sharing))
    assert (again.verdict, again.utilization.planned) == ("corrected", plan.utilization.planned)
    assert "takes the room that b may need under load" in " ".join(again.reasons)


def test_memory_on_its_way_back_is_awaited_beside_a_running_model_too():
    given = beside_growth(5, value=0.8)
    given.snapshot.gpus[0].holders[0].bytes = 3 * GIB
    given.snapshot.gpus[0].holders.append(Holder(pid=7, name="vllm", bytes=13 * GIB, kind="leaving"))
    given.snapshot.gpus[0].free -= 4 * GIB
    plan = make_plan(given)
    assert (plan.utilization.planned, plan.has_finding("kept_for_leavers")) == (0.8, True)


@pytest.mark.parametrize("regime", ["A", "C2", "D"])
def test_max_stays_a_fraction_where_only_the_larger_card_has_a_reserve(regime):
    unequal = [gpu(0, total=24 * GIB), gpu(1, total=48 * GIB)]
    plan = make_plan(inputs(unequal, 0.5, regime=regime, mode="max", reserve={1: 2 * GIB}))
    assert 0.9 < plan.utilization.planned <= 1
    assert plan.gpus[1].room >= 2 * GIB


def test_running_out_once_makes_a_model_need_only_the_room_that_it_lacked():
    def room_after(case, allocation):
        _, seen, case = Engine(load=(allocation,)).run(case)
        assert seen.cause == "out_of_memory"
        return case, footprint_of(case).cards[0]

    case, once = room_after(inputs([gpu()], 0.975), 900 * MIB)
    assert once.room > 1400 * MIB
    assert once.room - once.spare == pytest.approx(900 * MIB, abs=128 * MIB)
    _, twice = room_after(case, 2000 * MIB)
    assert (twice.room > once.room, twice.spare) == (True, 0)
