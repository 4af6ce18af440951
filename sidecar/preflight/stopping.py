"""Notices a stop that sends no signal.

With a `cmdStop`, llama-swap stops a starting model by running that command, and kills the wrapper five seconds later.
Its API says "starting" all the while. A container started in between would outlive its client, so at any sign of the
command the wrapper holds still for those seconds. If it is alive after them, it was not meant, and the launch goes on.
"""

import time
from collections.abc import Callable

from sidecar.core.clock import uptime
from sidecar.core.readings import ProcessId
from sidecar.host import processes
from sidecar.preflight.swap_side import SwapSide

_KILLED_WITHIN = 5.5
_LONGEST_HOLD = 35.0  # a model that needs no health check counts as ready, and is given longer to stop
_TOO_QUICK_TO_STOP = 0.3
_CHILD_FAULTS_FIELD = 8


class StopWatch:
    def __init__(self, swap: SwapSide, leader: ProcessId) -> None:
        self._swap = swap
        self._leader = leader
        self._began = uptime()
        self._reaped = self._reaped_so_far()
        self._reaped_at: float | None = None

    def note(self) -> None:
        """Call this often: the sooner a sign is seen, the sooner its seconds are over."""
        if (reaped := self._reaped_so_far()) != self._reaped:
            self._reaped, self._reaped_at = reaped, uptime()

    def hold_if_stopped(self, model: str, allow: Callable[[float], None]) -> None:
        if not self._swap.process or uptime() - self._began < _TOO_QUICK_TO_STOP:
            return
        entry = self._swap.entry(model)
        if not entry or not entry.stop_command:
            return
        self.note()
        if self._is_running(entry.stop_command):
            self._reaped_at = uptime()
        until = (self._reaped_at or -_KILLED_WITHIN) + _KILLED_WITHIN
        if (self._swap.states() or {}).get(model) == "stopping":
            until = uptime() + _LONGEST_HOLD
        if (seconds := until - uptime()) > 0:
            allow(seconds)
            time.sleep(seconds)

    def _reaped_so_far(self) -> bytes | None:
        """The page faults of llama-swap's finished children, which rise with each one, however briefly it ran."""
        if not self._swap.process:
            return None
        try:
            with open(f"/proc/{self._swap.process.pid}/stat", "rb") as file:
                return file.read().rpartition(b")")[2].split()[_CHILD_FAULTS_FIELD]
        except (OSError, IndexError):
            return None

    def _is_running(self, stop_command: str) -> bool:
        from sidecar.swap.splitting import split_command

        # A script's command line starts with its interpreter, so only the arguments are compared.
        words = split_command(stop_command.replace("${PID}", str(self._leader.pid)))
        swap = self._swap.process
        for pid in processes.all_pids():
            line = processes.command_line(pid)
            if words and line and line[len(line) - len(words) + 1 :] == words[1:] and pid != self._leader.pid:
                found = processes.read_process(pid)
                is_new = found is not None and found.id.start >= self._leader.start
                if found and swap and is_new and [parent.pid for parent in found.ancestors[:1]] == [swap.pid]:
                    return True
        return False
