import json
from itertools import combinations, product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidecar.core.errors import InputError
from tests.support.configs import load


def routing(models="abcdef", **keys):
    return load(json.dumps({"models": dict.fromkeys(models), **keys})).routing


def test_by_default_one_model_runs():
    alone = routing("ab")
    assert ("b" in alone.overlapping("a"), alone.evicted("a", ["a", "b"])) == (False, {"b"})
    assert alone.heaviest({"a": 1, "b": 2}) == {"a": {"a"}, "b": {"b"}}


def test_groups():
    groups = {
        "kept": {"members": ["a"], "persistent": True},
        "small": {"members": ["b", "c"], "swap": False, "exclusive": "off"},
        "pair": {"members": ["d", "e"]},
    }
    for found in (routing(groups=groups), routing(routing={"router": {"settings": {"groups": groups}}})):
        assert found.evicted("d", "abcef") == set("bcef")
        assert found.evicted("b", "acd") == set()
        assert "b" in found.overlapping("d") and "f" not in found.overlapping("d")
        weights = {model: weight for weight, model in enumerate("abcdef", 1)}
        assert (found.heaviest(weights)["a"], found.heaviest(weights)["d"]) == (set("abcf"), set("abcd"))


def spelt(combinations):
    return sorted("".join(sorted(each)) for each in combinations)


def test_a_model_that_merely_may_overlap_is_a_companion_once_they_have_met_or_if_it_is_preloaded():
    groups = {"kept": {"members": ["a"], "persistent": True}, "side": {"members": ["b"], "exclusive": False}}
    found, met = routing("abcd", groups=groups), [frozenset("bc")]
    assert (found.companions("b"), found.companions("b", met), found.companions("a")) == ({"a"}, set("ac"), set("bcd"))
    assert spelt(found.combinations("abcd", [], 9)) == ["ab", "ac", "ad"]
    assert spelt(found.combinations("abcd", met, 9)) == ["abc", "ad"]
    assert found.combinations("abcd", [], 2) is None
    preloaded = routing("abcd", groups=groups, hooks={"on_startup": {"preload": ["b"]}})
    assert spelt(preloaded.combinations("abcd", [], 9)) == ["abc", "abd"]


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 3)), min_size=6, max_size=6))
def test_capacity_combinations_are_the_largest_sets_that_fit_the_pools(amounts):
    declared = dict(zip("abcdef", amounts, strict=True))
    models = {model: {"cmd": "run ${PORT}", "capacities": {"x": x, "y": y}} for model, (x, y) in declared.items()}
    router = {"use": "capacity", "settings": {"capacity": {"pools": {"x": 12, "y": 4}}}}
    found = load(json.dumps({"models": models, "routing": {"router": router}})).routing
    sets = (frozenset(chosen) for count in range(6) for chosen in combinations("abcdef", count + 1))
    fitting = [s for s in sets if sum(declared[m][0] for m in s) <= 12 and sum(declared[m][1] for m in s) <= 4]
    assert spelt(found.combinations("abcdef", [], 99)) == spelt(s for s in fitting if not any(s < t for t in fitting))
    assert all(chosen in fitting for chosen in found.heaviest(dict.fromkeys("abcdef", 1)).values())


def joined(parts, together):
    texts, choices = zip(*parts, strict=True)
    if together:
        return f"({' & '.join(texts)})", {frozenset().union(*picked) for picked in product(*choices)}
    return f"({'|'.join(texts)})", set().union(*choices)


EXPRESSIONS = st.recursive(
    st.sampled_from("abcdef").map(lambda name: (name, {frozenset(name)})),
    lambda inner: st.builds(joined, st.lists(inner, min_size=2, max_size=3), st.booleans()),
    max_leaves=10,
)


@given(st.lists(EXPRESSIONS, min_size=1, max_size=3), st.sets(st.sampled_from("bcdef")))
def test_matrix_agrees_with_multiplying_it_out(sets, running):
    found = routing(matrix={"sets": {f"s{n}": text for n, (text, _) in enumerate(sets)}, "evict_costs": {"b": 3}})
    allowed = set().union(*(choices for _, choices in sets), map(frozenset, "abcdef"))
    weights = {model: 2**power for power, model in enumerate("fbdace")}
    in_sets = set().union(*(choices for _, choices in sets))
    alone = {frozenset(model) for model in "abcdef" if not any(model in each for each in in_sets)}
    assert set(found.combinations("abcdef", [], 999)) == in_sets | alone
    heaviest, text = found.heaviest(weights)["a"], "".join(text for text, _ in sets)
    assert heaviest in allowed and "a" in heaviest
    if all(text.count(model) <= 1 for model in weights):
        assert heaviest == max((each for each in allowed if "a" in each), key=lambda s: sum(map(weights.get, s)))
    for pair in combinations("abcdef", 2):
        assert (pair[1] in found.overlapping(pair[0])) == any(set(pair) <= each for each in allowed)

    def cost(models):
        return len(models) + 2 * ("b" in models)

    evicted = found.evicted("a", running)
    assert any((running - evicted) | {"a"} <= each for each in allowed)
    assert cost(evicted) == min(cost(running - each) for each in allowed if "a" in each)


def test_ties_go_to_the_set_whose_name_sorts_first():
    assert routing(matrix={"sets": {"s10": "a & b", "s2": "a & c"}}).evicted("a", "bc") == {"b"}


def test_astronomically_many_combinations():
    models = [f"m{index}" for index in range(200)]
    sets = {"s": " & ".join(f"({left}|{right})" for left, right in zip(models[::2], models[1::2], strict=True))}
    found = routing(models, matrix={"sets": sets})
    assert "m199" in found.overlapping("m0") and "m1" not in found.overlapping("m0")
    assert found.evicted("m0", models[1::2]) == {"m1"}
    assert len(found.evicted("m0", models[1:])) == 100
    assert found.heaviest({model: index for index, model in enumerate(models, 1)})["m0"] == {"m0", *models[3::2]}
    assert found.combinations(models, [], 2000) is None


def test_long_chain_of_sets_that_double():
    sets = {"s0": "a|b|c"} | {f"s{index + 1}": f"+s{index} & +s{index}" for index in range(3000)}
    found = routing("abc", matrix={"sets": sets})
    assert found.evicted("a", "bc") == set()
    assert set("abc") in found.combinations("abc", [], 99)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"matrix": {"sets": {"x": "+y", "y": "+x"}}}, "in a circle"),
        ({"matrix": {"sets": {"x": "+y"}}}, "unknown set 'y'"),
        ({"matrix": {"sets": {"x": "(a & b"}}}, "closing parenthesis"),
        ({"matrix": {"sets": {"x": "a/b"}}}, "needs a var"),
        ({"matrix": {"sets": {"x": "a"}, "vars": {"v_": "a"}}}, "needs a name"),
        ({"matrix": {"sets": {"x": "a"}, "evict_costs": {"a": 0}}}, "1 or more"),
        ({"matrix": {}}, "at least one"),
        ({"groups": {"g": {"members": ["a"]}, "h": {"members": ["a"]}}}, "listed twice"),
        ({"groups": {"g": {}}, "routing": {"router": {"use": "group"}}}, "cannot be used beside"),
        ({"routing": {"router": {"use": "matrix"}}}, "is not set"),
    ],
)
def test_errors(keys, cause):
    with pytest.raises(InputError, match=cause):
        routing(**keys)
