"""The host's processes, as far as the watcher needs them. A replay puts its own in their place."""

import os
import signal
import stat
from contextlib import suppress

from sidecar.core.clock import boot_id
from sidecar.core.launches import Command
from sidecar.core.readings import Process, ProcessId
from sidecar.host import processes


class System:
    def boot(self) -> str:
        return boot_id()

    def is_alive(self, process: ProcessId) -> bool:
        return processes.is_alive(process)

    def process(self, pid: int) -> Process | None:
        return processes.read_process(pid)

    def command(self, pid: int) -> Command:
        return Command(
            argv=processes.command_line(pid),
            env=processes.environment(pid) or {},
            cwd=processes.working_directory(pid) or "/",
        )

    def children(self, pid: int) -> list[Process]:
        pids: list[int] = []
        with suppress(OSError):
            for thread in os.listdir(f"/proc/{pid}/task"):
                with suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb") as file:
                    pids += map(int, file.read().split())
        if not os.path.exists(f"/proc/{pid}/task/{pid}/children"):  # not every kernel has these lists
            pids = processes.all_pids()
        found = filter(None, map(processes.read_process, pids))
        return [child for child in found if child.ancestors and child.ancestors[0].pid == pid]

    def open_output(self, process: ProcessId) -> int | None:
        """A descriptor for the process's stdout if that is a regular file. Reading a pipe would steal its text."""
        path = f"/proc/{process.pid}/fd/1"
        try:
            if not stat.S_ISREG(os.stat(path).st_mode):
                return None
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        except OSError:
            return None
        if stat.S_ISREG(os.fstat(descriptor).st_mode) and self.is_alive(process):
            return descriptor
        os.close(descriptor)
        return None

    def send(self, process: ProcessId, number: signal.Signals) -> None:
        """Signals exactly this process, never a newer one with its PID. Raises OSError if that is not allowed."""
        with suppress(ProcessLookupError):
            handle = _handle_of(process.pid)
            try:
                if self.is_alive(process):
                    os.kill(process.pid, number) if handle is None else signal.pidfd_send_signal(handle, number)
            finally:
                if handle is not None:
                    os.close(handle)


def _handle_of(pid: int) -> int | None:
    try:
        return os.pidfd_open(pid)
    except (AttributeError, OSError):  # an old kernel, or a Python built without it
        return None
