"""When each followed launch is due for a poll, a container look-up or a dry run."""

from collections.abc import Sequence
from urllib.parse import urlsplit

from msgspec import Struct

from sidecar.core.records import LaunchRecord
from sidecar.watch.tracker import LaunchTracker

FAST_SECONDS = 600.0  # a start whose memory stands still for longer is downloading, or stuck
AFTER_AN_ERROR = 30.0
HEALTH_SECONDS = 0.5
METRICS_SECONDS = 30.0
EAGER_METRICS_SECONDS = 4.0  # while the answer is likely to change
EAGER_FOR = 120.0
PLAN_SECONDS = 60.0
FIRST_PLAN_SECONDS = 15.0
DESCRIPTION_SECONDS = 600.0  # the first try fails only if the daemon is busy, or the entry has been edited
CONTAINER_SECONDS = (0.5, 30.0)  # a look-up starts a client, so the interval grows with the launch's age


class Poll(Struct, frozen=True):
    launch: int
    url: str  # complete, and the engine's own: never a route of llama-swap


class Requests(Struct, kw_only=True):
    """What the watcher asks of the daemon. The lists hold what is due now; an unanswered item is asked again."""

    fast: bool = False  # a launch is starting: sample several times a second
    logs: set[str] = set()  # models whose log stream should be open
    health: list[Poll] = []  # answer with `Watcher.health_answer`
    metrics: list[Poll] = []  # `Watcher.engine_report`
    containers: list[LaunchRecord] = []  # `Watcher.found_containers`
    unwrapped: list[LaunchRecord] = []  # `Watcher.described`, with what a wrapper would have recorded
    plans: list[LaunchRecord] = []  # `Watcher.fresh_plan`, from a dry run of the record's model


class Polls:
    def __init__(self, tracker: LaunchTracker) -> None:
        self._tracker = tracker
        self._last: dict[str, float] = {}

    def add_to(self, requests: Requests, others: Sequence[LaunchTracker]) -> None:
        tracker = self._tracker
        record, seen, now = tracker.record, tracker.record.seen, tracker.now
        if tracker.has_gone:
            requests.fast |= seen.outcome is None
            return
        age = now - (record.launched or record.began)
        has_new_error = tracker.error_at is not None and now - tracker.error_at < AFTER_AN_ERROR
        is_starting = seen.ready_after is None and min(age, now - tracker.moved) < FAST_SECONDS
        requests.fast |= is_starting or (has_new_error and tracker.log.facts.cause is not None)
        if record.launched is None:
            return
        if not record.wrapped and not record.plan and self._is_due("unwrapped", DESCRIPTION_SECONDS):
            requests.unwrapped.append(record)
        least, most = CONTAINER_SECONDS
        if tracker.needs_containers and self._is_due("containers", min(max(age / 10, least), most)):
            requests.containers.append(record)
        if tracker.is_up and not seen.asleep and _could_get_more(tracker):
            self._last.setdefault("plan", now - PLAN_SECONDS + FIRST_PLAN_SECONDS)
            if self._is_due("plan", PLAN_SECONDS):
                requests.plans.append(record)
        if (url := _engine_url(tracker)) and not _port_is_taken(tracker, others):
            self._add_polls(requests, url, age)

    def _add_polls(self, requests: Requests, url: str, age: float) -> None:
        tracker = self._tracker
        record, seen = tracker.record, tracker.record.seen
        if seen.ready_after is None:
            if self._is_due("health", HEALTH_SECONDS):
                requests.health.append(Poll(record.id, url + _health_path(tracker)))
        elif tracker.engine.has_metrics:
            is_new = not seen.served and age - seen.ready_after < EAGER_FOR
            is_eager = is_new or tracker.now - tracker.jumped < 2 * EAGER_METRICS_SECONDS
            seconds = 0 if tracker.jumped == tracker.now else EAGER_METRICS_SECONDS if is_eager else METRICS_SECONDS
            if self._is_due("metrics", max(seconds, HEALTH_SECONDS)):
                requests.metrics.append(Poll(record.id, url + "/metrics"))

    def _is_due(self, poll: str, seconds: float) -> bool:
        now = self._tracker.now
        if poll in self._last and now - self._last[poll] < seconds:
            return False
        self._last[poll] = now
        return True


def _engine_url(tracker: LaunchTracker) -> str | None:
    url = tracker.url or ""
    try:
        parts = urlsplit(url)
    except ValueError:
        return None
    # A proxy may point at a llama-swap, where this route starts a model.
    return url.rstrip("/") if parts.scheme in ("http", "https") and "/upstream/" not in f"{parts.path}/" else None


def _health_path(tracker: LaunchTracker) -> str:
    entry = tracker.entry
    checked = entry.check_endpoint if entry and entry.check_endpoint.startswith("/") else "/health"
    return tracker.engine.health_path or checked


def _port_is_taken(tracker: LaunchTracker, others: Sequence[LaunchTracker]) -> bool:
    """True if an earlier launch still runs on the port, so that its answers would be taken for this one's."""
    record = tracker.record
    if record.wakes or record.seen.ready_after is not None:
        return False
    earlier = (other for other in others if other.leader_alive and other.record.began < record.began)
    return any(other.url == tracker.url for other in earlier)


def _could_get_more(tracker: LaunchTracker) -> bool:
    """True if a reload could give the launch more memory. Only then is a dry run needed."""
    plan = tracker.record.plan
    if not plan or plan.mode == "observe" or tracker.entry is None:
        return False
    if tracker.engine.takes_what_is_free(plan.regime):
        return True
    seen = tracker.record.seen
    was_lowered = plan.changes.utilization is not None or seen.utilization != seen.own_value
    return was_lowered or plan.mode == "max" or seen.disturbed
