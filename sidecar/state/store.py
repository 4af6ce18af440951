"""Launches, timelines, alerts and cached results. Each call is one short transaction, or raises StateError."""

import sqlite3
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from time import time as now
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from msgspec import json, structs

from sidecar.core.records import LaunchRecord, Sample, Seen
from sidecar.core.text import storable
from sidecar.state import database
from sidecar.state.database import StateError

if TYPE_CHECKING:
    from sidecar.core.status import Alert

T = TypeVar("T")

HISTORY = 20  # launches of a model that a plan looks at; age never removes these
MOST_LAUNCHES_OF_A_MODEL = 50
MOST_LAUNCHES = 2000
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

    def close_launch(self, launch: int) -> None:
        """Marks a launch as gone, leaving what a daemon may still write about it."""
        self._run("UPDATE launches SET open = 0 WHERE id = ?", (launch,))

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
        """The launches to learn from, newest first."""
        return self._launches("WHERE model = ? AND NOT forgotten ORDER BY id DESC LIMIT ?", (storable(model), HISTORY))

    def forget(self, model: str) -> int:
        """Drops a model's history, and returns its length. A running launch is still followed, but teaches nothing."""
        name = (storable(model),)
        known = self._run("SELECT id FROM launches WHERE model = ? AND NOT forgotten", name)[0]
        self._run("UPDATE launches SET forgotten = 1 WHERE model = ?", name)
        self._run("DELETE FROM launches WHERE model = ? AND NOT open", name)
        return len(known)

    def save_timeline(self, launch: int, samples: Sequence[Sample]) -> None:
        self._run(
            "INSERT OR REPLACE INTO timelines SELECT id, ? FROM launches WHERE id = ?",
            (msgspec.msgpack.encode(samples), launch),
        )

    def timeline(self, launch: int) -> list[Sample]:
        for (samples,) in self._run("SELECT samples FROM timelines WHERE launch = ?", (launch,))[0]:
            with suppress(*_DAMAGED):
                return msgspec.msgpack.decode(samples, type=list[Sample])
        return []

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
        """Bounds the database by count and by age. Age spares what plans learn from, so a clock jump costs nothing."""
        cutoff = now() - keep_days * 86400
        self._run(
            """DELETE FROM launches WHERE id IN (SELECT id FROM (
                SELECT id, time, open, row_number() OVER (PARTITION BY model ORDER BY id DESC) AS in_model,
                    row_number() OVER (ORDER BY id DESC) AS in_all FROM launches
            ) WHERE NOT open AND (in_model > ? OR in_all > ? OR (in_model > ? AND time < ?)))""",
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
            with suppress(*_DAMAGED):  # one damaged row must not hide the rest
                record = json.decode(planned, type=LaunchRecord)
                record.id, record.seen = launch, json.decode(seen, type=Seen) if seen else Seen()
                records.append(record)
        return records

    def _alerts(self, condition: str, parameters: Sequence[object]) -> "list[Alert]":
        from sidecar.core.status import Alert  # the wrapper never needs it

        alerts = []
        for (alert,) in self._run(f"SELECT alert FROM alerts WHERE {condition} ORDER BY opened", parameters)[0]:
            with suppress(*_DAMAGED):
                alerts.append(json.decode(alert, type=Alert))
        return alerts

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
