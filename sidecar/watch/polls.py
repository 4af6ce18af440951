"""When each followed launch is due for a poll, a container look-up or a dry run."""

from collections.abc import Sequence
from urllib.parse import urlsplit

from sidecar.watch.follower import Follower
from sidecar.watch.wants import Poll, Wants

FAST_SECONDS = 600.0  # a start whose memory stands still for longer is downloading, or stuck
AFTER_AN_ERROR = 30.0
HEALTH_SECONDS = 0.5
METRICS_SECONDS = 30.0
EAGER_METRICS_SECONDS = 4.0  # while an answer is likely to be news
EAGER_FOR = 120.0
PLAN_SECONDS = 60.0
FIRST_PLAN_SECONDS = 15.0
CONTAINER_SECONDS = (0.5, 30.0)  # a look-up starts a client, so they thin out as the launch ages


class Polls:
    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self._last: dict[str, float] = {}

    def add_to(self, wants: Wants, others: Sequence[Follower]) -> None:
        follower = self._follower
        record, seen, now = follower.record, follower.record.seen, follower.now
        if follower.has_gone:
            wants.fast |= seen.outcome is None
            return
        age = now - (record.launched or record.began)
        has_new_error = follower.error_at is not None and now - follower.error_at < AFTER_AN_ERROR
        is_starting = seen.ready_after is None and min(age, now - follower.moved) < FAST_SECONDS
        wants.fast |= is_starting or (has_new_error and follower.log.facts.cause is not None)
        if record.launched is None:
            return
        least, most = CONTAINER_SECONDS
        if follower.needs_containers and self._is_due("containers", min(max(age / 10, least), most)):
            wants.containers.append(record)
        if follower.is_up and not seen.asleep and _could_get_more(follower):
            self._last.setdefault("plan", now - PLAN_SECONDS + FIRST_PLAN_SECONDS)
            if self._is_due("plan", PLAN_SECONDS):
                wants.plans.append(record)
        if (url := _engine_url(follower)) and not _port_is_taken(follower, others):
            self._add_polls(wants, url, age)

    def _add_polls(self, wants: Wants, url: str, age: float) -> None:
        follower = self._follower
        record, seen = follower.record, follower.record.seen
        if seen.ready_after is None:
            if self._is_due("health", HEALTH_SECONDS):
                wants.health.append(Poll(record.id, url + _health_path(follower)))
        elif record.engine in ("vllm", "sglang", "unknown"):
            is_new = not seen.served and age - seen.ready_after < EAGER_FOR
            is_eager = is_new or follower.now - follower.swung < 2 * EAGER_METRICS_SECONDS
            seconds = 0 if follower.swung == follower.now else EAGER_METRICS_SECONDS if is_eager else METRICS_SECONDS
            if self._is_due("metrics", max(seconds, HEALTH_SECONDS)):
                wants.metrics.append(Poll(record.id, url + "/metrics"))

    def _is_due(self, errand: str, seconds: float) -> bool:
        now = self._follower.now
        if errand in self._last and now - self._last[errand] < seconds:
            return False
        self._last[errand] = now
        return True


def _engine_url(follower: Follower) -> str | None:
    url = follower.url or ""
    try:
        parts = urlsplit(url)
    except ValueError:
        return None
    # A proxy may point at a llama-swap, where this route starts a model.
    return url.rstrip("/") if parts.scheme in ("http", "https") and "/upstream/" not in f"{parts.path}/" else None


def _health_path(follower: Follower) -> str:
    entry = follower.entry
    if entry and follower.record.engine not in ("vllm", "sglang") and entry.check_endpoint.startswith("/"):
        return entry.check_endpoint
    return "/health"


def _port_is_taken(follower: Follower, others: Sequence[Follower]) -> bool:
    """By an earlier launch that is still running, whose answers would be taken for this one's."""
    record = follower.record
    if record.wakes or record.seen.ready_after is not None:
        return False
    earlier = (other for other in others if other.leader_alive and other.record.began < record.began)
    return any(other.url == follower.url for other in earlier)


def _could_get_more(follower: Follower) -> bool:
    """Only then is a dry run worth its cost."""
    plan = follower.record.plan
    if not plan or plan.mode == "observe" or follower.entry is None:
        return False
    return plan.changes.utilization is not None or plan.mode == "max" or follower.record.seen.disturbed
