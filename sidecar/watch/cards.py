"""Keeps, for each card, the range of its desktop and how far others' memory moved while engines started on it."""

from collections.abc import Sequence

from sidecar.core.learned import CardPeriod
from sidecar.core.readings import HeldGpu, ProcessId, size_of
from sidecar.core.records import LaunchRecord
from sidecar.core.units import MIB
from sidecar.state.database import StateError
from sidecar.state.learning import is_wake
from sidecar.state.store import Store
from sidecar.watch.frame import Frame

MOST_PERIODS = 20
LONGEST_PERIOD = 86400.0
RETRY_SECONDS = 30.0
_WORTH_WRITING = 32 * MIB


class CardRecorder:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._periods: dict[str, list[CardPeriod]] = {}  # by UUID, newest first
        self._launches: dict[str, set[ProcessId]] = {}  # that have begun a period
        self._unsaved: set[str] = set()
        self._retry_at = 0.0

    def step(self, frame: Frame, records: Sequence[LaunchRecord]) -> None:
        """`records` are the launches that are being followed."""
        if frame.now < self._retry_at:
            return
        try:
            for card in frame.gpus.values():
                if not (card.error or card.unified):
                    launches = [each for each in records if _starts_on(card.index, each)]
                    self._note(card, launches, frame.reading.time)
            for uuid in sorted(self._unsaved):
                self._store.save_card_periods(uuid, self._periods[uuid])
                self._unsaved.remove(uuid)
        except StateError:  # the launches' own records report this
            self._retry_at = frame.now + RETRY_SECONDS

    def _note(self, card: HeldGpu, launches: list[LaunchRecord], time: float) -> None:
        uuid, leaders = card.uuid, {record.leader for record in launches}
        if uuid not in self._periods:
            self._periods[uuid], self._launches[uuid] = self._store.card_periods().get(uuid, []), leaders
        periods = self._periods[uuid]
        desktop = size_of([holder for holder in card.holders if holder.kind == "desktop"])
        if not periods or leaders - self._launches[uuid] or abs(time - periods[0].began) > LONGEST_PERIOD:
            periods[:] = [CardPeriod(time, desktop, desktop), *periods[: MOST_PERIODS - 1]]
            self._unsaved.add(uuid)
        self._launches[uuid], period = leaders, periods[0]

        # A desktop that starts or ends has not moved, so readings without one do not count.
        low, high = min(filter(None, (period.desktop_low, desktop)), default=0), max(period.desktop_high, desktop)
        latest = max(launches, key=lambda record: record.began, default=None)
        is_its_period = latest is not None and time - latest.time < LONGEST_PERIOD
        moved = max(period.moved, latest.seen.moved.get(card.index, 0) if latest and is_its_period else 0)
        if max(period.desktop_low - low, high - period.desktop_high, moved - period.moved) >= _WORTH_WRITING:
            period.desktop_low, period.desktop_high, period.moved = low, high, moved
            self._unsaved.add(uuid)


def _starts_on(gpu: int, record: LaunchRecord) -> bool:
    is_there = gpu in (record.gpus or [each.index for each in record.seen.gpus])
    return is_there and record.launched is not None and not is_wake(record)
