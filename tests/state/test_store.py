import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest

from sidecar.core.readings import ProcessId
from sidecar.core.records import LaunchRecord, Sample, Seen
from sidecar.state import database
from sidecar.state import store as limits
from sidecar.state.database import StateError
from sidecar.state.store import Store, note_key

DAY = 86400


@pytest.fixture
def store(tmp_path):
    with closing(Store(str(tmp_path / "state"))) as store:
        yield store


@pytest.fixture
def raw(store):
    store.launches()
    with closing(sqlite3.connect(f"{store.folder}/state.db", isolation_level=None)) as connection:
        yield connection


def add(store, model="m", *, age=0, ended=False):
    record = LaunchRecord(model=model, time=time.time() - age, boot="b", began=1, leader=ProcessId(1, 1))
    store.add_launch(record)
    if ended:
        store.close_launch(record.id)
    return record


def test_the_wrapper_and_the_daemon_do_not_overwrite_each_other(store):
    record = add(store)
    store.save_seen(record.id, Seen(ready_after=7))
    record.launched = 3
    assert store.save_launch(record)
    assert (store.launch(record.id).launched, store.launch(record.id).seen.ready_after) == (3, 7)


def test_a_record_from_another_database_overwrites_nothing(store):
    own, stranger = add(store, "own"), add(Store(None), "stranger", age=5)
    assert stranger.id == own.id
    assert not store.save_launch(stranger)
    assert store.launches() == [own]


def test_a_forgotten_model_is_still_followed_but_teaches_nothing(store):
    add(store, ended=True)
    running, other = add(store), add(store, "other")
    assert store.forget("m") == 2
    assert (store.history("m"), store.open_launches()) == ([], [running, other])


def test_only_the_first_claim_is_kept(store):
    for value in ("first", "second"):
        store.remember("key", value, keep_first=True)
    assert store.cached("key", str) == "first"
    assert store.cached("key", int) is None


ADDING = """\
import sys
from sidecar.core.readings import ProcessId
from sidecar.core.records import LaunchRecord
from sidecar.state.store import Store
store = Store(sys.argv[1])
print(flush=True)
sys.stdin.read()
for _ in range(5):
    store.add_launch(LaunchRecord(model="m", time=1, boot="b", began=1, leader=ProcessId(1, 1)))
"""


def test_many_processes_make_one_database(store):
    command = [sys.executable, "-c", ADDING, store.folder]
    processes = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(16)]
    for process in processes:
        with process.stdout:
            process.stdout.readline()
    for process in processes:
        process.stdin.close()
    assert [process.wait() for process in processes] == [0] * 16
    assert [record.id for record in store.open_launches()] == list(range(1, 81))


@pytest.mark.parametrize("rubbish", [b"{", b'{"model": "\xff"}', 7, "text"])
def test_a_damaged_row_is_reported_once_and_hides_nothing_else(store, raw, rubbish, caplog):
    damaged, whole = add(store), add(store)
    raw.execute("UPDATE launches SET record = ? WHERE id = ?", (rubbish, damaged.id))
    raw.execute("INSERT INTO timelines VALUES (?, ?)", (whole.id, rubbish))
    raw.execute("INSERT INTO alerts VALUES ('key', 1, NULL, NULL, ?)", (rubbish,))
    raw.execute("INSERT INTO cache VALUES ('key', 1, ?)", (rubbish,))
    raw.execute("INSERT INTO learned VALUES ('m', 1, ?)", (rubbish,))
    raw.execute("INSERT INTO cards VALUES ('GPU-0', ?)", (rubbish,))
    assert store.launches() == [whole]
    assert (store.timeline(whole.id), store.open_alerts(), store.cached("key", str)) == ([], [], None)
    assert (store.learned("m"), store.card_periods().get("GPU-0", [])) == ([], [])
    rows = ["alerts 'key'", "cards 'GPU-0'", "launches 1", "learned 'm'", "timelines 2"]
    assert store.find_damage() == rows
    assert sorted(message.partition("skipped: ")[2] for message in caplog.messages) == [f"{row}." for row in rows]


def test_a_launch_is_kept_when_only_what_was_seen_of_it_is_damaged(store, raw):
    record = add(store)
    raw.execute("UPDATE launches SET seen = '{'")
    assert (store.launches(), store.find_damage()) == ([record], ["launches 1"])


def test_a_database_with_tables_and_no_version_is_set_aside(store, raw, tmp_path):
    add(store, "before")
    store.close()
    raw.execute("PRAGMA user_version = 0")
    raw.close()
    record = add(store, "after")
    assert (store.launches(), len(list(tmp_path.glob("state/*.corrupt-*[0-9a-f]")))) == ([record], 1)


def watched(store, model, **facts):
    record = add(store, model)
    store.save_seen(record.id, Seen(**{"ready_after": 9.0, "ended": 1.0} | facts))
    return record


def test_a_launch_teaches_once_whether_it_is_read_afresh_or_from_the_table(store, raw):
    long_running, first = watched(store, "m", ended=None), watched(store, "m", served=True)
    afresh = store.learned("m")
    for _ in range(limits.RECENT):
        watched(store, "other")
    assert raw.execute("SELECT id FROM launches WHERE learned").fetchall() == [(first.id,)]
    assert store.learned("m") == afresh
    assert [record.id for record in afresh[0].launches] == [first.id, long_running.id]


def test_forgetting_reaches_what_pruned_launches_taught(store, monkeypatch):
    monkeypatch.setattr(limits, "MOST_LAUNCHES", limits.RECENT)
    for model in ["m", *["other"] * 30]:
        watched(store, model)
    store.prune(90)
    assert (store.launches("m"), len(store.learned("m"))) == ([], 1)
    assert (store.forget("m"), store.learned("m"), len(store.learned("other"))) == (1, [], 1)


def test_what_is_learned_is_bounded_too(store, raw, monkeypatch):
    monkeypatch.setattr(limits, "MOST_LEARNED_MODELS", 5)
    for number in range(200):
        record = watched(store, f"m{number}" if number < 50 else "last", ended=None)
        record.setup = {"flags": str(number // 3)}
        store.save_launch(record)
        store.close_launch(record.id)
    store.prune(90)
    assert [row[0] for row in raw.execute("SELECT model FROM learned ORDER BY launch")] == [
        *(f"m{number}" for number in range(46, 50)),
        "last",
    ]
    assert [each.setup["flags"] for each in store.learned("last")] == [str(number) for number in range(66, 46, -1)]


@pytest.mark.parametrize(("offset", "size"), [(0, 16), (44, 4), (60, 4), (100, 3000), (8192, 30000)])
def test_damage_anywhere_sets_the_file_aside_as_it_is(store, tmp_path, offset, size):
    add(store)
    store.close()
    path = tmp_path / "state/state.db"
    content = bytearray(path.read_bytes())
    content[offset : offset + size] = b"\xff" * size
    path.write_bytes(content)
    record = add(store, "after")
    assert store.launches() == [record]
    assert [each.read_bytes() for each in path.parent.glob("*.corrupt-*[0-9a-f]")] == [content]


def test_a_store_follows_its_file_when_another_process_replaces_it(store, tmp_path):
    add(store, "before")
    database.discard_corrupt(store.folder, database.file_identity(store.folder))
    with closing(Store(store.folder)) as other:
        add(other, "after")
        assert [record.model for record in store.launches()] == ["after"]
    store.close()
    assert [record.model for record in store.launches()] == ["after"]


def test_a_lock_is_waited_for_once_and_writing_resumes_after_it(store, raw, monkeypatch):
    waits, connect = [], sqlite3.connect
    monkeypatch.setattr(database, "BUSY_SECONDS", 0.2)
    monkeypatch.setattr(sqlite3, "connect", lambda *given, **named: waits.append(named) or connect(*given, **named))
    raw.execute("BEGIN IMMEDIATE")
    for _ in range(5):
        with pytest.raises(StateError, match="locked"):
            add(store)
        assert store.launches() == []
    assert [wait["timeout"] for wait in waits] == [0.2, 0.02]
    raw.execute("COMMIT")
    assert add(store).id == 1


@pytest.mark.parametrize(("age", "kept"), [(0, limits.MOST_LAUNCHES_OF_A_MODEL), (9999 * DAY, limits.HISTORY)])
def test_pruning_spares_what_plans_learn_from_and_what_still_runs(store, age, kept):
    running, first = add(store, age=age), add(store, age=age, ended=True)
    store.save_timeline(first.id, [Sample(0, [1], [1])])
    for _ in range(100):
        add(store, age=age, ended=True)
    history = store.history("m")
    store.prune(90)
    assert len(store.launches(limit=1000)) == kept + 1
    assert (store.history("m"), store.open_launches(), store.timeline(first.id)) == (history, [running], [])


def test_notes_end_with_their_launch_and_crowd_out_no_probe(store, monkeypatch):
    monkeypatch.setattr(limits, "MOST_CACHED", 3)
    store.remember("probe", "result")
    records = [add(store, ended=at > 0) for at in range(10)]
    for record in records:
        store.remember(note_key(record.id, "sighting"), "note")
    store.prune(90)
    assert store.cached("probe", str) == "result"
    assert [store.cached(note_key(record.id, "sighting"), str) for record in records] == ["note"] + [None] * 9


def test_the_newest_results_stay_when_the_clock_goes_back(store, monkeypatch):
    monkeypatch.setattr(limits, "MOST_CACHED", 1)
    store.remember("old", 1)
    monkeypatch.setattr(limits, "now", lambda: 0.0)
    store.remember("new", 2)
    store.prune(90)
    assert (store.cached("old", int), store.cached("new", int)) == (None, 2)


def test_the_file_stops_growing(store, raw, monkeypatch):
    monkeypatch.setattr(limits, "MOST_LAUNCHES", 100)
    pages = []
    for batch in range(4):
        for number in range(200):
            store.save_timeline(add(store, f"m{batch}-{number:03}", ended=True).id, [Sample(0, [1], [1])] * 200)
        store.prune(90)
        pages.append(raw.execute("PRAGMA page_count").fetchone()[0])
    assert len(store.launches(limit=1000)) == 100
    assert pages[-1] <= pages[0] * 1.2
