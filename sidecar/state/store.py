"""Launches, what they taught, timelines, alerts and cached results. Each call is short, or raises StateError."""

import sqlite3
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import reduce
from time import monotonic
from time import time as now
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from msgspec import json, msgpack, structs

from sidecar.core.learned import CardPeriod, LearnedSetup
from sidecar.core.records import LaunchRecord, Sample, Seen
from sidecar.core.text import storable
from sidecar.state import database
from sidecar.state.database import StateError
from sidecar.state.learning import learn

if TYPE_CHECKING:
    from sidecar.core.status import Alert

T = TypeVar("T")

HISTORY = 20  # launches of a model that `why` and the alerts compare with; age never removes these
RECENT = 20  # of all models: a daemon may yet add to these, so they are learned from afresh for each plan
MOST_LAUNCHES_OF_A_MODEL = 50
MOST_LAUNCHES = 2000
MOST_LEARNED_MODELS = 5000
MOST_ALERTS = 2000
MOST_CACHED = 2000

_IMPATIENT_FOR = 20.0  # after a lock has outlasted its timeout, so that the next calls' timeouts do not add up
_BRIEFLY = 0.02
_DAMAGED = (msgspec.DecodeError, ValueError, TypeError)


def note_key(launch: int, name: str) -> str:
    """A cache key that lasts while the launch is open."""
    return f"note:{launch}:{name}"


def unless_broken(use: Callable[[], T]) -> T | None:
    """For what can go on without the state."""
    try:
        return use()
    except StateError:
        return None


class Store:
    """The database in `folder`, opened on first use. With no folder it lives in memory."""

    def __init__(self, folder: str | None) -> None:
        self.folder = folder
        self._damaged: set[str] = set()  # rows, each as its table and key
        self._connection: sqlite3.Connection | None = None
        self._identity: int | None = None
        self._patience = database.BUSY_SECONDS
        self._locked_at = -_IMPATIENT_FOR

    def close(self) -> None:
        """Call this before a fork: SQLite connections must not cross one. The next call opens it again."""
        if self._connection:
            self._connection.close()
            self._connection = None

    def add_launch(self, record: LaunchRecord) -> int:
        """Sets and returns the record's ID. IDs rise, so they give the order of turns."""
        record.id = self._run(
            "INSERT INTO launches (model, time, record) VALUES (?, ?, ?)",
            (storable(record.model), record.time, _planned_part(record)),
        )[1]
        return record.id

    def save_launch(self, record: LaunchRecord) -> bool:
        """Writes all but `seen`, which is the daemon's. False if the record is not in this database."""
        if not self._run("SELECT id FROM launches WHERE id = ? AND time = ?", (record.id, record.time))[0]:
            return False
        self._run(
            "UPDATE launches SET model = ?, record = ? WHERE id = ?",
            (storable(record.model), _planned_part(record), record.id),
        )
        return True

    def save_seen(self, launch: int, seen: Seen) -> None:
        """Writes the daemon's part. A launch that has ended is no longer open."""
        self._run(
            "UPDATE launches SET seen = ?, open = ? WHERE id = ?", (json.encode(seen), seen.ended is None, launch)
        )
        if seen.ended is not None:
            self._keep_what_was_learned()

    def close_launch(self, launch: int) -> None:
        """Marks a launch as gone, leaving what a daemon may still write about it."""
        self._run("UPDATE launches SET open = 0 WHERE id = ?", (launch,))

    def mark_unseen(self, followed: Collection[int]) -> None:
        """Gives an outcome to the launches that ended while no daemon ran, but for those that one will yet judge."""
        lacking = """WHERE NOT open AND (seen IS NULL OR instr(CAST(seen AS TEXT), '"outcome":null'))"""
        if records := [each for each in self._launches(lacking, ()) if each.id not in followed]:
            with self._transaction("IMMEDIATE"):
                for record in records:
                    seen = structs.replace(record.seen, outcome="unseen")
                    self._run("UPDATE launches SET seen = ? WHERE id = ?", (json.encode(seen), record.id))

    def launch(self, launch: int) -> LaunchRecord | None:
        return next(iter(self._launches("WHERE id = ?", (launch,))), None)

    def open_launches(self) -> list[LaunchRecord]:
        """Those that may still have processes, oldest first."""
        return self._launches("WHERE open ORDER BY id", ())

    def launches(self, model: str | None = None, *, limit: int = 100) -> list[LaunchRecord]:
        """Newest first."""
        if model is None:
            return self._launches("ORDER BY id DESC LIMIT ?", (limit,))
        return self._launches("WHERE model = ? ORDER BY id DESC LIMIT ?", (storable(model), limit))

    def latest_launches(self) -> list[LaunchRecord]:
        """The newest of each model."""
        return self._launches("WHERE id IN (SELECT max(id) FROM launches GROUP BY model) ORDER BY id", ())

    def history(self, model: str) -> list[LaunchRecord]:
        """The last launches that have not been forgotten, newest first."""
        return self._launches("WHERE model = ? AND NOT forgotten ORDER BY id DESC LIMIT ?", (storable(model), HISTORY))

    def learned(self, model: str) -> list[LearnedSetup]:
        """What all the model's launches have taught, those that still run too. The most recent set-up is first."""
        with self._transaction("DEFERRED"):
            return self._learned(storable(model), "TRUE")

    def _learned(self, model: str, condition: str) -> list[LearnedSetup]:
        rows = self._run("SELECT setups FROM learned WHERE model = ?", (model,))[0]
        kept = self._decoded("learned", model, rows[0][0], list[LearnedSetup]) if rows else None
        new = f"WHERE model = ? AND NOT learned AND NOT forgotten AND {condition} ORDER BY id"
        return reduce(learn, self._launches(new, (model,)), kept or [])

    def _keep_what_was_learned(self) -> None:
        """Adds the launches that can no longer change to the table `learned`, after which they may be pruned."""
        settled = f"NOT learned AND NOT open AND id <= (SELECT max(id) FROM launches) - {RECENT}"
        for model, last in self._run(f"SELECT model, max(id) FROM launches WHERE {settled} GROUP BY model", ())[0]:
            with self._transaction("IMMEDIATE"):
                if setups := self._learned(model, settled):
                    self._run("INSERT OR REPLACE INTO learned VALUES (?, ?, ?)", (model, last, json.encode(setups)))
                self._run(f"UPDATE launches SET learned = 1 WHERE model = ? AND {settled}", (model,))

    def forget(self, model: str) -> int:
        """Drops what a model's launches taught, and counts them. A running one is followed, but teaches nothing."""
        name = (storable(model),)
        with self._transaction("IMMEDIATE"):
            known = {row[0] for row in self._run("SELECT id FROM launches WHERE model = ? AND NOT forgotten", name)[0]}
            known |= {record.id for setup in self._learned(name[0], "FALSE") for record in setup.launches}
            self._run("UPDATE launches SET forgotten = 1 WHERE model = ?", name)
            self._run("DELETE FROM launches WHERE model = ? AND NOT open", name)
            self._run("DELETE FROM learned WHERE model = ?", name)
        return len(known)

    def card_periods(self) -> dict[str, list[CardPeriod]]:
        """By each card's UUID, newest first."""
        rows = self._run("SELECT uuid, periods FROM cards", ())[0]
        return {uuid: self._decoded("cards", uuid, stored, list[CardPeriod]) or [] for uuid, stored in rows}

    def save_card_periods(self, uuid: str, periods: Sequence[CardPeriod]) -> None:
        self._run("INSERT OR REPLACE INTO cards VALUES (?, ?)", (uuid, json.encode(periods)))

    def save_timeline(self, launch: int, samples: Sequence[Sample]) -> None:
        self._run(
            "INSERT OR REPLACE INTO timelines SELECT id, ? FROM launches WHERE id = ?",
            (msgpack.encode(samples), launch),
        )

    def timeline(self, launch: int) -> list[Sample]:
        rows = self._run("SELECT samples FROM timelines WHERE launch = ?", (launch,))[0]
        return (self._decoded("timelines", launch, rows[0][0], list[Sample], msgpack.decode) if rows else None) or []

    def save_alert(self, alert: "Alert") -> None:
        self._run(
            "INSERT OR REPLACE INTO alerts VALUES (?, ?, ?, ?, ?)",
            (alert.key, alert.opened, alert.closed, alert.launch, json.encode(alert)),
        )

    def open_alerts(self) -> "list[Alert]":
        return self._alerts("closed IS NULL", ())

    def alerts_of(self, launch: int) -> "list[Alert]":
        return self._alerts("launch = ?", (launch,))

    def cached(self, key: str, kind: type[T]) -> T | None:
        for (value,) in self._run("SELECT value FROM cache WHERE key = ?", (storable(key),))[0]:
            with suppress(*_DAMAGED):
                return json.decode(value, type=kind)
        return None

    def remember(self, key: str, value: object, *, keep_first: bool = False) -> None:
        verb = "IGNORE" if keep_first else "REPLACE"
        self._run(f"INSERT OR {verb} INTO cache VALUES (?, ?, ?)", (storable(key), now(), json.encode(value)))

    def prune(self, keep_days: float) -> None:
        """Bounds the database by count and by age. What the launches taught stays."""
        self._keep_what_was_learned()
        self._run(
            "DELETE FROM learned WHERE model IN (SELECT model FROM learned ORDER BY launch DESC LIMIT -1 OFFSET ?)",
            (MOST_LEARNED_MODELS,),
        )
        cutoff = now() - keep_days * 86400
        self._run(
            """DELETE FROM launches WHERE id IN (SELECT id FROM (
                SELECT id, time, learned, row_number() OVER (PARTITION BY model ORDER BY id DESC) AS in_model,
                    row_number() OVER (ORDER BY id DESC) AS in_all FROM launches
            ) WHERE learned AND (in_model > ? OR in_all > ? OR (in_model > ? AND time < ?)))""",
            (MOST_LAUNCHES_OF_A_MODEL, MOST_LAUNCHES, HISTORY, cutoff),
        )
        self._run(
            """DELETE FROM alerts WHERE closed < ? OR rowid IN
                (SELECT rowid FROM alerts WHERE closed IS NOT NULL ORDER BY opened DESC LIMIT -1 OFFSET ?)""",
            (cutoff, MOST_ALERTS),
        )
        self._run(
            """DELETE FROM cache WHERE key GLOB 'note:*'
                AND CAST(substr(key, 6) AS INTEGER) NOT IN (SELECT id FROM launches WHERE open)""",
            (),
        )
        self._run(
            "DELETE FROM cache WHERE key IN (SELECT key FROM cache ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
            (MOST_CACHED,),
        )
        with suppress(sqlite3.Error):  # as a script, since `execute` would stop after the first page
            self._connected().executescript("PRAGMA incremental_vacuum")

    def _launches(self, clause: str, parameters: Sequence[object]) -> list[LaunchRecord]:
        records = []
        for launch, planned, seen in self._run(f"SELECT id, record, seen FROM launches {clause}", parameters)[0]:
            if record := self._decoded("launches", launch, planned, LaunchRecord):
                record.id, record.seen = launch, (seen and self._decoded("launches", launch, seen, Seen)) or Seen()
                records.append(record)
        return records

    def _alerts(self, condition: str, parameters: Sequence[object]) -> "list[Alert]":
        from sidecar.core.status import Alert  # the wrapper never needs it

        rows = self._run(f"SELECT key, alert FROM alerts WHERE {condition} ORDER BY opened", parameters)[0]
        return [alert for key, stored in rows if (alert := self._decoded("alerts", key, stored, Alert))]

    def _decoded(
        self, table: str, key: object, stored: bytes, kind: type[T], decode: Callable[..., T] = json.decode
    ) -> T | None:
        """None for a damaged row, which must not hide the rest. Each is reported once."""
        try:
            return decode(stored, type=kind)
        except _DAMAGED:
            if (row := f"{table} {key!r}") not in self._damaged:
                import logging  # the wrapper seldom needs it

                self._damaged.add(row)
                logging.getLogger("sidecar").warning("A damaged row of the sidecar's state is skipped: %s.", row)
            return None

    def find_damage(self) -> list[str]:
        """Reads every row but the cached results, and names those that cannot be decoded."""
        for record in self._launches("", ()):
            self.timeline(record.id)
        for (model,) in self._run("SELECT model FROM learned", ())[0]:
            self._learned(model, "FALSE")
        self.card_periods()
        self._alerts("TRUE", ())
        return sorted(self._damaged)

    @contextmanager
    def _transaction(self, kind: str) -> Iterator[None]:
        self._run(f"BEGIN {kind}", ())
        try:
            yield
            self._run("COMMIT", ())
        except BaseException:
            with suppress(sqlite3.Error):
                self._connected().rollback()
            raise

    def _run(self, statement: str, parameters: Sequence[object], *, retry: bool = True) -> tuple[list[Any], int]:
        """The rows, and the ID of the last insert."""
        try:
            cursor = self._connected().execute(statement, parameters)
            return cursor.fetchall(), cursor.lastrowid or 0
        except StateError as error:
            self._note_failure(error.__cause__)
            raise
        except sqlite3.Error as error:
            if self.folder and retry and database.is_corruption(error):
                database.discard_corrupt(self.folder, self._identity)
                return self._run(statement, parameters, retry=False)
            self._note_failure(error)
            raise StateError(f"cannot use the state in {self.folder}: {error}") from error

    def _note_failure(self, error: BaseException | None) -> None:
        if database.is_lock(error) and self._patience > _BRIEFLY:
            self._locked_at = monotonic()

    def _connected(self) -> sqlite3.Connection:
        if self._connection and self._connection.in_transaction:
            return self._connection
        patience = _BRIEFLY if monotonic() - self._locked_at < _IMPATIENT_FOR else database.BUSY_SECONDS
        if self.folder and (patience != self._patience or database.file_identity(self.folder) != self._identity):
            self.close()
        self._patience = patience
        if not self._connection:
            self._connection = database.connect(self.folder, patience) if self.folder else database.connect_in_memory()
            self._identity = database.file_identity(self.folder) if self.folder else None
        return self._connection


def _planned_part(record: LaunchRecord) -> bytes:
    return json.encode(structs.replace(record, seen=Seen()))
