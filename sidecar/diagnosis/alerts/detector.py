"""What a detector is given, and the helpers with which it builds alerts. A detector does no I/O."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from sidecar.core.readings import Holder
from sidecar.core.records import LaunchRecord, Stray
from sidecar.core.status import Alert, AlertKind
from sidecar.core.text import printable
from sidecar.watch.watcher import Observation


class DetectorInput(Observation):
    open: Mapping[str, Alert]  # by key


Detector = Callable[[DetectorInput], Iterable[Alert]]  # gives every alert whose condition holds now


class Debounced:
    """A detector whose alerts open only once their condition has held for `seconds`."""

    def __init__(self, detector: Detector, seconds: float) -> None:
        self._detector = detector
        self._seconds = seconds
        self._since: dict[str, float] = {}

    def __call__(self, inputs: DetectorInput) -> Iterator[Alert]:
        now, found = inputs.frame.now, list(self._detector(inputs))
        self._since = {alert.key: self._since.get(alert.key, now) for alert in found}
        return (alert for alert in found if alert.key in inputs.open or now - self._since[alert.key] >= self._seconds)


def key_of(kind: AlertKind, record: LaunchRecord, part: object = "") -> str:
    """The key names the leader process, since a record's ID changes if the database is replaced."""
    return f"{kind}:{record.leader.pid}@{record.leader.start:.2f}:{part}"


def launch_alert(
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
