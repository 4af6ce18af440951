"""What psutil does not give of a process (start ticks, cgroup, namespace), and what `exec` reads without importing it.

Any process may end between two reads.
"""

import os
from collections.abc import Callable, Collection, Iterable

from msgspec import Struct

from sidecar.core.readings import Process, ProcessId
from sidecar.core.text import printable

_TICKS = os.sysconf("SC_CLK_TCK")
_DEEPEST_ANCESTRY = 32
_CONTAINER_ID_LENGTH = 64
_KERNEL_NAME_LENGTH = 15
_CHUNK = 16384
_MONITOR = b"conmon"
_FIRST_NAMESPACE = "pid:[4026531836]"  # the kernel's PROC_PID_INIT_INO
_PID_LIMIT = 2**22


class _Stat(Struct):
    id: ProcessId
    name: bytes
    parent: int
    group: int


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
    return _Stat(ProcessId(pid, int(fields[19]) / _TICKS), head.partition(b"(")[2], int(fields[1]), int(fields[2]))


def identify(pid: int) -> ProcessId | None:
    found = _stat(pid)
    return found.id if found else None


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
            identity, parent = found.id, found.parent
            ancestors: list[ProcessId] = []
            while parent and len(ancestors) < _DEEPEST_ANCESTRY and (above := stat(parent)):
                ancestors.append(above.id)
                parent = above.parent
            if identity in self._containers:
                container = self._containers[identity]
            else:  # where Podman may make no cgroup, a container's processes are still below its monitor
                lineage = filter(None, (stat(each.pid) for each in (identity, *ancestors)))
                monitor = next((each.id.pid for each in lineage if each.name == _MONITOR), None)
                container = _container(pid) or (monitor_option(monitor, "-c") if monitor else None)
            processes[pid] = Process(identity, _full_name(pid, found.name), found.group, tuple(ancestors), container)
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


def monitor_option(pid: int, option: str) -> str | None:
    """Podman's monitor of a container has the container's ID after `-c`, and its name after `-n`."""
    argv = command_line(pid)
    is_monitor = argv and os.fsencode(os.path.basename(argv[0])) == _MONITOR
    return argv[argv.index(option) + 1] if is_monitor and option in argv[:-1] else None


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
    return any((found := _stat(pid)) and found.group == group for pid in all_pids())  # zombies answer the signal too


def _in_first_namespace() -> bool:
    try:
        return os.readlink("/proc/self/ns/pid") == _FIRST_NAMESPACE
    except OSError:
        return False


def _exists(pid: int) -> bool:
    """True for a zombie too, and for a process that /proc hides from this user."""
    if not 0 < pid <= _PID_LIMIT:
        return False
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def has_gpu_open(pid: int) -> bool | None:
    """None where it cannot be told: another user's process, or one that is ending."""
    folder = f"/proc/{pid}/fd"
    try:
        names = os.listdir(folder)
        return any(_target(f"{folder}/{name}").startswith("/dev/nvidia") for name in names) if names else None
    except OSError:
        return None


def _target(link: str) -> str:
    try:
        return os.readlink(link)
    except FileNotFoundError:
        return ""


class PidFilter:
    """Keeps the PIDs that name the same process here as in NVML. In a container, NVML's may be the host's.

    `foreign` says that they are. It stays as it is while no GPU has a user.
    """

    def __init__(self) -> None:
        self._nested = not _in_first_namespace()
        # NVML opens the driver's device files. Where we cannot see even our own, their absence proves nothing.
        self._devices_show = self._nested and bool(has_gpu_open(os.getpid()))
        self._genuine: dict[int, ProcessId] = {}
        self.foreign = False

    def genuine(
        self, listed: Collection[int], found: dict[int, Process], list_again: Callable[[], Collection[int]]
    ) -> dict[int, Process]:
        """Those of `found` that are the processes NVML means. Updates `foreign`."""
        genuine = {pid: process for pid, process in found.items() if self._is_genuine(process.id)}
        if genuine:
            self.foreign = False
        elif not self.foreign and listed and all(self._is_foreign(pid, pid in found) for pid in listed):
            self.foreign = not set(listed).isdisjoint(list_again())  # otherwise they had only just ended
        ended = {pid: known for pid, known in self._genuine.items() if pid in listed}
        self._genuine = ended | {pid: process.id for pid, process in genuine.items()}
        return genuine

    def _is_genuine(self, process: ProcessId) -> bool:
        if not self._devices_show or self._genuine.get(process.pid) == process:
            return True
        is_open = has_gpu_open(process.pid)
        return not self.foreign if is_open is None else is_open

    def _is_foreign(self, pid: int, matches_local_process: bool) -> bool:
        if not self._nested:
            return pid > _PID_LIMIT  # any other is a dead process that the driver still lists
        return pid not in self._genuine and (matches_local_process or not _exists(pid))
