"""The guard, NCCL settings, and taking a change back."""

from unittest.mock import ANY

import pytest
from msgspec import structs

from sidecar.core.launches import Changes
from sidecar.core.probes import ProbeResult, Trial, Tuning
from sidecar.core.records import Seen
from sidecar.core.units import GIB, MIB
from sidecar.planner.plan import make_plan
from tests.support.planning import after, cards, codes, inputs, probed, said

PLUGIN = {"genesis_v7": "7.63"}
WORKED = Seen(ready_after=20, served=True, outcome="stopped")
BROKE = Seen(outcome="failed_start", cause="cuda_error")
CRASHED = Seen(ready_after=20, outcome="crashed", cause="cuda_error")


def guards(*ends, given=None):
    """The guard's level in each launch, and in the one after the last."""
    given, levels = given or inputs(cards(2), plugins=PLUGIN), []
    for seen in ends:
        levels.append(make_plan(given).changes.guard)
        given = after(given, seen)
    return [*levels, make_plan(given).changes.guard], given


@pytest.mark.parametrize(
    ("options", "level"),
    [
        ({}, "off"),
        ({"plugins": PLUGIN}, "pin"),
        ({"plugins": PLUGIN, "guard": "off"}, "off"),
        ({"plugins": PLUGIN, "uses": [0]}, "off"),
        ({"plugins": PLUGIN, "uses": [0], "executor": "mp"}, "pin"),
        ({"guard": "full", "uses": [0]}, "full"),
        ({"guard": "pin"}, "pin"),
        ({"guard": "full"}, "full"),
        ({"guard": "full", "kv_connector": True}, "pin"),
        ({"guard": "full", "executor": "external_launcher"}, "off"),
        ({"plugins": PLUGIN, "tp": 1, "dp": 2}, "off"),
        ({"plugins": PLUGIN, "takes_guard": False}, "off"),
        ({"plugins": PLUGIN, "guard_obstacle": "the folder is read-only"}, "off"),
    ],
)
def test_when_the_guard_applies(options, level):
    assert make_plan(inputs(cards(2), **options)).changes == Changes(guard=level, rescue=ANY)


@pytest.mark.parametrize(
    "seen",
    [
        *(
            Seen(outcome="failed_start", cause=cause)
            for cause in ("bad_flag", "bad_model", "port_in_use", "timeout", "memory_freed")
        ),
        Seen(outcome="cancelled"),
        Seen(outcome="unseen"),
        Seen(),
    ],
)
def test_a_failure_with_another_cause_does_not_cost_the_guard(seen):
    assert guards(seen, seen)[0] == ["pin"] * 3


@pytest.mark.parametrize("failure", [BROKE, CRASHED, Seen(outcome="failed_start", cause="unknown")])
def test_a_guard_that_does_harm_is_withdrawn_until_the_installation_changes(failure):
    levels, given = guards(failure, WORKED, failure, *[WORKED] * 40)
    assert levels == ["pin", "off", "pin", *["off"] * 41]
    assert "The guard stays off" in said(make_plan(given))
    assert make_plan(structs.replace(given, setup=given.setup | {"flags": "other"})).changes.guard == "off"
    assert make_plan(structs.replace(given, setup=given.setup | {"engine": "newer"})).changes.guard == "pin"


def test_a_guard_is_cleared_if_the_launch_fails_alike_without_it():
    assert guards(BROKE, BROKE, BROKE, WORKED, BROKE)[0] == ["pin", "off", "pin", "pin", "pin", "off"]


def test_a_trial_that_shows_nothing_is_repeated():
    assert guards(BROKE, Seen(outcome="cancelled"), BROKE)[0] == ["pin", "off", "off", "pin"]


def test_a_failure_that_the_user_has_since_edited_is_not_blamed_on_the_guard():
    _, given = guards(BROKE)
    assert guards(WORKED, given=structs.replace(given, setup=given.setup | {"flags": "fixed"}))[0] == ["pin", "pin"]


def test_a_raised_value_is_withdrawn_like_any_other_change():
    given = after(inputs(cards(1), 0.5, mode="max"), BROKE)
    assert (make_plan(given).changes, make_plan(given).omitted) == (Changes(), ["raise"])


def tuned(*trials):
    result = ProbeResult(time=0)
    return Tuning(
        time=0,
        baseline=result,
        trials=[Trial(env=env, result=result, saved=mib * MIB, helps=helps) for env, mib, helps in trials],
    )


TUNING = tuned(
    ({"NCCL_BUFFSIZE": "2097152"}, 96, True),
    ({"NCCL_NVLS_ENABLE": "0"}, 480, True),
    ({"NCCL_MAX_NCHANNELS": "2"}, 900, False),
)


def test_only_a_launch_that_is_short_of_room_gets_a_tuned_setting():
    assert make_plan(inputs(cards(2), tuning=TUNING)).changes == Changes()
    probe = probed(cards(2), 300 * MIB, 1000 * MIB)
    plain, helped = (make_plan(inputs(cards(2, 3 * GIB), probe=probe, tuning=each)) for each in (None, TUNING))
    assert helped.changes.env == {"NCCL_NVLS_ENABLE": "0"}
    assert helped.gpus[0].available - plain.gpus[0].available == 480 * MIB


def test_a_variable_that_the_user_set_is_advised_on_and_never_replaced():
    plan = make_plan(inputs(cards(2, 3 * GIB), tuning=TUNING, env={"NCCL_NVLS_ENABLE": "1"}))
    assert plan.changes.env == {"NCCL_BUFFSIZE": "2097152"}
    assert "Consider NCCL_NVLS_ENABLE=0" in said(plan)


def test_broken_p2p_is_turned_off_unless_the_user_chose():
    probe = structs.replace(probed(cards(2), 300 * MIB), p2p_broken=True)
    assert make_plan(inputs(cards(2), probe=probe)).changes == Changes(env={"NCCL_P2P_DISABLE": "1"})
    assert make_plan(inputs(cards(2), probe=probe, env={"NCCL_P2P_DISABLE": "0"})).changes == Changes()


def test_settings_that_do_nothing_are_pointed_out():
    assert "does_nothing" in codes(make_plan(inputs(cards(2), env={"CUDA_DEVICE_MAX_CONNECTIONS": "8"})))


@pytest.mark.parametrize(("reads_it", "regime"), [(True, "B"), (False, "C2")])
def test_the_early_snapshot_counts_only_where_it_is_read(reads_it, regime):
    given = inputs(cards(2), env={"VLLM_INIT_SNAPSHOT_BEFORE_NCCL": "1"})
    given.launch.installation.reads_early_snapshot = reads_it
    assert make_plan(given).regime == regime
