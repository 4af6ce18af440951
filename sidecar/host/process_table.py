"""Other processes, through psutil, for the commands and the daemon. `exec` avoids the import, and uses `processes`.

A process may end at any moment or belong to another user, so each function has an answer for "cannot be read".
"""

from collections.abc import Callable
from typing import TypeVar

import psutil

from sidecar.core.clock import boot_id
from sidecar.core.launches import Command
from sidecar.core.readings import Process, ProcessId
from sidecar.host import processes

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


class ProcessTable:
    """The host's processes behind one object, so that a test can put a scripted table in its place."""

    def boot(self) -> str:
        return boot_id()

    def is_alive(self, process: ProcessId) -> bool:
        return processes.is_alive(process)

    def process(self, pid: int) -> Process | None:
        return processes.read_process(pid)

    def command(self, pid: int) -> Command:
        return Command(
            argv=command_line(pid),
            env=environment(pid) or {},
            cwd=working_directory(pid) or "/",
        )

    def children(self, pid: int) -> list[Process]:
        return list(filter(None, map(processes.read_process, child_pids(pid))))

    def listening_ports(self, pid: int) -> set[int]:
        sockets = _read(pid, lambda process: process.net_connections("tcp")) or []
        return {each.laddr.port for each in sockets if each.laddr and each.status == psutil.CONN_LISTEN}
