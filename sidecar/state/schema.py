"""The database's tables, one migration per version. A released migration is never edited."""

import sqlite3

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
]
VERSION = len(MIGRATIONS)


def version_of(connection: sqlite3.Connection) -> int:
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    return version


def migrate(connection: sqlite3.Connection) -> None:
    for version in range(version_of(connection), VERSION):
        connection.executescript(f"BEGIN IMMEDIATE; {MIGRATIONS[version]} PRAGMA user_version = {version + 1}; COMMIT;")
