"""The one thing that the watcher may do to a process, and only with `end_orphans`."""

import signal
from collections.abc import Iterable

from sidecar.core.readings import Process, ProcessId
from sidecar.core.records import LaunchRecord
from sidecar.core.text import printable
from sidecar.watch.follower import Follower
from sidecar.watch.frame import Frame
from sidecar.watch.system import System

KILL_AFTER = 10.0  # seconds from SIGTERM to SIGKILL


class OrphanEnder:
    def __init__(self, system: System) -> None:
        self.notes: list[str] = []
        self._system = system
        self._kill_at: dict[ProcessId, float] = {}

    def step(self, frame: Frame, followers: Iterable[Follower]) -> None:
        due: dict[ProcessId, float] = {}
        for follower in followers:
            record = follower.record
            if frame.phases.get(record.id) != "orphan" or not record.wrapped or record.wakes:
                continue
            pids = {holder.pid for holders in frame.held_by(record.id).values() for holder in holders}
            for pid, process in frame.reading.processes.items():
                if pid in pids and _is_surely_of(process, record, follower.members.ids):
                    due[process.id] = self._end(process, record, frame.now)
        self._kill_at = due

    def _end(self, process: Process, record: LaunchRecord, now: float) -> float:
        """Returns when the next signal is due."""
        kill_at = self._kill_at.get(process.id)
        if kill_at is not None and now < kill_at:
            return kill_at
        number = signal.SIGTERM if kill_at is None else signal.SIGKILL
        orphan = f"{process.name} (pid {process.id.pid}), an orphan of {printable(record.model)}"
        try:
            self._system.send(process.id, number)
        except OSError as error:
            self.notes.append(f"cannot end {orphan}: {error.strerror}")
            return float("inf")
        self.notes.append(f"sent {number.name} to {orphan}")
        return now + KILL_AFTER if kill_at is None else float("inf")


def _is_surely_of(process: Process, record: LaunchRecord, known: set[ProcessId]) -> bool:
    """Members only: a process group's number can be reused, so that tie alone is not enough.

    A container is left to its runtime: it may be serving well after its client has gone.
    """
    return process.container not in record.seen.containers and process.id in known
