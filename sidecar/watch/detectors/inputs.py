"""What detectors look at, and the pieces that they share."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import Struct

from sidecar.core.readings import Holder
from sidecar.core.records import LaunchRecord, Stray
from sidecar.core.status import Alert, AlertKind
from sidecar.core.text import printable
from sidecar.core.units import size_text
from sidecar.watch.frame import Frame
from sidecar.watch.tracker import LaunchTracker

MOST_NAMED = 4


class DetectorInput(Struct):
    frame: Frame
    trackers: Sequence[LaunchTracker]
    serving: Sequence[LaunchTracker]  # ready, awake, and not on their way out
    latest: Mapping[str, LaunchRecord]
    open: Mapping[str, Alert]


class Patience:
    """Lets a condition through once it has lasted, so that a passing state raises nothing."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._since: dict[str, float] = {}

    def lasting(self, alerts: Iterable[Alert], inputs: DetectorInput) -> Iterator[Alert]:
        now, found = inputs.frame.now, list(alerts)
        self._since = {alert.key: self._since.get(alert.key, now) for alert in found}
        return (alert for alert in found if alert.key in inputs.open or now - self._since[alert.key] >= self._seconds)


def key_of(kind: AlertKind, record: LaunchRecord, part: object = "") -> str:
    """Built on the leader, since a record's ID changes if the database is replaced."""
    return f"{kind}:{record.leader.pid}@{record.leader.start:.2f}:{part}"


def about(
    record: LaunchRecord,
    kind: AlertKind,
    problem: str,
    cure: str,
    *,
    part: object = "",
    gpu: int | None = None,
    pid: int | None = None,
    size: int | None = None,
) -> Alert:
    return Alert(
        key=key_of(kind, record, part),
        kind=kind,
        model=record.model,
        launch=record.id,
        gpu=gpu,
        pid=pid,
        bytes=size,
        message=printable(f"{record.model}: {problem}"),
        cure=printable(cure),
    )


def process_text(process: Holder | Stray) -> str:
    return f"{process.name} (pid {process.pid})"


def processes_text(processes: Sequence[Holder | Stray]) -> str:
    return listed([f"{process_text(process)} {size_text(process.bytes)}" for process in processes])


def listed(items: Sequence[str], most: int = MOST_NAMED) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more
