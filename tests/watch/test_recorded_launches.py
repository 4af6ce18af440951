"""Launches of real vLLM on a real GPU, played back."""

import pytest

from sidecar.core.units import GIB, MIB
from sidecar.diagnosis.cures import Since
from sidecar.diagnosis.ending import ending_of
from tests.support.scripted_host import replay


@pytest.mark.parametrize("name", ["clean", "graphs", "foreign-harmless", "tp2"])
def test_a_healthy_launch_raises_nothing(name):
    host, launch = replay(name)
    seen = launch.seen
    assert host.changes == []
    assert (seen.outcome, seen.cause, seen.strays) == ("stopped", None, [])
    assert seen.watched_start
    assert not seen.disturbed
    assert seen.ended is not None


def test_what_a_clean_launch_teaches():
    host, launch = replay("clean")
    seen = launch.seen
    (gpu,) = seen.gpus
    assert (gpu.at_ready, gpu.peak, gpu.overhead) == (73_640 * MIB, 78_158 * MIB, None)
    assert gpu.free_at_peak == pytest.approx(2912 * MIB, abs=MIB)
    assert (seen.kv_tokens, seen.context, seen.served) == (2_166_288, 131_072, True)
    assert (seen.weights, seen.kv_bytes) == (round(4.05 * GIB), round(66.11 * GIB))
    assert seen.ready_after == pytest.approx(67.7, abs=0.5)
    assert seen.phases["context"] == pytest.approx(52.9, abs=0.5)
    assert [member.role for member in seen.members] == ["api_server", "engine_core"]
    assert seen.holders["before_load"][0][0].bytes == 1252 * MIB
    assert seen.holders["after_kv_cache"][0][0].bytes == 73_640 * MIB
    timeline = host.store.timeline(launch.id)
    assert max(sample.own[0] for sample in timeline) == gpu.peak
    assert timeline[0].own == timeline[-1].own == [0]


def test_a_launch_without_traffic_has_not_served():
    assert not replay("foreign-harmless")[1].seen.served


@pytest.mark.parametrize("name", ["graphs", "foreign-refused", "kvbytes-refused"])
def test_the_overhead_is_what_the_engines_own_figure_leaves_unexplained(name):
    assert replay(name)[1].seen.gpus[0].overhead == pytest.approx(526 * MIB, abs=12 * MIB)


@pytest.mark.parametrize(
    ("name", "outcome", "cause"),
    [
        ("foreign-refused", "failed_start", "refused"),
        ("kvbytes-refused", "failed_start", "refused"),
        ("stray-plugin-refused", "failed_start", "refused"),
        ("kv-too-small", "failed_start", "kv_too_small"),
        ("freed-midway", "failed_start", "memory_freed"),
        ("edge", "crashed", "out_of_memory"),
        ("foreign-fitted", "crashed", "out_of_memory"),
    ],
)
def test_a_failure_is_reported_with_its_cause(name, outcome, cause):
    host, launch = replay(name)
    seen = launch.seen
    assert (seen.outcome, seen.cause) == (outcome, cause)
    assert bool(seen.failed_allocation) == (cause == "out_of_memory")
    assert host.open == ["launch_failed"]
    ending = ending_of(host.store.launch(launch.id), Since())
    assert seen.detail in ending.text
    assert ending.summary[1:] in host.monitor.alerts()[0].message
    if card := ending.shortage:
        assert card.short > 0
        held = sum(holder.bytes for holder in card.holders)
        assert held + card.own + card.free == pytest.approx(seen.gpus[0].total, abs=1024 * MIB)
        assert (held > 11_000 * MIB) == name.startswith(("foreign", "kvbytes"))
    assert bool(card) == (cause != "memory_freed")
    assert host.watcher.models()["m"].state == "failed"


@pytest.mark.parametrize("name", ["stray-plugin", "stray-plugin-refused"])
def test_a_plugins_contexts_are_strays(name):
    seen = replay(name)[1].seen
    assert [(stray.role, stray.bytes, stray.late) for stray in seen.strays] == [
        ("api_server", 588 * MIB, False),
        ("engine_core", 588 * MIB, False),
    ]
    assert seen.gpus[0].peak == (73_704 if name == "stray-plugin" else 588) * MIB
    if name == "stray-plugin-refused":
        assert seen.gpus[0].overhead == pytest.approx(600 * MIB, abs=20 * MIB)


def test_contexts_that_the_guard_released_are_no_strays():
    assert replay("stray-plugin-released")[1].seen.strays == []


@pytest.mark.parametrize("name", ["late-contexts", "freed-midway"])
def test_a_start_during_which_others_moved_is_disturbed(name):
    assert replay(name)[1].seen.disturbed


def test_the_engine_core_of_a_killed_api_server_becomes_an_orphan():
    host, launch = replay("sleep-orphan")
    alert = host.until("orphan", 10)
    assert (alert.pid, alert.bytes, alert.model) == (launch.core, 72_842 * MIB, "m")
