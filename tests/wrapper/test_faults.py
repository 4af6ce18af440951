"""Whatever is broken, the model starts, and what was on record stays there."""

import fcntl
import os
import resource
import signal
import sqlite3
import subprocess
import time
from contextlib import closing

import pytest
from msgspec import structs

from sidecar.core.clock import boot_id, uptime
from sidecar.core.readings import ProcessId
from sidecar.core.records import LaunchRecord
from sidecar.host.processes import all_pids, identify, is_alive, read_process
from sidecar.state.store import MOST_LAUNCHES_OF_A_MODEL
from tests.support.processes import wait_for
from tests.support.wrapped import EXEC, SHORTEST_TIMEOUT, children_of


def earlier_launch(site, model="earlier", **fields):
    record = LaunchRecord(model=model, time=time.time(), boot=boot_id(), began=uptime(), leader=ProcessId(1, -1.0))
    record = structs.replace(record, **fields)
    site.store.add_launch(record)
    return record


def models_on_record(site):
    return [record.model for record in reversed(site.store.launches())]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("no-driver", "driver is not loaded"),
        ("mismatch", "do not match"),
        ("lost", "GPU is lost"),
        ("crash", "crashed"),
        ("hang", "did not finish in time"),
        ("hang-on-load", "did not finish in time"),
    ],
)
def test_nvml_at_fault(site, fault, cause):
    site.configure(SHORTEST_TIMEOUT)
    site.host.fault(fault)
    earlier_launch(site)
    engine = site.launch("m", site.vllm(0.9))
    assert engine.fraction == 0.9
    (line,) = engine.said.splitlines()
    assert cause in line
    assert models_on_record(site) == ["earlier", "m"]
    (record,) = site.store.open_launches()
    assert (record.engine, record.url, record.plan.verdict) == ("vllm", engine.url, "passthrough")


def test_a_lost_card_leaves_the_others_planned(make_site):
    site = make_site(2)
    site.host.fault("lost")
    site.host.hold(1, 4000, graphics=True)
    assert site.launch("m", site.vllm(0.9), CUDA_VISIBLE_DEVICES=1).fraction < 0.85


def test_a_spell_without_nvml_does_not_make_lingering_workers_strangers(site):
    old = site.launch("old", site.vllm(0.3), SIM_LINGER_SECONDS=300).serves()
    old.process.terminate()
    old.process.wait()
    site.host.fault("no-driver")
    assert site.launch("between", ["sh", "-c", ":"]).process.wait(60) == 0
    site.host.fault("no-driver", False)
    site.launch("new", site.vllm(0.3)).says("waiting for old")


@pytest.mark.parametrize("fault", [None, "probe-hang", "probe-crash", "probe-rubbish", "probe-missing"])
def test_the_value_is_corrected_whatever_the_probe_does(site, fault):
    site.settings("probe_timeout: 2" if fault == "probe-hang" else "")
    site.host.gpus.set_fault(str(fault), True)
    site.host.hold(0, 4000, graphics=True)
    assert site.launch("m", site.vllm(0.9)).fraction < 0.85
    assert site.record("m").plan.gpus[0].overhead.source == ("estimated" if fault else "measured")
    assert len(site.host.gpus.holdings(0)) == 2


def test_a_hanging_probe_gets_only_what_is_left_of_the_time(site):
    site.settings("probe_timeout: 300")
    site.configure(SHORTEST_TIMEOUT + 9)
    site.host.gpus.set_fault("probe-hang", True)
    site.host.hold(0, 4000, graphics=True)
    assert site.launch("m", site.vllm(0.9)).fraction < 0.85


def assert_corrected_off_the_record(site, cause, **options):
    site.host.hold(0, 4000, graphics=True)
    engine = site.launch("m", site.vllm(0.9), **options)
    assert engine.fraction < 0.85
    assert "not on record" in engine.said
    assert cause in engine.said


def test_a_state_folder_that_cannot_be_made(site):
    (site.folder / "file").touch()
    assert_corrected_off_the_record(site, "Not a directory", SIDECAR_STATE_DIR=site.folder / "file/state")


def test_a_state_folder_that_is_read_only(site):
    earlier_launch(site)
    site.store.close()
    if os.geteuid() == 0:  # root writes anywhere, but SQLite also honours a file's own read-only mark
        with open(site.state / "state.db", "r+b") as file:
            os.pwrite(file.fileno(), b"\3", 18)
    else:
        (site.state / "state.db").chmod(0o400)
        site.state.chmod(0o500)
    assert_corrected_off_the_record(site, "state")
    site.state.chmod(0o700)
    assert models_on_record(site) == ["earlier"]


@pytest.mark.parametrize("room", [0, 40_000])
def test_a_state_folder_that_is_full(site, room):
    earlier_launch(site)
    site.store.close()
    done = subprocess.run(
        [*EXEC, "--", "echo", "up"],
        env=site.host.env,
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
    )
    assert done.stdout == b"up\n"
    assert b"not on record" in done.stderr
    assert models_on_record(site)[0] == "earlier"
    assert not list(site.state.glob("*corrupt*"))


@pytest.mark.parametrize("lock", ["writer", "exclusive", "folder"])
def test_a_locked_database_leaves_time_to_plan(site, lock):
    site.configure(SHORTEST_TIMEOUT + 9)  # less than five of the database's timeouts
    earlier_launch(site)
    site.store.close()
    folder = os.open(site.state, os.O_RDONLY)
    with closing(sqlite3.connect(site.state / "state.db", isolation_level=None)) as holder:
        if lock == "folder":
            fcntl.flock(folder, fcntl.LOCK_EX)
        else:
            holder.execute(f"PRAGMA locking_mode = {'EXCLUSIVE' if lock == 'exclusive' else 'NORMAL'}")
            holder.execute("BEGIN EXCLUSIVE")
        assert_corrected_off_the_record(site, "locked")
    os.close(folder)
    assert models_on_record(site) == ["earlier"]


def test_a_corrupt_database_is_set_aside(site):
    site.state.mkdir()
    (site.state / "state.db").write_bytes(b"rubbish" * 1000)
    site.launch("m", site.vllm(0.9)).serves()
    assert [path.read_bytes() for path in site.state.glob("*.corrupt-*")] == [b"rubbish" * 1000]
    assert models_on_record(site) == ["m"]


def test_a_database_that_is_replaced_in_mid_launch_gets_the_record(site):
    site.host.fault("hang")
    engine = site.launch("m", site.vllm(0.9))
    wait_for(lambda: site.record("m"))
    for path in site.state.glob("state.db*"):
        path.rename(site.folder / path.name)
    earlier_launch(site, "other")
    site.host.fault("hang", False)
    engine.serves()
    assert models_on_record(site) == ["other", "m"]


def test_a_newer_releases_database_is_left_as_it_is(site):
    earlier_launch(site)
    site.store.close()
    with closing(sqlite3.connect(site.state / "state.db")) as connection:
        connection.execute("PRAGMA user_version = 99")
    before = (site.state / "state.db").read_bytes()
    assert_corrected_off_the_record(site, "newer release")
    assert (site.state / "state.db").read_bytes() == before


@pytest.mark.parametrize("since", ["reboot", "reuse"])
def test_an_old_record_does_not_claim_the_process_that_now_has_its_pid(site, since):
    holder = site.host.hold(0, 4000, name="bystander")
    now = identify(holder.pid)
    fields = {"leader": now, "boot": "before"} if since == "reboot" else {"leader": ProcessId(now.pid, now.start - 9)}
    earlier_launch(site, "m", group=now.pid, launched=uptime(), engine="vllm", **fields)
    engine = site.launch("m", site.vllm(0.9)).serves()
    assert "waiting for m" not in engine.said
    assert [(each.name, each.kind) for each in site.holders("m")] == [("bystander", "other")]
    assert models_on_record(site) == ["m", "m"]


@pytest.mark.parametrize("jump", [-1e9, 1e9])
def test_a_wall_clock_that_jumps_does_not_end_a_turn(site, jump):
    first = site.launch("first", site.vllm(0.9), SIM_STEP_SECONDS=300)
    site.launched("first")
    (site.folder / "clock").mkdir()
    (site.folder / "clock/sitecustomize.py").write_text(f"import time\nr = time.time\ntime.time = lambda: r() + {jump}")
    new = site.launch("new", site.vllm(0.9), PYTHONPATH=site.folder / "clock")
    new.says("waiting for first")
    os.killpg(first.process.pid, signal.SIGKILL)
    assert new.fraction == 0.9
    assert abs(site.record("new").time - site.record("first").time) > 1e8


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("step", ["forking", "hang", "waiting", "probe-hang"])
def test_a_killed_wrapper_leaves_nothing_behind(site, step, number):
    site.settings("")
    site.host.gpus.set_fault(step, True)
    first = site.launch("first", site.llama_cpp(1000, site.folder / "never")) if step == "waiting" else None
    wait_for(lambda: not first or site.host.gpus.holdings(0))
    killed = site.launch("killed", site.vllm(0.9))
    reached = {
        "forking": lambda: children_of(killed.process.pid),
        "hang": lambda: site.record("killed"),
        "waiting": lambda: "waiting for" in killed.said,
        "probe-hang": lambda: site.host.gpus.holdings(0),
    }
    site.host.fault("hang", step in ("forking", "hang"))
    wait_for(reached[step])
    wrapper = identify(killed.process.pid)
    family = [each.id for each in filter(None, map(read_process, all_pids())) if wrapper in each.ancestors]
    killed.process.send_signal(number)
    assert killed.process.wait() == -number
    wait_for(lambda: not any(map(is_alive, family)), "its children to end")
    for fault in (step, "hang"):
        site.host.gpus.set_fault(fault, False)
    if first:
        first.process.kill()
    site.settings("probe: false")
    new = site.launch("new", site.vllm(0.9))
    assert new.fraction == 0.9
    assert "killed" not in new.said


def test_sixteen_launches_at_once_all_start_and_are_on_record(make_site):
    site = make_site(4)
    commands = [site.llama_cpp(1000, site.folder) for _ in range(16)]
    engines = [site.launch(f"m{at}", each, CUDA_VISIBLE_DEVICES=at % 4) for at, each in enumerate(commands)]
    for engine in engines:
        assert "fault" not in engine.serves().said
    assert sorted(record.model for record in site.store.launches() if record.launched) == sorted(
        f"m{at}" for at in range(16)
    )


def test_the_state_stays_bounded_with_no_daemon(site):
    for _ in range(199):
        earlier_launch(site, "m")
    assert site.launch("m", ["sh", "-c", ":"]).process.wait(60) == 0
    assert len(site.store.launches(limit=1000)) == MOST_LAUNCHES_OF_A_MODEL
