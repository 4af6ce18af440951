import pytest

from sidecar.core.plans import Figure, GpuPlan, Plan
from sidecar.core.readings import GpuReading, GpuUse, Holder, Process, ProcessId, Reading
from sidecar.core.records import LaunchRecord, Member, Seen
from sidecar.core.units import GIB
from sidecar.occupancy.holders import find_occupancy, owner_of, with_full_budgets, without_holders

NOW = 1000.0
LEADER = ProcessId(100, 50.0)
WORKER = Process(ProcessId(101, 51.0), "worker", group=100, ancestors=(LEADER,))
ORPHAN = Process(WORKER.id, "worker", group=100, ancestors=(ProcessId(1, 0.0),))
CONTAINER = "c" * 64


def launch(holders=(), **fields):
    gpu = GpuPlan(index=0, total=24 * GIB, free=24 * GIB, budget=12 * GIB, overhead=Figure(GIB), holders=[*holders])
    plan = Plan(model="m", verdict="unchanged", gpus=[gpu])
    usual = {"id": 1, "model": "m", "time": 0, "boot": "b", "began": 50, "launched": 51, "leader": LEADER, "group": 100}
    return LaunchRecord(**usual | {"plan": plan} | fields)


def occupancy(records, used, uses=(), processes=(), *, alive=False, unified=False, foreign=False, **options):
    gpu = GpuReading(index=0, uuid="u", name="n", total=24 * GIB, free=(24 - used) * GIB, uses=[*uses], unified=unified)
    found = {each.id.pid: each for each in processes}
    reading = Reading(time=0, uptime=NOW, gpus=[gpu], processes=found, foreign_pids=foreign)
    result = find_occupancy(reading, records, alive=lambda _: alive, **options)
    assert sum(holder.bytes or 0 for holder in result.snapshot.gpus[0].holders) == used * GIB
    return result


def kinds(snapshot):
    return {holder.kind: holder.bytes // GIB for holder in snapshot.gpus[0].holders if holder.bytes}


@pytest.mark.parametrize(
    ("seen", "options", "phase", "kind"),
    [
        (Seen(), {"alive": True}, "starting", "starting"),
        (Seen(ready_after=1), {"alive": True}, "serving", "model"),
        (Seen(ready_after=1), {"alive": True, "stopping": [1]}, "leaving", "leaving"),
        (Seen(leader_gone=NOW - 29), {}, "leaving", "leaving"),
        (Seen(leader_gone=NOW - 30), {}, "orphan", "orphan"),
        (Seen(leader_gone=NOW - 99), {"falling": [1]}, "leaving", "leaving"),
        (Seen(leader_gone=NOW - 99, asleep=True), {}, "asleep", "sleeper"),
    ],
)
def test_each_phase(seen, options, phase, kind):
    result = occupancy([launch(seen=seen)], 13, [GpuUse(101, 13 * GIB)], [ORPHAN], **options)
    assert (result.tenants[0].phase, kinds(result.snapshot)) == (phase, {kind: 13})


def test_outsiders_are_told_apart_and_an_ended_launch_is_gone():
    names = {7: "Xorg", 8: "trainer", 9: "sidecar-probe"}
    uses = [GpuUse(7, GIB, graphics=True), GpuUse(8, 2 * GIB), GpuUse(9, 3 * GIB)]
    result = occupancy([launch()], 10, uses, [Process(ProcessId(pid, 60), name) for pid, name in names.items()])
    assert kinds(result.snapshot) == {"desktop": 1, "other": 2, "leaving": 3, "unattributed": 4}
    assert result.tenants[0].phase == "gone"


def test_a_worker_that_only_the_driver_still_lists_is_leaving():
    assert kinds(occupancy([launch()], 13, [GpuUse(101, 13 * GIB)]).snapshot) == {"leaving": 13}


def test_an_unreadable_process_that_was_there_before_is_not_a_leaver():
    record = launch([Holder(pid=7, name="unknown", bytes=4 * GIB)])
    assert kinds(occupancy([record], 4, [GpuUse(7, 4 * GIB)]).snapshot) == {"other": 4}


@pytest.mark.parametrize("host", ["no sizes", "foreign"])
@pytest.mark.parametrize(("alive", "kind"), [(True, "model"), (False, "leaving")])
def test_where_processes_say_nothing_a_launch_has_what_came_with_it(host, alive, kind):
    record = launch([Holder(pid=None, name="", bytes=2 * GIB, kind="unattributed")], seen=Seen(ready_after=1))
    uses, processes = ([GpuUse(101, None)], [WORKER]) if host == "no sizes" else ([GpuUse(9999, 15 * GIB)], [])
    result = occupancy([record], 15, uses, processes, alive=alive, foreign=host == "foreign")
    assert kinds(result.snapshot) == {kind: 13, "unattributed": 2}


@pytest.mark.parametrize(("ago", "kind"), [(200, "leaving"), (700, "unattributed")])
def test_unified_memory_is_given_minutes_to_come_back(ago, kind):
    assert kinds(occupancy([launch(seen=Seen(leader_gone=NOW - ago))], 13, unified=True).snapshot) == {kind: 13}


def test_the_outlook_frees_leavers_and_counts_what_starters_will_take():
    result = occupancy([launch()], 3, [GpuUse(101, 3 * GIB)], [WORKER], alive=True)
    assert with_full_budgets(result.snapshot, result.tenants).gpus[0].free == 11 * GIB
    assert without_holders(result.snapshot, lambda holder: holder.model == "m").gpus[0].free == 24 * GIB


@pytest.mark.parametrize(
    ("process", "is_owned"),
    [
        (WORKER, True),
        (ORPHAN, True),
        (Process(ProcessId(300, 60), "in a container", container=CONTAINER), True),
        (Process(ProcessId(301, 60), "child of a member", ancestors=(ProcessId(200, 55),)), True),
        (Process(ProcessId(100, 900), "has the leader's PID", group=100), False),
        (Process(ProcessId(102, 901), "its child", group=100, ancestors=(ProcessId(100, 900),)), False),
        (Process(ProcessId(200, 900), "has a member's PID"), False),
        (Process(ProcessId(90, 10), "older than the launch", group=100), False),
    ],
)
def test_whose_a_process_is(process, is_owned):
    record = launch(seen=Seen(containers=[CONTAINER], members=[Member(ProcessId(200, 55), "core")]))
    assert (owner_of(process, [record]) is record) == is_owned


def test_each_engine_of_a_script_has_its_own_workers():
    forked = ProcessId(110, 52.0)
    first, second = launch(planned_by=forked), launch(id=2, planned_by=LEADER)
    assert owner_of(Process(ProcessId(111, 53), "worker", ancestors=(forked, LEADER)), [first, second]) is first
    assert owner_of(WORKER, [first, second]) is second
