"""How long a model takes to start, from its watched launches."""

from collections.abc import Iterable

from sidecar.core.records import LaunchRecord

START_TIME_FACTOR = 1.2  # the next start may be this much slower than the last
WAKES = "wakes"  # the finding that marks a launch which only woke a sleeping engine


def is_wake(record: LaunchRecord) -> bool:
    return record.plan is not None and any(finding.code == WAKES for finding in record.plan.findings)


def last_start_seconds(history: Iterable[LaunchRecord]) -> float | None:
    """Of the newest cold start that became ready."""
    return next((each.seen.ready_after for each in history if each.seen.ready_after and not is_wake(each)), None)
