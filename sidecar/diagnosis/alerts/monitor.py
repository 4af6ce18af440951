"""Runs every detector on each observation, and keeps the open alerts. Each opens and closes once, across restarts."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from msgspec import structs

from sidecar.core.status import Alert, AlertKind
from sidecar.diagnosis.alerts import faults, holders, usage
from sidecar.diagnosis.alerts.detector import Debounced, Detector, DetectorInput
from sidecar.state.database import StateError
from sidecar.state.store import Store
from sidecar.watch.watcher import Observation

RETRY_SECONDS = 10.0  # each try blocks while the database is locked
MOST_PENDING = 1000


class AlertMonitor:
    """No method raises StateError: what cannot be written is written later."""

    def __init__(self, store: Store) -> None:
        self.config_errors = faults.ConfigErrors()
        self.failed_launches = faults.FailedLaunches()
        # These need a card's figures. While a card cannot be read, its alerts of these kinds stay as they are.
        self._memory_detectors: dict[AlertKind, Detector] = {
            "growth": usage.Growth(),
            "imbalance": Debounced(usage.imbalances, 20.0),
            "low_headroom": Debounced(usage.low_headroom, 4.0),
            "intruder": Debounced(holders.Intruders(), 3.5),
            "stray_context": Debounced(holders.stray_contexts, 1.5),  # a CUDA context takes a moment to reach its size
            "orphan": holders.orphans,
            "sleep_residue": holders.sleep_residues,
            "spill": Debounced(usage.spills, 4.0),
        }
        self._other_detectors: dict[AlertKind, Detector] = {
            "degraded": faults.degradations,
            "launch_failed": self.failed_launches,
            "gpu_lost": faults.LostGpus(),
            "config_invalid": self.config_errors,
        }
        self._open: dict[str, Alert] = {}
        self._store = store
        self._changes: deque[Alert] = deque(maxlen=MOST_PENDING)
        self._unsaved: deque[Alert] = deque(maxlen=MOST_PENDING)
        self._restored = False
        self._retry_at = 0.0
        self.flush()

    def update(self, observation: Observation) -> None:
        """An alert that is open already takes its newest figures, which is not reported as a change."""
        reading = observation.frame.reading
        inputs = DetectorInput(**structs.asdict(observation), open=self._open)
        found = {alert.key: alert for alert in self._detect(inputs)}
        for key in [key for key in self._open if key not in found]:
            self._changed(structs.replace(self._open.pop(key), closed=reading.time))
        for key, alert in found.items():
            known = self._open.get(key)
            self._open[key] = structs.replace(alert, opened=known.opened if known else reading.time)
            if not known:
                self._changed(self._open[key])
            elif known.count != alert.count:
                self._unsaved.append(self._open[key])
        if (self._unsaved or not self._restored) and reading.uptime >= self._retry_at and not self.flush():
            self._retry_at = reading.uptime + RETRY_SECONDS

    def alerts(self) -> list[Alert]:
        """The open ones, oldest first."""
        return list(self._open.values())

    def take_changes(self) -> list[Alert]:
        """The alerts that opened or closed since the last call, in order. One that closed has `closed` set."""
        changes = list(self._changes)
        self._changes.clear()
        return changes

    def flush(self) -> bool:
        """Writes what is not yet written. False if the store could not be used."""
        with suppress(StateError):
            if not self._restored:
                self._restore()
            while self._unsaved:
                self._store.save_alert(self._unsaved[0])
                self._unsaved.popleft()
            return True
        return False

    def _detect(self, inputs: DetectorInput) -> Iterator[Alert]:
        reading = inputs.frame.reading
        lost = {gpu.index for gpu in reading.gpus if gpu.error}
        for alert in inputs.open.values():
            if alert.kind in self._memory_detectors and (reading.error or alert.gpu in lost):
                yield alert
        if not reading.error:
            for detect in self._memory_detectors.values():
                yield from detect(inputs)
        for detect in self._other_detectors.values():
            yield from detect(inputs)

    def _restore(self) -> None:
        for alert in self._store.open_alerts():
            if newer := self._open.get(alert.key):  # it was raised again while the store could not be read
                self._unsaved.append(structs.replace(alert, closed=newer.opened))
            else:
                self._open[alert.key] = alert
        self._restored = True

    def _changed(self, alert: Alert) -> None:
        self._changes.append(alert)
        self._unsaved.append(alert)
