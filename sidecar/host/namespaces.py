"""Whether NVML's PIDs are those of this PID namespace. In a container they may be the host's."""

import os
from collections.abc import Callable, Collection

from sidecar.core.readings import Process, ProcessId

_FIRST_NAMESPACE = "pid:[4026531836]"  # the kernel's PROC_PID_INIT_INO
_PID_LIMIT = 2**22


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
    """Keeps the PIDs that name the same process here as in NVML. `foreign` stays as it is while no GPU has a user."""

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
