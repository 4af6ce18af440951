from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from sidecar.core.units import GIB
from sidecar.planner.plan import make_plan
from sidecar.planner.together import Footprint, fitting_sets, independent_parts, planned_footprint, shortfall
from tests.support.planning import RTX_3090, Engine, cards, inputs


def footprint(model, takes, needs=None):
    return Footprint(model=model, takes=takes, needs=needs or takes, source="estimated")


def test_the_card_that_is_shortest_is_named():
    short = shortfall(
        [footprint("a", {0: 6, 1: 8}), footprint("b", {0: 6, 1: 8}), footprint("c", {2: 9})],
        dict.fromkeys(range(3), 10),
    )
    assert (short.models, short.gpu, short.bytes, short.last) == (["a", "b"], 1, 6, None)


def test_an_engine_that_sizes_itself_fits_only_if_it_starts_last():
    elastic = planned_footprint(make_plan(inputs(cards(1), None, regime="D")), [])
    short = shortfall([elastic, footprint("small", {0: 4 * GIB})], {0: RTX_3090})
    assert (short.last, short.bytes) == ("small", 3 * GIB)


def test_a_watched_model_takes_its_learned_peak():
    _, seen, watched = Engine(load=[GIB]).run(inputs(cards(2), 0.5))
    learned = planned_footprint(make_plan(watched), watched.history)
    assert (learned.source, learned.takes) == ("learned", {gpu.index: gpu.peak for gpu in seen.gpus})


@given(st.lists(st.dictionaries(st.integers(0, 2), st.integers(1, 9), min_size=1), min_size=1, max_size=7))
def test_the_printed_sets_are_exactly_the_largest_that_fit(sizes):
    models, capacity = [footprint(f"m{at}", takes) for at, takes in enumerate(sizes)], dict.fromkeys(range(3), 10)
    fitting = [
        {each.model for each in chosen}
        for count in range(1, len(models) + 1)
        for chosen in combinations(models, count)
        if all(sum(each.takes.get(gpu, 0) for each in chosen) <= 10 for gpu in capacity)
    ]
    largest = {frozenset(each) for each in fitting if not any(each < other for other in fitting)}
    assert set(map(frozenset, fitting_sets(models, capacity, 1000))) == largest


def test_models_are_tied_through_the_cards_that_they_share():
    models = [footprint("a", {0: 1}), footprint("b", {1: 1}), footprint("c", {2: 1}), footprint("d", {0: 1, 1: 1})]
    assert [[each.model for each in part] for part in independent_parts(models)] == [["c"], ["a", "b", "d"]]
