"""The open alerts. Each opens once and closes once, also across a restart."""

from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from msgspec import structs

from sidecar.core.readings import Reading
from sidecar.core.status import Alert
from sidecar.state.database import StateError
from sidecar.state.store import Store

RETRY_SECONDS = 10.0  # a locked database makes each try wait
MOST_PENDING = 1000


class AlertBook:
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
