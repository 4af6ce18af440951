"""The daemon stays up, says what is wrong, and recovers by itself."""

import asyncio
import os
import resource
import shutil
import signal
import socket
import sqlite3
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest

from sidecar.core.clock import boot_id, uptime
from sidecar.core.readings import ProcessId
from sidecar.core.records import LaunchRecord, Seen
from sidecar.daemon import sampling
from sidecar.daemon.shared import Counters
from sidecar.daemon.state_folder import PRUNE_WAKEUPS
from sidecar.daemon.tasks import Backoff
from sidecar.host import processes
from sidecar.state.signals import wake_daemon
from sidecar.state.store import MOST_LAUNCHES_OF_A_MODEL, Store
from tests.support.http import request
from tests.support.processes import SIDECAR, run_sidecar


def until_sampling(daemon):
    def works():
        status = daemon.status()
        return not (status["error"] or status["stale"]) and [gpu["error"] for gpu in status["gpus"]] == [None, None]

    daemon.until(works, "sampling to work")


def until_state_alert(daemon, text):
    alerts = daemon.until(lambda: [each for each in daemon.alerts("config_invalid") if text in each["message"]], text)
    assert not any("save it" in alert["cure"] for alert in alerts)
    assert len(daemon.status()["gpus"]) == 2


def children_of(pid):
    found = map(processes.read_process, processes.all_pids())
    return [each.id for each in found if each and each.ancestors and each.ancestors[0].pid == pid]


def old_record(**changes):
    return LaunchRecord(**{"model": "m", "time": 1.0, "boot": "earlier", "began": 1.0, "launched": 2.0, **changes})


@pytest.mark.parametrize("fault", ["no-driver", "mismatch"])
def test_without_a_driver_it_says_so_and_finds_one_that_comes(site, fault):
    site.host.fault(fault)
    daemon = site.serve()
    assert daemon.status()["error"] and daemon.status()["gpus"] == []
    assert request(f"{daemon.url}/healthz")[0] == 200
    daemon.until(lambda: daemon.metric("sidecar_sampler_restarts_total") >= 1, "a new sampler")
    site.host.fault(fault, False)
    until_sampling(daemon)


def test_a_crashing_nvml_and_a_lost_gpu(site):
    daemon = site.serve()
    site.host.fault("crash")
    daemon.until(lambda: "crashed" in (daemon.status()["error"] or ""), "the crash to show")
    site.host.fault("crash", False)
    until_sampling(daemon)
    site.host.fault("lost-1")
    (alert,) = daemon.until(lambda: daemon.alerts("gpu_lost"), "the alert")
    assert alert["gpu"] == 1
    site.host.fault("lost-1", False)
    daemon.until(lambda: not daemon.alerts(), "the alert to close")


def test_a_hung_nvml_blocks_no_request_and_fails_the_health_check(site):
    daemon = site.serve()
    site.host.fault("hang")
    site.add_model("m")
    daemon.until(lambda: request(f"{daemon.url}/healthz")[0] == 503, "the health check to fail")
    status = daemon.status()
    assert status["stale"] and status["sample_age"] >= 10
    assert (len(status["gpus"]), list(status["models"])) == (2, ["m"])
    daemon.until(lambda: "did not answer" in (daemon.status()["error"] or ""), "the cause")
    site.host.fault("hang", False)
    until_sampling(daemon)
    assert len(children_of(daemon.process.pid)) == 1


def test_it_starts_and_stops_while_nvml_hangs_on_load(site):
    site.host.fault("hang-on-load")
    site.add_model("m")
    daemon = site.serve(sampled=False)
    daemon.until(lambda: daemon.status()["models"], "the models")
    assert daemon.status()["sample_age"] is None
    assert request(f"{daemon.url}/plan/m")[0] == 503
    (child,) = children_of(daemon.process.pid)
    daemon.process.terminate()
    assert daemon.process.wait(30) == 0
    assert not processes.is_alive(child)


def test_children_that_outlive_sigkill_are_bounded(monkeypatch):
    """No test can make a process that is stuck in a driver, so these are stand-ins."""
    children = []
    silent, _other_end = socket.socketpair()

    class StuckChild:
        def __init__(self):
            self.answers, self.process = silent, SimpleNamespace(poll=lambda: None)
            self.send = self.close = lambda *_, **__: None
            children.append(self)

    async def read(sampler):
        for _ in range(10):
            assert await sampler.read() is None

    monkeypatch.setattr(sampling, "NvmlChild", StuckChild)
    monkeypatch.setattr(sampling, "FIRST_ANSWER_SECONDS", 0.01)
    monkeypatch.setattr(Backoff, "next", lambda self: 0)
    sampler = sampling.Sampler(Counters())
    asyncio.run(read(sampler))
    assert len(children) == sampling.MOST_STUCK
    children[0].process.poll = lambda: -signal.SIGKILL
    asyncio.run(read(sampler))
    assert len(children) == sampling.MOST_STUCK + 1


def test_one_daemon_for_each_state_folder(site):
    daemon = site.serve()
    second = run_sidecar("serve", "--listen", "127.0.0.1:0", env=site.host.env)
    assert (second.returncode, "another `sidecar serve`" in second.stderr) == (2, True), second.stderr
    assert wake_daemon(str(site.state))
    until_sampling(daemon)


def test_a_removed_state_folder_is_made_again(site):
    daemon = site.serve()
    site.state.rename(site.state.with_name("removed"))
    daemon.until(lambda: wake_daemon(str(site.state)), "a new bell")


def test_a_read_only_state(site):
    # Root may write anywhere until it gives that right up.
    humble = ["setpriv", "--bounding-set", "-dac_override"] if os.geteuid() == 0 else []
    if humble and not shutil.which("setpriv"):
        pytest.skip("as root, needs setpriv")
    site.state.mkdir(0o500)
    daemon = site.serve(command=[*humble, *SIDECAR])
    until_state_alert(daemon, "state.db")
    assert request(f"{daemon.url}/launches")[0] == 503
    site.state.chmod(0o700)
    daemon.until(lambda: not daemon.alerts() and wake_daemon(str(site.state)), "the state to work")


def test_a_full_disk(site):
    daemon = site.serve()
    limits = resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (0, limits[1]))
    wake_daemon(str(site.state))
    until_state_alert(daemon, str(site.state))
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, limits)
    daemon.until(lambda: not daemon.alerts(), "the state to work")


def test_a_corrupt_database_is_set_aside(site):
    site.state.mkdir()
    (site.state / "state.db").write_bytes(b"rubbish" * 1000)
    daemon = site.serve()
    assert daemon.get("/launches") == {"launches": []}
    (kept,) = site.state.glob("state.db.corrupt-*")
    assert kept.read_bytes() == b"rubbish" * 1000
    daemon.until(lambda: str(kept) in daemon.output(), "the log to say so")


def test_a_database_of_a_newer_release_is_left_alone(site):
    site.state.mkdir()
    with closing(sqlite3.connect(site.state / "state.db")) as database:
        database.execute("PRAGMA user_version = 999")
    before = (site.state / "state.db").read_bytes()
    until_state_alert(site.serve(), "newer release")
    assert (site.state / "state.db").read_bytes() == before


def test_a_locked_database_blocks_no_request_and_loses_no_record(site):
    site.add_model("m")
    daemon = site.serve()
    engine = site.launch("m")
    daemon.until(lambda: daemon.model("m")["state"] == "ready", "the launch")
    with closing(sqlite3.connect(site.state / "state.db", isolation_level=None, timeout=30)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        wake_daemon(str(site.state))
        os.killpg(engine.pid, signal.SIGTERM)
        until_state_alert(daemon, "locked")
        daemon.until(lambda: daemon.model("m")["state"] == "stopped", "the end of the launch")
        assert daemon.get("/launches/1")["launch"]["model"] == "m"
    daemon.until(lambda: daemon.get("/launches")["launches"][0]["seen"]["outcome"] == "stopped", "the record")
    daemon.until(lambda: not daemon.alerts(), "the alert to close")


def test_launches_from_before_a_reboot_or_with_a_reused_pid_are_closed_and_old_ones_pruned(site):
    me = processes.identify(os.getpid())
    with closing(Store(str(site.state))) as store:
        for _ in range(MOST_LAUNCHES_OF_A_MODEL + 5):
            store.save_seen(store.add_launch(old_record(model="old", leader=me)), Seen(ended=3.0, outcome="stopped"))
        store.add_launch(old_record(model="rebooted", leader=me))
        reused = ProcessId(me.pid, me.start - 5)
        store.add_launch(old_record(model="reused", leader=reused, boot=boot_id(), began=uptime() - 9))
        daemon = site.serve()
        daemon.until(lambda: not store.open_launches(), "the launches to be closed")
        daemon.until(lambda: len(store.launches("old")) <= MOST_LAUNCHES_OF_A_MODEL, "pruning")
        assert [record.seen.outcome for record in store.launches(limit=2)] == ["unseen", "unseen"]
    assert not daemon.alerts()


def test_a_run_of_launches_is_pruned_without_waiting_for_the_clock(site):
    daemon, me = site.serve(), processes.identify(os.getpid())
    with closing(Store(str(site.state))) as store:
        for _ in range(2):  # the first may fall to the pruning at the start
            for _ in range(MOST_LAUNCHES_OF_A_MODEL + PRUNE_WAKEUPS):
                store.save_seen(store.add_launch(old_record(leader=me)), Seen(ended=3.0, outcome="stopped"))
            for _ in range(PRUNE_WAKEUPS):
                wake_daemon(str(site.state))
            daemon.until(lambda: len(store.launches("m")) <= MOST_LAUNCHES_OF_A_MODEL, "pruning")


def test_after_sigkill_it_picks_up_the_running_launch(site):
    url = site.add_model("m", tp=2)
    first = site.serve()
    engine = site.launch("m")
    first.until(lambda: any(each["seen"]["ready_after"] for each in first.get("/launches")["launches"]), "readiness")
    (sampler,) = children_of(first.process.pid)
    first.process.kill()
    first.process.wait()
    first.until(lambda: not processes.is_alive(sampler), "the sampler to end")

    second = site.serve()
    second.until(lambda: second.model("m")["state"] == "ready" and second.model("m")["kv_tokens"], "the launch")
    assert [{holder["model"] for holder in gpu["holders"]} for gpu in second.status()["gpus"]] == [{"m"}, {"m"}]
    assert len(second.get("/launches")["launches"]) == 1
    assert not second.alerts()
    second.process.terminate()
    assert second.process.wait(30) == 0
    assert engine.poll() is None and request(f"{url}/health")[0] == 200


def test_a_clock_that_jumps_does_not_stall_sampling(site):
    program = """if True:
        import itertools, time
        real, jumps = time.time, itertools.cycle([4e7, -4e7, 0])
        time.time = lambda: real() + next(jumps)
        from sidecar.__main__ import main
        main()"""
    daemon = site.serve(command=[sys.executable, "-c", program])
    daemon.until(lambda: daemon.metric("sidecar_samples_total") > 5, "more samples")
    for status in (daemon.status() for _ in range(6)):
        assert (0 <= status["sample_age"] < 10, status["stale"], status["alerts"]) == (True, False, [])
