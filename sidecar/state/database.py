"""Opening the database safely, whatever state it is in and whoever else opens it."""

import os
import sqlite3
import time
from contextlib import suppress

from sidecar.core.paths import locked_folder
from sidecar.state import schema

FILE_NAME = "state.db"
BUSY_SECONDS = 2.0  # every transaction is tiny, so a longer wait means that the holder is stuck


class StateError(Exception):
    """The state cannot be read or written. Launches go on without it."""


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
    schema.migrate(connection)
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
        version = schema.version_of(connection)
        if version < 0:
            raise sqlite3.DatabaseError("its format number is damaged")
        if version > schema.VERSION:
            raise StateError(f"{path} is from a newer release (format {version}); upgrade the sidecar to use it")
        if version < schema.VERSION:
            connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
            connection.execute("PRAGMA journal_mode = WAL")
            schema.migrate(connection)
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute("PRAGMA foreign_keys = ON")
    except BaseException:
        connection.close()
        raise
    return connection


def _set_aside(path: str) -> None:
    kept = f"{path}.corrupt-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    for suffix in ("", "-wal", "-shm"):
        with suppress(FileNotFoundError):
            os.rename(path + suffix, kept + suffix)
