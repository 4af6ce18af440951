"""Alerts about the host: a GPU or a driver that does not answer, and a config that cannot be used."""

from collections.abc import Iterator

from sidecar.core.secrets import mask_text
from sidecar.core.status import Alert
from sidecar.core.text import printable
from sidecar.diagnosis.alerts.detector import Debounced, DetectorInput

DRIVER_SECONDS = 10.0  # longer than one slow answer or a restart of the sampler

_CURE = "Look for Xid errors in the kernel's log (dmesg), and check power and cooling. It usually takes a reboot."


class LostGpus:
    def __init__(self) -> None:
        self._cards: dict[int, str] = {}
        self._lost_driver = Debounced(self._driver, DRIVER_SECONDS)

    def __call__(self, inputs: DetectorInput) -> Iterator[Alert]:
        yield from self._lost_driver(inputs)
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
        """Raises nothing on a host where no GPU was ever read."""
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

    def report(self, source: str, error: str | None, cure: str | None = None) -> None:
        """`error` is why `source` cannot be used, or None. The default cure is for a file that the user edits."""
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

    def __call__(self, inputs: DetectorInput) -> Iterator[Alert]:
        return iter(self._alerts.values())
