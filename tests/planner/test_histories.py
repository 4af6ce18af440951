"""Random histories, against an engine that shares no arithmetic with the planner.

Each history follows from its seed alone. `HISTORIES=1000 pytest tests/planner/test_histories.py` runs that many of
each kind.
"""

import os
import random
import re

import pytest

from sidecar.core.units import GIB
from tests.support.modelled_host import H100, RTX_3060, RTX_3090, Mishap, ModelledHost
from tests.support.planning import VERSIONS, said

BATCH = 20
BATCHES = range(0, int(os.environ.get("HISTORIES", 40)), BATCH)
LEAST_SLACK, LARGEST_MOVE = 256, 1024
CARDS = [[RTX_3090]] * 3 + [[H100], [RTX_3060], [RTX_3090] * 2, [RTX_3090] * 4, [RTX_3090, RTX_3060], [RTX_3060, H100]]
OTHER_FAILURES = [
    *(
        {"outcome": "failed_start", "cause": cause}
        for cause in ("memory_freed", "bad_flag", "bad_model", "port_in_use", "cuda_error", "unknown", "out_of_memory")
    ),
    {"outcome": "failed_start", "cause": "unknown", "outside_cause": "network"},
    {"outcome": "cancelled"},
    {"outcome": "cancelled", "cause": "timeout"},
    {"outcome": "crashed", "cause": "cuda_error"},
    {"outcome": "crashed", "cause": "unknown"},
]


def random_host(draw, **fixed):
    totals, regime = draw.choice(CARDS), draw.choice(list(VERSIONS))
    weights = min(totals) * draw.uniform(0.1, 0.65)
    options = {
        "totals": totals,
        "regime": regime,
        "desktop": draw.choice([0, draw.uniform(100, 1800), totals[0] * draw.uniform(0.02, 0.15)]),
        "value": draw.choice([None, 0.9, 0.95, round(draw.uniform(0.75, 0.98), 3)]),
        "mode": draw.choice(["fit", "fit", "max"]),
        "plugin": draw.random() < 0.3,
        "weights": weights,
        "activations": draw.uniform(400, 1200),
        "overhead": (300 if len(totals) == 1 or regime in "AB" else 400) + draw.choice([0, draw.uniform(0, 200)]),
        "per_token": draw.choice([1 / 32, 1 / 8, 1 / 4]),
        "own_length": 2**22,
        "load": (draw.uniform(50, 400), draw.uniform(50, 400)),
        "estimate": draw.choice(
            [None, *[(-draw.uniform(300, 600), draw.uniform(-300, 300), draw.uniform(300, 900))] * 3]
        ),
    }
    host = ModelledHost(**options | fixed | {"context": 16})
    # Most contexts nearly fill the cache, since that is where a lowering can do harm.
    cache = host.run(host.value).cache or min(totals) * 0.75 - weights
    share = draw.choice([draw.uniform(0.02, 0.6), draw.uniform(0.6, 1), draw.uniform(0.93, 1)])
    host.context = draw.choice([None, *[max(16, int(cache * share / host.per_token))] * 3])
    return host


def random_mishap(draw, host):
    """One launch that goes wrong, or that is watched wrongly."""
    free, sampled = min(host.totals) - host.desktop, draw.random() < 0.5
    size = draw.choice([draw.uniform(100, 2000), free * draw.uniform(0.05, 0.4)])
    wrong = draw.choice([{"kv_bytes": 200 * GIB}, {"kv_bytes": None, "kv_tokens": 10**9}, {"weights": 900 * GIB}])
    return draw.choice(
        [
            Mishap(at_check=size, is_sampled=sampled),
            Mishap(while_loading=size),
            Mishap(under_load=size, is_sampled=sampled),
            Mishap(under_load=free, is_sampled=sampled),
            Mishap(allocation=draw.uniform(1000, 4000)),
            Mishap(allocation=max(0, free - host.weights) * draw.uniform(0.1, 1) + 4096),
            Mishap(allocation=draw.uniform(1, 3) * max(host.totals)),
            Mishap(failure=draw.choice(OTHER_FAILURES)),
            Mishap(failure=draw.choice(OTHER_FAILURES)),
            Mishap(logged=wrong),
            Mishap(is_watched=False),
        ]
    )


def between_launches(draw, host):
    """What happens to the records, and must cost nothing."""
    if (chance := draw.random()) < 0.08:
        host.wakes(25)
    elif chance < 0.16:
        host.other_models_run(30)


def check_figures(host, plan):
    value, requested = plan.utilization.planned or 1.0, plan.utilization.requested or 1.0
    assert 0 < value <= (1 if host.mode == "max" else requested)
    for verb, before, after in re.findall(r"(Lowers|Raises) ([\d.]+) to ([\d.]+):", said(plan)):
        assert (float(after) > float(before), float(after)) == (verb == "Raises", value)
    assert not re.search(r"(?<![\w-])-\d[\d.,]* ?(?:[MG]iB|tokens)", said(plan))
    assert 0 <= plan.wanted_room.bytes <= max(card.total for card in plan.gpus)
    assert 0 <= plan.lessons.least_room <= plan.wanted_room.bytes
    for card in plan.gpus:
        assert 0 <= card.overhead.bytes < card.total
        assert card.free - card.overhead.bytes - card.strays.bytes - card.budget == card.room
    if plan.non_kv and plan.weights:
        assert 0 < plan.weights.bytes <= plan.non_kv.bytes
    if plan.kv_tokens:
        low, high = plan.kv_tokens_range
        assert 0 <= low <= plan.kv_tokens <= high
        assert plan.kv_tokens * host.per_token <= min(host.totals) - host.weights + 2048


def each_history(first, check):
    results = []
    for seed in range(first, first + BATCH):
        try:
            results.append(check(random.Random(seed)))
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
    assert any(results), "no history came to the point"


@pytest.mark.parametrize("first", BATCHES)
def test_a_start_that_serves_as_written_serves_as_planned_and_no_figure_is_impossible(first):
    def check(draw):
        host, moves, changed = random_host(draw), [], 0
        usual = host.desktop
        for _ in range(14):
            between_launches(draw, host)
            if usual and draw.random() < 0.4:
                host.move_desktop(*(usual * draw.uniform(0.6, 1.5) for _ in range(2)))
            if draw.random() < 0.3:
                run, moved = host.launch(random_mishap(draw, host)), 0
            else:
                slack = max([LEAST_SLACK, *(2 * min(each, LARGEST_MOVE) for each in moves[-4:])])
                mishap = Mishap(while_loading=draw.choice([0, 0, slack * draw.random(), slack - 32]))
                load = draw.choice([host.load, host.load, (*host.load, draw.uniform(300, 3000))])
                written, run = host.run(host.value, mishap, load), host.launch(mishap, load)
                assert run.started or not written.started, f"{host}: {said(run.plan)}"
                assert run.served or not written.served or run.value > (host.value or 0.9), f"{host}: {said(run.plan)}"
                changed += written.started and run.plan.changes.utilization is not None
                moved = mishap.while_loading if run.started else 0
            moves.append(moved)
            check_figures(host, run.plan)
        return changed

    each_history(first, check)


@pytest.mark.parametrize("first", BATCHES)
def test_after_one_event_and_five_good_launches_the_value_is_back(first):
    def check(draw):
        host = random_host(draw)
        before = host.launches(draw.randint(3, 8))
        if not all(run.served for run in before):
            return False
        plan = host.plan()
        mishap, swing = random_mishap(draw, host), 0
        if host.desktop and draw.random() < 0.15:
            mishap, swing = Mishap(), draw.uniform(200, 8000)
            host.move_desktop(host.desktop + swing, host.desktop)
        elif host.launch(mishap).served and mishap.allocation:
            return False  # a load that was really served is no odd event
        between_launches(draw, host)
        after = host.launches(5)
        # The slack that a move calls for comes before room. What then runs out again and again is no longer one event.
        spare = before[-1].cache - (host.context or 512) * host.per_token
        is_squeezed = spare < 2 * min(max(mishap.while_loading, swing), LARGEST_MOVE) + 64
        if is_squeezed and all(run.started for run in after) and not all(run.served for run in after):
            return False
        assert all(run.served for run in after), f"{host}: {[run.seen.cause for run in after]}"
        now = host.plan()
        was, value = (each.utilization.planned or 1.0 for each in (plan, now))
        has_proved_itself = is_squeezed and now.changes.utilization is None
        assert abs(value - was) <= 0.01 + 1e-9 or has_proved_itself, f"{host}: {was} became {value}: {said(now)}"
        assert now.changes.guard == plan.changes.guard
        return True

    each_history(first, check)


def can_be_cured(host, heavy):
    """Whether some value serves the load with half of the cache, the slack above the context, and 100 MiB to spare."""
    usual = host.run(host.value, load=()).cache
    runs = [host.run(steps / 1000, load=(*heavy, 100)) for steps in range(1000, 300, -2)]
    usual = usual or max((run.cache for run in runs if run.started), default=0)
    least = max(usual / 2, (host.context or 512) * host.per_token + LEAST_SLACK) + 100
    return any(run.served and run.cache >= least for run in runs)


@pytest.mark.parametrize("first", BATCHES)
def test_a_shortage_that_repeats_is_cured_and_stays_cured(first):
    def check(draw):
        host = random_host(draw)
        host.context = host.context and max(16, host.context // 2)
        heavy = tuple(draw.uniform(100, 1500) for _ in range(draw.randint(2, 4)))
        if not can_be_cured(host, heavy):
            return False
        light, runs = draw.choice([0, 0, 2, 6]), []
        for _ in range(10):
            between_launches(draw, host)
            runs.append(host.launch(load=heavy))
            host.launches(light)
            check_figures(host, runs[-1].plan)
        assert all(run.served for run in runs[7:]), f"{host} {heavy}: {[(run.value, run.seen.cause) for run in runs]}"
        return any(run.seen.cause == "out_of_memory" for run in runs)

    each_history(first, check)
