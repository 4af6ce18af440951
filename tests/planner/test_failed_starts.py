"""What a start that failed, or that worked against the estimate, says about the next plan."""

import pytest
from msgspec import structs

from sidecar.core.records import Seen
from sidecar.core.units import GIB, KIB
from sidecar.planner.plan import make_plan
from tests.support.planning import after, cards, inputs, on, said, size


def test_the_length_that_is_advised_is_no_longer_than_the_engines_own_estimate():
    """Each request has 1 GiB of state that the files do not show, so 3 GiB hold 32,768 tokens and not 43,690."""
    given = inputs(cards(1), model_size=size(18 * GIB, 72 * KIB, 131_072), max_model_len=131_072)
    facts = {"kv_bytes": 3 * GIB, "context": 131_072, "context_bytes": 9 * GIB, "fitting_context": 32_768}
    plan = make_plan(after(given, Seen(outcome="failed_start", cause="kv_too_small", **facts)))
    assert 31_000 < plan.max_context <= plan.kv_tokens <= 32_768
    assert f"--max-model-len {plan.max_context}" in said(plan)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_launch_that_has_served_will_fit_until_it_has_less_than_it_had(engine):
    given = inputs(cards(2, GIB), 0.85, engine=engine, regime=None, model_size=size(40 * GIB))
    assert make_plan(given).verdict == "will_not_fit"
    served = after(given, Seen(ready_after=9, served=True, outcome="stopped"))
    for gpus in (cards(2, GIB), cards(2)):
        plan = make_plan(on(served, gpus))
        assert (plan.verdict, plan.utilization.planned) == ("unchanged", 0.85)
        assert "not fit" not in said(plan)
    assert make_plan(on(served, cards(2, 15 * GIB))).verdict == "will_not_fit"
    smaller = structs.replace(served.launch, args=structs.replace(served.launch.args, utilization=0.2))
    assert make_plan(structs.replace(served, launch=smaller)).verdict == "will_not_fit"


@pytest.mark.parametrize(
    ("flags", "limit"),
    [("max-model-len=40000", 32_768), ("enforce-eager=true max-model-len=131072", 32_768), ("of-a-fork=1", None)],
)
def test_what_a_failed_start_showed_outlasts_an_edit_of_flags_whose_effect_is_known(flags, limit):
    given = inputs(cards(1), model_size=size(12 * GIB, 72 * KIB, 131_072), max_model_len=131_072)
    given.setup = {"flags": "max-model-len=131072"}
    facts = {"kv_bytes": 3 * GIB, "context": 131_072, "context_bytes": 9 * GIB, "fitting_context": 32_768}
    failed = after(given, Seen(outcome="failed_start", cause="kv_too_small", **facts))
    plan = make_plan(structs.replace(failed, setup={"flags": flags}))
    assert 20_000 < plan.max_context <= limit if limit else plan.max_context == make_plan(given).max_context > 100_000
