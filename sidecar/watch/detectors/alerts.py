"""The open alerts. Each opens once and closes once, also across a restart."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress

from msgspec import structs

from sidecar.core.readings import Reading
from sidecar.core.secrets import mask_text
from sidecar.core.status import Alert
from sidecar.core.text import printable
from sidecar.state.database import StateError
from sidecar.state.store import Store
from sidecar.watch.detectors.drift import Growth, Imbalance, LowHeadroom
from sidecar.watch.detectors.holders import Intruders, StrayContexts, orphans, sleep_residues
from sidecar.watch.detectors.inputs import DetectorInput, Patience
from sidecar.watch.detectors.launches import degradations, failures

DRIVER_SECONDS = 10.0  # one slow answer or a restart of the sampler is no loss

_CURE = "Look for Xid errors in the kernel's log (dmesg), and check power and cooling. It usually takes a reboot."


class LostGpus:
    def __init__(self) -> None:
        self._cards: dict[int, str] = {}
        self._patience = Patience(DRIVER_SECONDS)

    def detect(self, inputs: DetectorInput) -> Iterator[Alert]:
        yield from self._patience.lasting(self._driver(inputs), inputs)
        reading = inputs.frame.reading
        if reading.error:
            yield from (alert for alert in inputs.open.values() if alert.kind == "gpu_lost" and alert.gpu is not None)
            return
        listed = {gpu.index: gpu for gpu in reading.gpus}
        self._cards |= {gpu.index: gpu.name for gpu in reading.gpus if not gpu.error}
        for index in self._cards | listed:
            if error := listed[index].error if index in listed else "the driver no longer lists it":
                yield self._card(index, error, inputs)

    def _driver(self, inputs: DetectorInput) -> Iterator[Alert]:
        """A host that never had a GPU has lost none."""
        key, error = "gpu_lost:driver", inputs.frame.reading.error
        if error and (self._cards or key in inputs.open):
            cure = "After a driver upgrade, reboot. Otherwise see whether nvidia-smi works. Launches run as written."
            yield Alert(key=key, kind="gpu_lost", message=printable(f"No GPU can be read: {error}"), cure=cure)

    def _card(self, index: int, error: str, inputs: DetectorInput) -> Alert:
        users = [each.record for each in inputs.trackers if index in each.footprint.gpus and not each.has_gone]
        name = f" ({self._cards[index]})" if index in self._cards else ""
        used = f" It was in use by {', '.join(record.model for record in users)}." if users else ""
        return Alert(
            key=f"gpu_lost:{index}",
            kind="gpu_lost",
            gpu=index,
            model=users[0].model if users else None,
            launch=users[0].id if users else None,
            message=printable(f"GPU{index}{name} cannot be read: {error.rstrip('.')}.{used}"),
            cure=_CURE,
        )


class ConfigErrors:
    def __init__(self) -> None:
        self._alerts: dict[str, Alert] = {}

    def report(self, source: str, error: str | None, cure: str | None) -> None:
        key = f"config_invalid:{printable(source)}"
        if error is None:
            self._alerts.pop(key, None)
            return
        self._alerts[key] = Alert(
            key=key,
            kind="config_invalid",
            message=printable(mask_text(error if source in error else f"{source}: {error}")),
            cure=cure or "Correct the file and save it. Until then the last good one stays in force.",
        )

    def detect(self) -> Iterator[Alert]:
        return iter(self._alerts.values())


_OF_MEMORY = ("growth", "imbalance", "intruder", "low_headroom", "orphan", "stray_context", "sleep_residue")


class Detectors:
    def __init__(self) -> None:
        self.config_errors = ConfigErrors()
        self._lost_gpus = LostGpus()
        self._of_memory = (
            Growth().detect,
            Imbalance().detect,
            LowHeadroom().detect,
            Intruders().detect,
            StrayContexts().detect,
            orphans,
            sleep_residues,
        )

    def detect(self, inputs: DetectorInput) -> Iterator[Alert]:
        """Every condition that holds now. What is open on a card that cannot be read stays open."""
        reading = inputs.frame.reading
        lost = {gpu.index for gpu in reading.gpus if gpu.error}
        for alert in inputs.open.values():
            if alert.kind in _OF_MEMORY and (reading.error or alert.gpu in lost):
                yield alert
        if not reading.error:
            for detect in self._of_memory:
                yield from detect(inputs)
        yield from degradations(inputs)
        yield from failures(inputs)
        yield from self._lost_gpus.detect(inputs)
        yield from self.config_errors.detect()


RETRY_SECONDS = 10.0  # a locked database makes each try wait
MOST_PENDING = 1000


class OpenAlerts:
    def __init__(self, store: Store) -> None:
        self.open: dict[str, Alert] = {}
        self._store = store
        self._changes: deque[Alert] = deque(maxlen=MOST_PENDING)
        self._unsaved: deque[Alert] = deque(maxlen=MOST_PENDING)
        self._restored = False
        self._retry_at = 0.0
        with suppress(StateError):
            self.flush()

    def update(self, current: Iterable[Alert], reading: Reading) -> None:
        """`current` has every condition that holds now. An open alert takes its newest figures, with no event."""
        found = {alert.key: alert for alert in current}
        for key in [key for key in self.open if key not in found]:
            self._changed(structs.replace(self.open.pop(key), closed=reading.time))
        for key, alert in found.items():
            known = self.open.get(key)
            self.open[key] = structs.replace(alert, opened=known.opened if known else reading.time)
            if not known:
                self._changed(self.open[key])
        if (self._unsaved or not self._restored) and reading.uptime >= self._retry_at:
            try:
                self.flush()
            except StateError:
                self._retry_at = reading.uptime + RETRY_SECONDS

    def take_changes(self) -> list[Alert]:
        changes = list(self._changes)
        self._changes.clear()
        return changes

    def flush(self) -> None:
        if not self._restored:
            self._restore()
        while self._unsaved:
            self._store.save_alert(self._unsaved[0])
            self._unsaved.popleft()

    def _restore(self) -> None:
        for alert in self._store.open_alerts():
            if newer := self.open.get(alert.key):  # it was raised again while the store could not be read
                self._unsaved.append(structs.replace(alert, closed=newer.opened))
            else:
                self.open[alert.key] = alert
        self._restored = True

    def _changed(self, alert: Alert) -> None:
        self._changes.append(alert)
        self._unsaved.append(alert)
