"""Which launch a process belongs to."""

from collections.abc import Sequence

from sidecar.core.readings import Process
from sidecar.core.records import LaunchRecord


def owner_of(process: Process, records: Sequence[LaunchRecord]) -> LaunchRecord | None:
    """Among records of this boot, oldest first. The nearest leader wins; weaker ties count only without one."""
    for relative in (process.id, *process.ancestors):
        for record in reversed(records):
            if relative in (record.leader, record.planned_by):
                return record
    return next((record for record in reversed(records) if _is_left_behind_by(process, record)), None)


def _is_left_behind_by(process: Process, record: LaunchRecord) -> bool:
    lineage = (process.id, *process.ancestors)
    if process.container in record.seen.containers or any(member.id in lineage for member in record.seen.members):
        return True
    # Orphans keep their group. If a newer process leads a group of that number, the number has been reused.
    reused = any(relative.pid == record.group for relative in lineage)
    return process.group == record.group and process.id.start >= record.leader.start and not reused
