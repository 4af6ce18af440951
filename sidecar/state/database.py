"""The database's tables, and opening it safely, whatever state it is in and whoever else opens it."""

import os
import sqlite3
import time
from contextlib import suppress

from sidecar.core.paths import locked_folder

FILE_NAME = "state.db"
BUSY_SECONDS = 2.0  # every transaction is tiny, so a longer wait means that the holder is stuck

# One for each version. A released migration is never edited.
MIGRATIONS = [
    """
    CREATE TABLE launches (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        model TEXT NOT NULL,
        time REAL NOT NULL,
        open INTEGER NOT NULL DEFAULT 1,
        forgotten INTEGER NOT NULL DEFAULT 0,
        record BLOB NOT NULL,
        seen BLOB
    );
    CREATE INDEX launches_by_model ON launches (model, id);
    CREATE INDEX open_launches ON launches (id) WHERE open;
    CREATE TABLE timelines (launch INTEGER PRIMARY KEY REFERENCES launches ON DELETE CASCADE, samples BLOB NOT NULL);
    CREATE TABLE alerts (
        key TEXT NOT NULL,
        opened REAL NOT NULL,
        closed REAL,
        launch INTEGER,
        alert BLOB NOT NULL,
        PRIMARY KEY (key, opened)
    );
    CREATE TABLE cache (key TEXT PRIMARY KEY, time REAL NOT NULL, value BLOB NOT NULL);
    """,
    # The launches of version 1 start as not yet learned from, and are then treated like new ones.
    """
    ALTER TABLE launches ADD COLUMN learned INTEGER NOT NULL DEFAULT 0;
    CREATE INDEX unlearned_launches ON launches (model, id) WHERE NOT learned;
    CREATE TABLE learned (model TEXT PRIMARY KEY, launch INTEGER NOT NULL, setups BLOB NOT NULL);
    CREATE TABLE cards (uuid TEXT PRIMARY KEY, periods BLOB NOT NULL);
    """,
]
VERSION = len(MIGRATIONS)


class StateError(Exception):
    """The state cannot be read or written. Launches go on without it."""


def version_of(connection: sqlite3.Connection) -> int:
    """Raises DatabaseError if the number is one that no release would have written."""
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version < 0 or (version == 0 and connection.execute("SELECT 1 FROM sqlite_master").fetchone()):
        raise sqlite3.DatabaseError("its format number is damaged")
    return version


def is_corruption(error: sqlite3.Error) -> bool:
    # Locks and full disks raise the subclass OperationalError.
    return type(error) is sqlite3.DatabaseError or "unsupported file format" in str(error)


def is_lock(error: BaseException | None) -> bool:
    return "locked" in str(error)


def connect(folder: str, patience: float) -> sqlite3.Connection:
    path = os.path.join(folder, FILE_NAME)
    try:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        # Two processes that switch a new file to WAL at once fail at once, whatever the timeout.
        with locked_folder(folder, patience):
            try:
                return _prepared(path, patience)
            except sqlite3.Error as error:
                if not is_corruption(error):
                    raise
                _set_aside(path)
                return _prepared(path, patience)
    except (OSError, sqlite3.Error) as error:
        raise StateError(f"cannot use {path}: {error}") from error


def connect_in_memory() -> sqlite3.Connection:
    connection = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
    connection.execute("PRAGMA foreign_keys = ON")
    _migrate(connection)
    return connection


def file_identity(folder: str) -> int | None:
    """Changes when the database is set aside or removed."""
    try:
        return os.stat(os.path.join(folder, FILE_NAME)).st_ino
    except OSError:
        return None


def discard_corrupt(folder: str, identity: int | None) -> None:
    """Sets the database aside, unless another process has done so already."""
    with suppress(OSError), locked_folder(folder, BUSY_SECONDS):
        if file_identity(folder) == identity:
            _set_aside(os.path.join(folder, FILE_NAME))


def _prepared(path: str, patience: float) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=patience, isolation_level=None, check_same_thread=False)
    try:
        version = version_of(connection)
        if version > VERSION:
            raise StateError(f"{path} is from a newer release (format {version}); upgrade the sidecar to use it")
        if version < VERSION:
            connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
            connection.execute("PRAGMA journal_mode = WAL")
            _migrate(connection)
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute("PRAGMA foreign_keys = ON")
    except BaseException:
        connection.close()
        raise
    return connection


def _migrate(connection: sqlite3.Connection) -> None:
    for version in range(version_of(connection), VERSION):
        connection.executescript(f"BEGIN IMMEDIATE; {MIGRATIONS[version]} PRAGMA user_version = {version + 1}; COMMIT;")


def set_aside_in(folder: str) -> set[str]:
    """The names of the corrupt databases that were kept."""
    try:
        names = os.listdir(folder)
    except OSError:
        return set()
    return {name for name in names if name.startswith(f"{FILE_NAME}.corrupt-") and not name.endswith(("-wal", "-shm"))}


def _set_aside(path: str) -> None:
    kept = f"{path}.corrupt-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    for suffix in ("", "-wal", "-shm"):
        with suppress(FileNotFoundError):
            os.rename(path + suffix, kept + suffix)
