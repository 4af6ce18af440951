"""A copy of the database to look at. Opening the real one would create, migrate or set it aside."""

import os
import sqlite3
from contextlib import closing
from urllib.parse import quote

from sidecar.state import database, schema


def copy_state(folder: str, scratch: str) -> tuple[str, str] | None:
    """Puts the database of `folder`, if it has one, into `scratch`. Returns what is wrong with it, and the fix."""
    path = os.path.join(folder, database.FILE_NAME)
    if not os.path.exists(path):
        return None
    # Even a reader leaves a write-ahead log behind, unless it is told that nobody is writing.
    mode = "mode=ro" if os.path.exists(f"{path}-wal") else "immutable=1"
    try:
        with closing(sqlite3.connect(f"file:{quote(os.fsencode(path))}?{mode}", database.BUSY_SECONDS, uri=True)) as db:
            db.execute("BEGIN")  # or the copy would wait for a lock without a limit
            if (version := schema.version_of(db)) > schema.VERSION:
                return f"{path} is from a newer release (format {version}).", "Upgrade the sidecar."
            if (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(" ".join(verdict.split()))
            with closing(sqlite3.connect(os.path.join(scratch, database.FILE_NAME))) as copy:
                db.backup(copy)
    except sqlite3.Error as error:
        if database.is_corruption(error):
            return f"{path} is corrupt: {error}.", "Move it away. The sidecar then starts a new one, and learns afresh."
        return f"{path} cannot be read: {error}.", "Check its owner and mode, and end any program that keeps it locked."
    return None
