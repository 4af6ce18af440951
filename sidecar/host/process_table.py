"""Other processes, through psutil, for the commands and the daemon. `exec` avoids the import, and uses `processes`.

A process may end at any moment or belong to another user, so each function has an answer for "cannot be read".
"""

from collections.abc import Callable
from typing import TypeVar

import psutil

T = TypeVar("T")


def _read(pid: int, reader: Callable[[psutil.Process], T]) -> T | None:
    try:
        return reader(psutil.Process(pid))
    except (psutil.Error, OSError):
        return None


def all_pids() -> list[int]:
    return psutil.pids()


def command_line(pid: int) -> list[str]:
    return _read(pid, psutil.Process.cmdline) or []


def environment(pid: int) -> dict[str, str] | None:
    """As the process received it."""
    return _read(pid, psutil.Process.environ)


def working_directory(pid: int) -> str | None:
    return _read(pid, psutil.Process.cwd) or None


def owner(pid: int) -> int | None:
    """The effective user's ID."""
    return _read(pid, lambda process: process.uids().effective)


def child_pids(pid: int) -> list[int]:
    return [child.pid for child in _read(pid, psutil.Process.children) or []]
