"""A launch waits for what is leaving, and takes its turn."""

import os
import signal

import pytest
from msgspec import structs

from sidecar.core.clock import uptime
from sidecar.core.readings import ProcessId
from sidecar.core.records import LaunchRecord, Seen
from sidecar.core.units import GIB, MIB
from sidecar.host.processes import identify
from sidecar.sim.host import card
from sidecar.state.store import note_key
from sidecar.survey.surveyor import Noticed
from tests.support.processes import wait_for
from tests.support.wrapped import SHORTEST_TIMEOUT, port_of, shell_words


def end_workers(engine):
    os.killpg(engine.process.pid, signal.SIGKILL)


def left_lingering(site, fraction=0.9, *options):
    """An engine whose leader has gone, and whose workers have not."""
    old = site.launch("old", site.vllm(fraction, *options), SIM_LINGER_SECONDS=300).serves()
    old.process.terminate()
    old.process.wait()
    return old


@pytest.mark.parametrize("fault", [None, "no-process-memory", "foreign-pids"])
def test_lingering_workers_are_waited_for_and_not_sized_around(site, fault):
    if fault:
        site.host.fault(fault)
    old = left_lingering(site)
    new = site.launch("new", site.vllm(0.9))
    new.says("waiting for old to let go")
    assert site.record("new").launched is None
    end_workers(old)
    assert new.fraction == 0.9


@pytest.mark.parametrize("sign", ["model", "port", "config"])
def test_a_slow_stop_is_waited_for(site, sign):
    if sign == "config":
        site.configure(models={name: {"cmd": "engine ${PORT}"} for name in ("old", "new")})
    command = site.vllm(0.9)
    old = site.launch("old", command, SIM_STOP_SECONDS=300).serves()
    old.process.terminate()
    port = port_of(command) if sign == "port" else None
    new = site.launch("old" if sign == "model" else "new", site.vllm(0.9, port=port))
    new.says("waiting for old to let go")
    end_workers(old)
    old.process.wait()
    assert new.fraction == 0.9


def test_a_model_that_may_stay_is_fitted_around_at_once(site):
    models = {name: {"cmd": "engine ${PORT}"} for name in ("old", "new")}
    site.configure(models=models, groups={"both": {"swap": False, "members": ["old", "new"]}})
    site.launch("old", site.vllm(0.3)).serves()
    new = site.launch("new", site.vllm(0.9))
    assert new.fraction < 0.7
    assert "waiting" not in new.said
    assert {(holder.kind, holder.model) for holder in site.holders("new")} == {("model", "old")}


def test_orphans_are_named_and_left_alive(make_site):
    site = make_site([card(16)] * 2)
    old = site.launch("old", site.vllm(0.8, "-tp", 2)).serves()
    old.process.kill()
    old.process.wait()
    site.store.save_seen(site.record("old").id, Seen(ready_after=1, leader_gone=uptime() - 28))
    (worker,) = site.host.gpus.holdings(0)
    new = site.launch("new", site.vllm(0.8, "-tp", 2))
    new.says(str(worker.pid))
    assert [(each.kind, each.model, each.pid) for each in site.holders("new")] == [("orphan", "old", worker.pid)]
    assert "out of time" not in new.said
    assert identify(worker.pid)


def test_with_no_daemon_an_orphan_is_timed_from_its_first_sighting(site):
    left_lingering(site, 0.3)
    first = site.launch("first", site.vllm(0.3))
    first.says("waiting for old")
    first.process.kill()
    key = note_key(site.record("old").id, "sighting")
    sighting = site.store.cached(key, Noticed)
    site.store.remember(key, structs.replace(sighting, leader_gone=sighting.leader_gone - 30))
    assert "waiting for old" not in site.launch("new", site.vllm(0.3)).serves().said
    assert {holder.kind for holder in site.holders("new")} == {"orphan"}


def test_waiting_ends_in_time_for_the_start(site):
    left_lingering(site, 0.3)
    site.configure(SHORTEST_TIMEOUT)
    new = site.launch("new", site.vllm(0.9))
    assert new.fraction < 0.7
    assert "out of time to wait for old" in new.said


def test_a_model_that_is_slow_to_start_gets_no_time_to_wait(site):
    earlier = site.launch("new", site.vllm(0.3)).serves()
    end_workers(earlier)
    site.store.save_seen(site.record("new").id, Seen(ready_after=500, ended=1, outcome="stopped"))
    wait_for(lambda: not site.host.gpus.holdings(0))
    left_lingering(site, 0.3)
    said = site.launch("new", site.vllm(0.3)).serves().said
    assert "out of time" in said
    assert "waiting for" not in said


@pytest.mark.parametrize(("waited", "timeout", "waits_again"), [(7.5, 30, False), (0.1, 30, True), (7.5, 600, True)])
def test_a_wait_that_ended_in_a_timeout_is_not_repeated(site, waited, timeout, waits_again):
    times = {"time": 1.0, "boot": "earlier", "began": 100.0, "launched": 100 + waited}
    earlier = site.store.add_launch(LaunchRecord(model="new", leader=ProcessId(1, 100.0), **times))
    site.store.save_seen(earlier, Seen(outcome="cancelled", cause="timeout", leader_gone=130.0, ended=31.0))
    site.configure(timeout)
    left_lingering(site, 0.3)
    new = site.launch("new", site.vllm(0.3))
    new.says(" for old")
    assert ("waiting for old" in new.said) == waits_again


def test_two_starts_at_once_take_turns_and_keep_their_cache(make_site):
    site = make_site([card(32)])
    fractions = {"a": 0.35, "b": 0.2}
    engines = {name: site.launch(name, site.vllm(value), SIM_STEP_SECONDS=0.2) for name, value in fractions.items()}
    for engine in engines.values():
        engine.serves()
    for name, engine in engines.items():
        answer = engine.answer()
        assert answer["gpu_memory_utilization"] == fractions[name]
        alone = fractions[name] * 32 * GIB - (1024 + 600) * MIB
        assert answer["kv_tokens"] == pytest.approx(alone / (128 * 1024), abs=32)


def test_other_cards_and_entries_with_no_gpu_are_not_held_up(make_site):
    site = make_site(2)
    left_lingering(site)
    waiting = site.launch("waiting", site.vllm(0.9))
    waiting.says("waiting for old")
    elsewhere = site.launch("elsewhere", site.vllm(0.9), CUDA_VISIBLE_DEVICES=1).serves()
    for command, env in ((["sleep", "0"], {}), (["sh", "-c", ":"], {"CUDA_VISIBLE_DEVICES": ""})):
        assert site.launch("no-gpu", command, **env).process.wait(60) == 0
    assert "waiting" not in elsewhere.said
    assert site.record("waiting").launched is None


def test_a_download_is_counted_but_not_waited_for(site):
    site.launch("download", site.vllm(0.4), SIM_STEP_SECONDS=300)
    record = site.launched("download")
    record.launched -= 58
    site.store.save_launch(record)
    new = site.launch("new", site.vllm(0.9))
    assert 0.4 < new.fraction < 0.6
    assert "out of time" not in new.said
    assert [(holder.kind, holder.model) for holder in site.holders("new")] == [("starting", "download")]


@pytest.mark.parametrize("in_script", [False, True])
def test_other_programs_wait_and_take_their_turn_unchanged(site, in_script):
    old, gate = left_lingering(site), site.folder / "loaded"
    command = site.llama_cpp(8000, gate)
    if in_script:
        site.configure(models={"gguf": {"cmd": "start", "proxy": f"http://127.0.0.1:{port_of(command)}"}})
        command = [site.script(shell_words(command))]
    gguf = site.launch("gguf", command)
    gguf.says("waiting for old")
    end_workers(old)
    assert site.launched("gguf").plan.argv == [*map(str, command)]
    wait_for(lambda: [each.bytes for each in site.host.gpus.holdings(0)] == [8000 * MIB])
    new = site.launch("new", site.vllm(0.9))
    new.says("waiting for gguf to finish starting")
    gate.touch()
    assert new.fraction < 0.67


def test_a_turn_ends_when_its_leader_dies(site):
    first = site.launch("first", site.vllm(0.9), SIM_STEP_SECONDS=300)
    site.launched("first")
    new = site.launch("new", site.vllm(0.9))
    new.says("waiting for first to finish starting")
    end_workers(first)
    assert new.fraction == 0.9


def test_the_start_waits_until_a_neighbour_has_stopped_letting_go(site):
    neighbour = site.host.hold(0, 16000)
    new = site.launch("new", site.vllm(0.2))

    def let_go_until_noticed():
        neighbour.grow(-70 if site.record("new") else 0)
        return new.said

    assert "waiting for free memory to be steady" in wait_for(let_go_until_noticed)
    neighbour.end()
    assert new.fraction == 0.2
    assert site.holders("new") == []


def test_observing_changes_nothing_and_waits_for_nothing(site):
    left_lingering(site)
    site.settings("mode: observe")
    new = site.launch("new", site.vllm(0.9))
    assert new.process.wait(60) == 1
    assert "less than desired GPU memory utilization (0.9" in new.log
    assert "waiting" not in new.said


def test_a_launch_whose_last_write_failed_does_not_keep_the_turn(site):
    site.launch("old", site.vllm(0.3)).serves()
    site.store.save_launch(structs.replace(site.record("old"), launched=None, plan=None))
    assert "waiting" not in site.launch("new", site.vllm(0.3)).serves().said
