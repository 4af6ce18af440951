"""All the detectors together."""

from collections.abc import Iterator

from sidecar.core.status import Alert
from sidecar.watch.detectors.drift import Growth, Imbalance, LowHeadroom
from sidecar.watch.detectors.holders import Intruders, StrayContexts, orphans, sleep_residues
from sidecar.watch.detectors.host import ConfigErrors, LostGpus
from sidecar.watch.detectors.launches import degradations, failures
from sidecar.watch.detectors.scene import Scene

_OF_MEMORY = ("growth", "imbalance", "intruder", "low_headroom", "orphan", "stray_context", "sleep_residue")


class Panel:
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

    def detect(self, scene: Scene) -> Iterator[Alert]:
        """Every condition that holds now. What is open on a card that cannot be read stays open."""
        reading = scene.frame.reading
        lost = {gpu.index for gpu in reading.gpus if gpu.error}
        for alert in scene.open.values():
            if alert.kind in _OF_MEMORY and (reading.error or alert.gpu in lost):
                yield alert
        if not reading.error:
            for detect in self._of_memory:
                yield from detect(scene)
        yield from degradations(scene)
        yield from failures(scene)
        yield from self._lost_gpus.detect(scene)
        yield from self.config_errors.detect()
