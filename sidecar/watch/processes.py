"""Records which processes belong to a launch, so that its orphans can be identified later."""

import os
import signal
import stat
from collections.abc import Iterable
from contextlib import suppress

from sidecar.core.readings import Process, ProcessId
from sidecar.core.records import LaunchRecord, Member, Role
from sidecar.engines.roles import role_of
from sidecar.host.process_table import ProcessTable

MOST_MEMBERS = 128


class System(ProcessTable):
    """What the watcher reads of processes, and does to them. Tests replace it to replay a launch."""

    def open_output(self, process: ProcessId) -> int | None:
        """A descriptor for the process's stdout if that is a regular file. Reading a pipe would consume it."""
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


class Members:
    """Keeps `Seen.members`: each process that uses a GPU, and those between it and the leader."""

    def __init__(self, record: LaunchRecord, system: System) -> None:
        self._record = record
        self._system = system
        self._members = {member.id: member for member in record.seen.members}
        self.roles: dict[int, Role] = {member.id.pid: member.role for member in record.seen.members}

    @property
    def ids(self) -> set[ProcessId]:
        return set(self._members)

    def update(self, users: Iterable[Process], *, leader_alive: bool) -> None:
        for process in users:
            known = self._members.get(process.id)
            if known.name != process.name if known else self._is_sure(process, leader_alive):
                self._add_with_ancestors(process)

    def any_alive(self, role: Role | None = None) -> bool:
        return any(self._system.is_alive(id) for id, member in self._members.items() if role in (None, member.role))

    def _is_sure(self, process: Process, leader_alive: bool) -> bool:
        record = self._record
        return (
            process.container in record.seen.containers
            or any(id == record.leader or id in self._members for id in (process.id, *process.ancestors))
            or (leader_alive and process.group == record.group)
        )

    def _add_with_ancestors(self, process: Process) -> None:
        lineage = [process]
        for ancestor in process.ancestors:
            above = self._system.process(ancestor.pid) if lineage[-1].id != self._record.leader else None
            if not above or above.id != ancestor or not self._is_inside(above):
                break
            lineage.append(above)
        below: Role = "other"
        for each in lineage:
            known = self._members.get(each.id)
            role = role_of(each.name, each.id == self._record.leader)
            if role == "other" and (below == "engine_core" or (known and known.role == "api_server")):
                role = "api_server"  # behind `uv run` or a script, or in a container, it is not the leader
            self._members[each.id] = Member(each.id, each.name, role)
            below = role
        self._publish()

    def _is_inside(self, process: Process) -> bool:
        """False for the init or subreaper that adopted an orphan: its other children are not members."""
        record = self._record
        in_container = process.container in record.seen.containers
        return in_container or process.id in self._members or record.leader in (process.id, *process.ancestors)

    def _publish(self) -> None:
        if len(self._members) > MOST_MEMBERS:
            living = [member for member in self._members.values() if self._system.is_alive(member.id)]
            self._members = {member.id: member for member in living[-MOST_MEMBERS:]}
        self._record.seen.members = sorted(self._members.values(), key=lambda member: (member.id.start, member.id.pid))
        self.roles = {member.id.pid: member.role for member in self._record.seen.members}
