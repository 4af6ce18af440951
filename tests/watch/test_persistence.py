"""Restarts, reboots, a store that fails, and bounds."""

import gc
import os

from msgspec import structs

from sidecar.core.units import MIB
from sidecar.state.database import StateError
from sidecar.state.store import Store
from tests.support.scripted_host import ScriptedHost


class FlakyStore(Store):
    is_broken = False
    writes = 0

    def _run(self, statement, parameters, **options):
        if self.is_broken:
            raise StateError("the disk is full")
        self.writes += not statement.startswith("SELECT")
        return super()._run(statement, parameters, **options)


def test_a_restart_picks_up_launches_and_opens_no_alert_twice():
    host = ScriptedHost(2)
    launch = host.launch().contexts(strays=330).load(15_000).ready()
    host.outsider(1, 500)
    host.until("growth", 900, each=lambda: launch.grow(1))
    host.watcher.flush()
    host.monitor.flush()
    before, alerts = launch.seen, host.monitor.alerts()
    host.restart()
    host.run(1800, each=lambda: launch.grow(1))
    assert sorted(host.opened) == ["growth", "intruder", "stray_context"]
    assert [(alert.key, alert.opened) for alert in host.monitor.alerts()] == [
        (each.key, each.opened) for each in alerts
    ]
    launch.stop()
    seen = launch.seen
    assert (seen.ready_after, seen.strays, seen.watched_start) == (before.ready_after, before.strays, True)
    assert (seen.outcome, host.store.open_alerts()) == ("stopped", [])
    assert host.store.timeline(launch.id)[0].own == [0, 0]


def test_a_start_that_spans_a_restart_was_not_watched():
    host = ScriptedHost()
    launch = host.launch().contexts()
    assert launch.seen.watched_start
    host.restart()
    assert not launch.load(9000).ready().seen.watched_start


def test_a_launch_that_was_found_ready_has_no_start_time():
    host = ScriptedHost()
    launch = host.launch().fork()
    launch.hold(9000)
    host.now += 5000
    host.restart()
    seen = launch.ready().seen
    assert (seen.ready_after, seen.phases, seen.watched_start) == (0, {}, False)


def test_an_end_while_nobody_watched_is_unseen():
    host = ScriptedHost()
    launch = host.serve()
    launch.exit()
    host.store.close_launch(launch.id)
    host.restart()
    host.run(4)
    assert (launch.seen.outcome, host.opened) == ("unseen", [])


def test_a_launch_of_an_earlier_boot_is_unseen_even_if_its_pid_lives():
    host = ScriptedHost()
    launch = host.serve()
    host.system.boot_id = "second"
    host.restart()
    assert (launch.seen.outcome, host.store.open_launches()) == ("unseen", [])
    assert host.watcher.gpus()[0].holders[0].model is None


def test_a_record_that_a_wrapper_closed_is_still_finished():
    host = ScriptedHost()
    host.configure("big")
    launch = host.launch().contexts()
    launch.exit()
    host.store.close_launch(launch.id)
    host.watcher.reload()
    launch.log("OSError: [Errno 98] Address already in use")
    host.run(4)
    assert launch.seen.cause == "port_in_use"
    assert launch.seen.ended is not None


def test_what_cannot_be_written_is_written_later():
    host = ScriptedHost(store=FlakyStore(None))
    launch = host.launch()
    host.store.is_broken = True
    launch.contexts(strays=330).load(9000).ready()
    host.run(10)
    launch.stop()
    host.run(600)
    assert sum("the disk is full" in note for note in host.watcher.take_notes()) == 1
    host.store.is_broken = False
    host.run(30)
    assert (launch.seen.outcome, launch.seen.gpus[0].peak, len(launch.seen.strays)) == ("stopped", 9000 * MIB, 1)
    assert [(alert.kind, alert.closed is None) for alert in host.store.alerts_of(launch.id)] == [
        ("stray_context", False)
    ]
    assert host.store.timeline(launch.id)


def test_a_running_launch_is_put_into_a_database_that_was_replaced(tmp_path):
    host = ScriptedHost(2, store=Store(str(tmp_path / "state")))
    host.serve("old", gpus=[0])
    os.rename(tmp_path / "state", tmp_path / "aside")
    host.serve("new", mib=5000, gpus=[1])
    host.run(30)
    peaks = {record.model: [gpu.peak // MIB for gpu in record.seen.gpus] for record in host.store.open_launches()}
    assert peaks == {"old": [20_000], "new": [5000]}


def test_writes_come_only_with_a_change_and_at_a_bounded_rate():
    host = ScriptedHost(store=FlakyStore(None))
    launch = host.serve(mib=9000)
    host.run(200)
    host.store.writes = 0
    host.run(3600)
    assert host.store.writes == 0
    host.run(100, step=0.1, each=lambda: launch.grow(1))
    assert 0 < host.store.writes <= 14


def test_memory_stays_bounded_over_a_thousand_swaps_in_a_month():
    host = ScriptedHost(2)
    host.configure("a", "b", "c")

    def objects_after(swaps):
        for swap in range(swaps):
            launch = host.serve("abc"[swap % 3])
            host.run(2600, step=650)
            launch.stop()
            host.store.prune(90) if swap % 20 == 0 else None
        gc.collect()
        return len(gc.get_objects())

    early = objects_after(100)
    assert objects_after(900) - early < 900  # less than one for each swap
    assert host.changes == []


def test_a_launch_that_ended_while_no_daemon_ran_is_marked_unseen():
    host = ScriptedHost()
    watched = host.serve()
    watched.stop()
    launch = host.store.add_launch(structs.replace(watched.record, model="unwatched"))
    host.store.close_launch(launch)  # as the next wrapper does
    host.restart()
    assert [record.seen.outcome for record in host.store.launches()] == ["unseen", "stopped"]
