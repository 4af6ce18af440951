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
    assert (alone.may_overlap("a", "b"), alone.evicted("a", ["a", "b"])) == (False, {"b"})
    assert (alone.heaviest({"a": 1, "b": 2}), alone.heaviest({"a": 1, "b": 2}, "a")) == ({"b"}, set())


def test_groups():
    groups = {
        "kept": {"members": ["a"], "persistent": True},
        "small": {"members": ["b", "c"], "swap": False, "exclusive": "off"},
        "pair": {"members": ["d", "e"]},
    }
    for found in (routing(groups=groups), routing(routing={"router": {"settings": {"groups": groups}}})):
        assert found.evicted("d", "abcef") == set("bcef")
        assert found.evicted("b", "acd") == set()
        assert found.may_overlap("d", "b") and not found.may_overlap("d", "f")
        weights = {model: weight for weight, model in enumerate("abcdef", 1)}
        assert (found.heaviest(weights), found.heaviest(weights, "d")) == (set("abcf"), set("abc"))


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
    assert found.heaviest(weights) == max(in_sets, key=lambda each: sum(map(weights.get, each)))
    with_a = (each - {"a"} for each in allowed if "a" in each)
    assert found.heaviest(weights, "a") == max(with_a, key=lambda each: sum(map(weights.get, each)))
    for pair in combinations("abcdef", 2):
        assert found.may_overlap(*pair) == any(set(pair) <= each for each in allowed)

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
    assert found.may_overlap("m0", "m199") and not found.may_overlap("m0", "m1")
    assert found.evicted("m0", models[1::2]) == {"m1"}
    assert len(found.evicted("m0", models[1:])) == 100
    assert found.heaviest({model: index for index, model in enumerate(models, 1)}) == set(models[1::2])


def test_long_chain_of_sets_that_double():
    sets = {"s0": "a|b|c"} | {f"s{index + 1}": f"+s{index} & +s{index}" for index in range(3000)}
    found = routing("abc", matrix={"sets": sets})
    assert found.evicted("a", "bc") == set()
    assert found.heaviest(dict.fromkeys("abc", 1)) == set("abc")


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
