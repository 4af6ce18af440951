"""What psutil does not give of a process (start ticks, cgroup, namespace), and what `exec` reads without importing it.

Any process may end between two reads.
"""

import os
from collections.abc import Iterable

from sidecar.core.readings import Process, ProcessId
from sidecar.core.text import printable

_TICKS = os.sysconf("SC_CLK_TCK")
_DEEPEST_ANCESTRY = 32
_CONTAINER_ID_LENGTH = 64
_KERNEL_NAME_LENGTH = 15
_CHUNK = 16384

_Stat = tuple[ProcessId, bytes, int, int]  # a live process's identity, name, parent and group


def _read(pid: int, name: str) -> bytes | None:
    """Without a file object, to keep the daemon's most frequent call cheap."""
    try:
        descriptor = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
        try:
            content = b""
            while chunk := os.read(descriptor, _CHUNK):
                content += chunk
            return content
        finally:
            os.close(descriptor)
    except OSError:
        return None


def _stat(pid: int) -> _Stat | None:
    head, _, tail = (_read(pid, "stat") or b"").rpartition(b")")
    fields = tail.split()
    # A zombie main thread with other threads left is still letting go of its memory.
    if len(fields) < 20 or (fields[0] in b"ZX" and int(fields[17]) <= 1):
        return None
    return ProcessId(pid, int(fields[19]) / _TICKS), head.partition(b"(")[2], int(fields[1]), int(fields[2])


def identify(pid: int) -> ProcessId | None:
    found = _stat(pid)
    return found[0] if found else None


def is_alive(process: ProcessId) -> bool:
    return identify(process.pid) == process


class ProcessReader:
    """For repeated readings: it reads each process's cgroup only once."""

    def __init__(self) -> None:
        self._containers: dict[ProcessId, str | None] = {}

    def read(self, pids: Iterable[int]) -> dict[int, Process]:
        stats: dict[int, _Stat | None] = {}  # an engine's workers share all their ancestors

        def stat(pid: int) -> _Stat | None:
            if pid not in stats:
                stats[pid] = _stat(pid)
            return stats[pid]

        processes = {}
        for pid in pids:
            if not (found := stat(pid)):
                continue
            identity, name, parent, group = found
            ancestors: list[ProcessId] = []
            while parent and len(ancestors) < _DEEPEST_ANCESTRY and (above := stat(parent)):
                ancestors.append(above[0])
                parent = above[2]
            container = self._containers[identity] if identity in self._containers else _container(pid)
            processes[pid] = Process(identity, _full_name(pid, name), group, tuple(ancestors), container)
        self._containers = {process.id: process.container for process in processes.values()}
        return processes


def read_process(pid: int) -> Process | None:
    return ProcessReader().read([pid]).get(pid)


def _full_name(pid: int, short: bytes) -> str:
    """The kernel keeps 15 bytes of a name, which loses the rank in `VLLM::Worker_TP3`."""
    if len(short) == _KERNEL_NAME_LENGTH:
        title = os.path.basename((_read(pid, "cmdline") or b"").partition(b"\0")[0].strip())
        if title.startswith(short):
            short = (short + title[len(short) :].partition(b" ")[0])[:64]
    return printable(short.decode(errors="surrogateescape"))


def _container(pid: int) -> str | None:
    text = (_read(pid, "cgroup") or b"").decode(errors="replace")
    for part in text.replace("\n", "/").split("/"):
        word = part.removesuffix(".scope").rpartition("-")[2]
        if len(word) == _CONTAINER_ID_LENGTH and not word.strip("0123456789abcdef"):
            return word
    return None


def innermost_pid(pid: int) -> int:
    """The PID that a process in a container has in its own namespace."""
    lines = (_read(pid, "status") or b"").splitlines()
    return next((int(line.split()[-1]) for line in lines if line.startswith(b"NSpid:")), pid)


def command_line(pid: int) -> list[str]:
    raw = _read(pid, "cmdline")
    return [os.fsdecode(word) for word in raw.removesuffix(b"\0").split(b"\0")] if raw else []


def environment(pid: int) -> dict[str, str] | None:
    """As the process received it. None for another user's."""
    if (raw := _read(pid, "environ")) is None:
        return None
    pairs = (os.fsdecode(entry).partition("=") for entry in raw.split(b"\0"))
    return {name: value for name, equals, value in pairs if name and equals}


def working_directory(pid: int) -> str | None:
    try:
        return os.readlink(f"/proc/{pid}/cwd")
    except OSError:
        return None


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def group_is_alive(group: int) -> bool:
    """Whether any process is left in a process group."""
    try:
        os.killpg(group, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return any((found := _stat(pid)) and found[3] == group for pid in all_pids())  # zombies answer the signal too
