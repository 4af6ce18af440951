"""Whether an engine sleeps, and what it keeps when it does: `Seen.asleep` and `GpuSeen.asleep`."""

from collections.abc import Mapping

from sidecar.core.records import LaunchRecord
from sidecar.core.units import MIB

STEADY_SECONDS = 6.0
STEADY_WITHIN = 32 * MIB
WAKING_RISE = 512 * MIB


class Sleep:
    def __init__(self, record: LaunchRecord) -> None:
        self.least_kept: dict[int, int] = {}  # by GPU, over this launch's earlier sleeps
        self.is_measured = record.seen.asleep  # `GpuSeen.asleep` is of this sleep
        self._record = record
        self._engine_tells = False
        self._level: dict[int, int] = {}
        self._level_since = 0.0

    def reported(self, asleep: bool) -> None:
        self._engine_tells = True
        self._set(asleep)

    def measure(self, now: float, own: Mapping[int, int], *, is_stopping: bool) -> None:
        record, seen = self._record, self._record.seen
        if not own:
            return
        if not seen.asleep:
            awake = sum(gpu.at_ready or 0 for gpu in seen.gpus)
            is_asked_for = any(word.replace("_", "-") == "--enable-sleep-mode" for word in record.argv)
            may_sleep = record.wakes or record.sleep_mode or is_asked_for
            # An engine that is ending shrinks too, but a sleeper keeps a context on each of its cards.
            is_whole = not is_stopping and all(own.get(gpu.index) for gpu in seen.gpus if gpu.at_ready)
            self._set(may_sleep and is_whole and not self._engine_tells and sum(own.values()) < awake / 2)
        elif self._level and any(size > self._level.get(gpu, size) + WAKING_RISE for gpu, size in own.items()):
            self._set(False)
        elif any(abs(size - self._level.get(gpu, -STEADY_WITHIN)) >= STEADY_WITHIN for gpu, size in own.items()):
            self._level, self._level_since = dict(own), now
        elif now - self._level_since >= STEADY_SECONDS:
            self.is_measured = True
            for gpu in seen.gpus:
                gpu.asleep = own.get(gpu.index, gpu.asleep)

    def _set(self, asleep: bool) -> None:
        seen = self._record.seen
        if asleep == seen.asleep:
            return
        seen.asleep, self.is_measured, self._level = asleep, False, {}
        for gpu in seen.gpus:
            if gpu.asleep is not None:
                self.least_kept[gpu.index] = min(gpu.asleep, self.least_kept.get(gpu.index, gpu.asleep))
