"""Writes what a follower has seen: only on a change, and seldom, unless the next launch may need it at once."""

from msgspec import json

from sidecar.core.records import LaunchRecord, Seen
from sidecar.state.store import Store
from sidecar.watch.timeline import Timeline

STARTING_SECONDS = 1.0
SERVING_SECONDS = 10.0
TIMELINE_SECONDS = 120.0


class Saver:
    def __init__(self, store: Store, record: LaunchRecord, timeline: Timeline) -> None:
        self._store = store
        self._record = record
        self._timeline = timeline
        self._written = json.encode(record.seen)
        self._news = _news(record.seen)
        self._revision = timeline.revision
        self._seen_due = self._timeline_due = 0.0

    def start_over(self) -> None:
        """The record has a new row, with nothing in it."""
        self._written, self._news, self._revision = b"", (), -1

    def save(self, now: float, *, everything: bool = False) -> None:
        """Raises StateError, after which the next call tries the same again."""
        record, seen = self._record, self._record.seen
        news = _news(seen)
        is_urgent = everything or news != self._news
        if is_urgent or now >= self._seen_due:
            if (encoded := json.encode(seen)) != self._written:
                self._store.save_seen(record.id, seen)
                self._written = encoded
            self._seen_due = now + (STARTING_SECONDS if seen.ready_after is None else SERVING_SECONDS)
        at_a_turn = is_urgent and (seen.ready_after is not None or seen.outcome is not None)
        if self._revision != self._timeline.revision and (everything or at_a_turn or now >= self._timeline_due):
            self._store.save_timeline(record.id, self._timeline.samples)
            self._revision, self._timeline_due = self._timeline.revision, now + TIMELINE_SECONDS
        self._news = news


def _news(seen: Seen) -> tuple[object, ...]:
    """What a wrapper acts on."""
    end = (seen.leader_gone, seen.ended, seen.outcome, seen.cause)
    return (*end, seen.ready_after, seen.asleep, seen.served, len(seen.strays), len(seen.containers), len(seen.gpus))
