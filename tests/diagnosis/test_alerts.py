"""When each alert opens and closes, and what raises none."""

import pytest

from sidecar.core.launches import Changes
from sidecar.core.plans import CardShare, Figure, GpuPlan, Plan, Utilization
from sidecar.core.readings import Holder
from sidecar.core.units import MIB
from sidecar.engines.metrics import EngineReport
from tests.support.scripted_host import ScriptedHost


def plan(value, *, corrected=True, room=0, wanted=None):
    return Plan(
        model="big",
        verdict="corrected" if corrected else "unchanged",
        changes=Changes(utilization=value if corrected else None),
        utilization=Utilization(requested=0.9, planned=value),
        gpus=[GpuPlan(index=0, total=24_000 * MIB, free=24_000 * MIB, room=room * MIB)],
        limiting_gpu=0,
        wanted_room=wanted and Figure(wanted * MIB, "learned"),
    )


def sleep(launch, mib):
    launch.hold(mib)
    launch.host.watcher.engine_report(launch.id, EngineReport(asleep=True))
    launch.host.run(20)


def test_workers_of_a_killed_api_server_are_named_as_orphans_and_left_alone():
    host = ScriptedHost(2, total=16_000)
    launch = host.serve(mib=13_000)
    host.end(launch.api)
    alert = host.until("orphan", 40)
    assert (alert.model, alert.bytes) == ("big", 26_000 * MIB)
    assert all(f"(pid {pid}) 12.70 GiB on GPU{gpu}" in alert.message for gpu, pid in enumerate(launch.ranks))
    assert host.watcher.models()["big"].state == "orphaned"
    assert host.watcher.gpus()[0].shares[0].kind == "orphan"
    host.run(120)
    assert host.system.signals == []
    host.end(launch.ranks[0])
    host.run(20)
    assert launch.seen.ended is None
    launch.exit()
    host.tick()
    assert (host.opened, host.open) == (["orphan"], [])
    assert launch.seen.ended is not None


def test_end_orphans_ends_only_what_is_surely_the_launchs():
    host = ScriptedHost(2, end_orphans=True)
    launch = host.serve(mib=9000)
    by_group_alone = host.spawn("python", launch.api)
    host.outsider(0, 500)
    host.end(launch.api)
    host.held[0, by_group_alone] = 300
    host.run(28)
    assert host.system.signals == []
    host.run(60)
    assert host.system.signals == [(pid, name) for name in ("SIGTERM", "SIGKILL") for pid in launch.ranks]


@pytest.mark.parametrize("kind", ["sleeper", "unwrapped", "woken"])
def test_end_orphans_spares(kind):
    host = ScriptedHost(end_orphans=True)
    launch = host.serve(wrapped=kind != "unwrapped", wakes=kind == "woken")
    if kind == "sleeper":
        sleep(launch, 1000)
    host.end(launch.api)
    host.run(120)
    assert host.system.signals == []


def test_a_sleeper_that_keeps_more_than_before_is_flagged_and_is_no_orphan():
    host = ScriptedHost(4)
    before = host.serve()
    sleep(before, 1140)
    before.stop()
    assert [gpu.asleep for gpu in before.seen.gpus] == [1140 * MIB] * 4
    upgraded = host.serve()
    sleep(upgraded, 16_000)
    (alert,) = host.monitor.alerts()
    assert (alert.kind, alert.bytes) == ("sleep_residue", 16_000 * MIB)
    assert "1.11 GiB" in alert.message
    assert host.watcher.gpus()[0].holders[0].kind == "sleeper"
    upgraded.load(20_000)
    assert (host.opened, host.open) == (["sleep_residue"], [])


def test_an_engine_that_outlives_its_command_sleeps_and_wakes_with_no_alert():
    host = ScriptedHost()
    host.configure("big")
    launch = host.launch(wakes=True, url="http://127.0.0.1:8000")
    server = host.spawn("vllm", launch.api)
    launch.core = host.spawn("VLLM::EngineCore", server)
    launch.ranks = [launch.core]
    command = launch.contexts().load(20_000).ready()
    for _ in range(3):
        host.show(big="stopping")
        launch.hold(1000)
        host.end(command.api)
        host.show(big="stopped")
        host.run(600)
        assert (host.watcher.models()["big"].state, launch.seen.outcome) == ("asleep", None)
        command = host.launch(wakes=True, url="http://127.0.0.1:8000")
        launch.load(20_000)
        command.ready()
        host.run(600)
        assert host.watcher.models()["big"].state == "ready"
    assert host.changes == []


@pytest.mark.parametrize("total", [24_564, 24_200])
def test_a_clean_start_that_leaves_no_room_for_load_is_warned_of(total):
    host = ScriptedHost(4, total=total)
    host.configure("big")
    launch = host.serve(mib=23_859, plan=plan(0.9, corrected=False))
    host.watcher.engine_report(launch.id, EngineReport(requests=1))
    assert host.until("low_headroom", 10).bytes == (total - 23_859) * MIB
    launch.grow(300)
    host.tick()
    launch.log("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 512.00 MiB.")
    launch.exit()
    host.run(4)
    assert (launch.seen.outcome, launch.seen.gpus[0].peak) == ("crashed", 24_159 * MIB)
    assert (host.opened, host.open) == (["low_headroom", "launch_failed"], ["launch_failed"])


@pytest.mark.parametrize("known_from", ["plan", "history"])
def test_a_launch_fitted_to_its_known_peak_has_enough_headroom(known_from):
    host = ScriptedHost()
    if known_from == "history":
        earlier = host.serve(mib=23_244)
        earlier.load(23_744).stop()
        host.changes.clear()
    launch = host.serve(mib=23_244, plan=plan(0.96, room=756, wanted=756 if known_from == "plan" else None))
    host.run(60)
    launch.grow(500)
    host.run(60)
    assert host.changes == []
    launch.grow(200)
    host.until("low_headroom", 10)


def test_a_first_correction_has_enough_headroom_for_its_warm_up():
    host = ScriptedHost()
    launch = host.serve(mib=24_000 - 1024, plan=plan(0.94, room=1024))
    launch.grow(500)
    host.run(60)
    assert host.changes == []


@pytest.mark.parametrize("name", ["VLLM::Worker_DP{}", "VLLM::EngineCore_DP{}"])
def test_a_late_stray_is_reported_once_and_put_on_record(name):
    host = ScriptedHost(2)
    launch = host.serve(names=[name.format(rank) for rank in range(2)])
    host.run(600)
    host.held[0, launch.ranks[1]] = 800
    host.tick()
    assert [(each.gpu, each.bytes, each.late) for each in launch.seen.strays] == [(0, 800 * MIB, True)]
    alert = host.until("stray_context", 10)
    assert (alert.pid, alert.gpu, alert.bytes) == (launch.ranks[1], 0, 800 * MIB)
    host.run(1800)
    launch.stop()
    assert (host.opened, host.open) == (["stray_context"], [])
    assert launch.seen.gpus[0].peak == 20_000 * MIB


def test_a_rank_that_drifts_from_the_others_is_named():
    host = ScriptedHost(4)
    launch = host.serve()
    launch.grow(900)
    host.run(60)
    launch.grow(700, rank=2)
    alert = host.until("imbalance", 30)
    assert (alert.gpu, alert.pid, alert.bytes) == (2, launch.ranks[2], 700 * MIB)
    launch.grow(-700, rank=2)
    host.tick()
    assert (host.opened, host.open) == (["imbalance"], [])


def test_a_new_outsider_is_reported_within_ten_seconds():
    host = ScriptedHost(2)
    host.outsider(0, 900, "Xorg", graphics=True)
    host.serve(gpus=[0])
    host.outsider(1, 5000)
    host.outsider(0, 500, "sidecar-probe")
    host.run(60)
    assert host.changes == []
    pid = host.outsider(0, 1500, "train\x1b[2J")
    alert = host.until("intruder", 10)
    assert (alert.model, alert.gpu, alert.pid, alert.bytes) == ("big", 0, pid, 1500 * MIB)
    assert alert.message.isprintable()
    host.end(pid)
    host.tick()
    assert [alert.closed is None for alert in host.changes] == [True, False]


def test_a_model_beside_another_raises_nothing():
    host = ScriptedHost()
    first = host.serve(mib=11_000)
    host.run(60)
    second = host.serve("small", mib=11_500)
    first.grow(500)
    second.grow(500)
    host.run(1800)
    assert host.changes == []


def test_swaps_with_lingering_workers_slow_stops_and_reloads_raise_nothing():
    host = ScriptedHost(2)
    host.configure("a", "b", "c")
    launches = []
    for model in "abc" * 4:
        launches.append(launch := host.serve(model, mib=21_000))
        launch.grow(500)
        host.run(20)
        host.show(**{model: "stopped" if model == "c" else "stopping"})
        if model == "a":
            host.end(launch.api)
        host.run(14 if model == "a" else 50 if model == "b" else 2)
        launch.exit()
    host.run(20)
    assert host.changes == []
    assert {launch.seen.outcome for launch in launches} == {"stopped"}


def test_a_correction_that_did_not_arrive_is_degraded():
    host = ScriptedHost()
    launch = host.serve(plan=plan(0.811))
    host.watcher.engine_report(launch.id, EngineReport(utilization=0.811))
    host.tick()
    assert host.changes == []
    host.watcher.engine_report(launch.id, EngineReport(utilization=0.9))
    assert "0.811" in host.until("degraded", 2).message


def test_a_model_that_a_reload_would_give_more_is_degraded():
    host = ScriptedHost()
    host.configure("big")
    launch = host.launch(plan=plan(0.7))
    launch.log("Available KV cache memory: 4.69 GiB", "GPU KV cache size: 10,000 tokens")
    launch.contexts().load(17_000).ready()
    asked = []
    host.run(130, each=lambda: asked.extend(host.requests.plans))
    assert len(asked) == 2
    host.watcher.fresh_plan(launch.id, plan(0.705))
    host.tick()
    assert host.changes == []
    host.watcher.fresh_plan(launch.id, plan(0.9))
    assert "100% more KV cache" in host.until("degraded", 2).message
    launch.stop()
    assert (host.opened, host.open) == (["degraded"], [])


@pytest.mark.parametrize(
    ("beside", "desktop", "opened"), [(["small"], 1500, []), (["small"], 0, ["degraded"]), ([], 1500, ["degraded"])]
)
def test_a_share_that_grew_only_by_learning_raises_no_alert(beside, desktop, opened):
    def shared(value, beside, desktop):
        made = plan(value)
        made.shares = [CardShare(gpu=0, bytes=int(value * 24_000 * MIB), beside=beside)] if beside else []
        made.gpus[0].holders = [Holder(pid=7, name="Xorg", kind="desktop", bytes=desktop * MIB)]
        return made

    host = ScriptedHost()
    host.configure("big")
    launch = host.launch(plan=shared(0.7, ["small"], 1500))
    launch.log("Available KV cache memory: 4.69 GiB", "GPU KV cache size: 10,000 tokens")
    launch.contexts().load(17_000).ready()
    host.run(70)
    host.watcher.fresh_plan(launch.id, shared(0.74, beside, desktop))
    host.run(4)
    assert host.opened == opened


def test_repeated_failures_are_one_alert_that_closes_when_the_model_serves():
    host = ScriptedHost()
    host.configure("big")
    for _ in range(3):
        launch = host.launch().contexts()
        launch.log("OSError: [Errno 98] Address already in use")
        launch.exit()
        host.run(30)
    host.restart()
    alert = host.monitor.alerts()[0]
    assert (alert.launch, alert.count, alert.gpu) == (launch.id, 3, None)
    assert alert.repeated == pytest.approx(launch.record.time, abs=3)
    assert alert.repeated > alert.opened + 50
    assert host.store.alerts_of(launch.id)[0].count == 3
    host.serve()
    assert (host.opened, host.open) == (["launch_failed"], [])


def test_a_lost_gpu_names_its_model_and_leaves_its_other_alerts_open():
    host = ScriptedHost(2)
    host.serve()
    host.outsider(1, 500)
    host.until("intruder", 10)
    host.lost = {1}
    alert = host.until("gpu_lost", 2)
    assert (alert.gpu, alert.model) == (1, "big")
    host.lost = set()
    host.tick()
    assert (host.opened, host.open) == (["intruder", "gpu_lost"], ["intruder"])


def test_a_driver_that_stops_answering_is_reported_and_changes_nothing_else():
    host = ScriptedHost()
    launch = host.serve()
    host.error = "Driver/library version mismatch"
    host.run(4)
    assert host.changes == []
    host.until("gpu_lost", 12)
    host.error = None
    host.tick()
    assert (host.opened, host.open, launch.seen.outcome) == (["gpu_lost"], [], None)


def test_a_broken_config_is_open_until_it_is_sound():
    host = ScriptedHost()
    for error in ("line 3: a tab", "line 4: token: opensesame"):
        host.monitor.config_errors.report("config.yaml", error)
        host.tick()
    assert host.monitor.alerts()[0].message == "config.yaml: line 4: token: ***"
    host.monitor.config_errors.report("config.yaml", None)
    host.tick()
    assert (host.opened, host.open) == (["config_invalid"], [])


def test_an_engine_that_sized_itself_beside_a_tenant_is_degraded_once_that_has_gone():
    def self_sized(tokens, source="learned"):
        sized = plan(None, corrected=False)
        sized.regime, sized.kv_tokens, sized.non_kv = "D", tokens, Figure(9000 * MIB, source)
        return sized

    host = ScriptedHost()
    host.configure("big")
    launch = host.launch(plan=self_sized(168_176))
    launch.log("GPU KV cache size: 168,176 tokens")
    launch.contexts().load(17_000).ready()
    asked = []
    host.run(70, each=lambda: asked.extend(host.requests.plans))
    assert asked
    for same in (self_sized(170_000), self_sized(217_328, "estimated")):
        host.watcher.fresh_plan(launch.id, same)
        host.tick()
    assert host.changes == []
    host.watcher.fresh_plan(launch.id, self_sized(217_328))
    assert "about 217,328 tokens instead of 168,176" in host.until("degraded", 2).message


def test_a_wake_that_failed_calls_for_a_restart():
    host = ScriptedHost()
    host.configure("big")
    launch = host.serve()
    launch.log("Warning: wake up failed (but continuing): /wake_up returned unexpected status 500: 500 Server Error")
    alert = host.until("degraded", 2)
    assert "failed to wake" in alert.message
    assert alert.cure.startswith("Stop the engine itself")
    launch.stop()
    assert host.open == []
