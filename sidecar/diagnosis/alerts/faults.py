"""Alerts about what has gone wrong: a failed or degraded launch, a lost GPU, a config that cannot be used."""

from collections.abc import Iterator

from msgspec import structs

from sidecar.core.plans import Plan
from sidecar.core.readings import CLEAN_BELOW, ProcessId
from sidecar.core.records import FAILURES, MEMORY_CAUSES, LaunchRecord
from sidecar.core.secrets import mask_text
from sidecar.core.status import Alert
from sidecar.core.text import continued, printable
from sidecar.diagnosis.alerts.detector import Debounced, DetectorInput, key_of, launch_alert
from sidecar.diagnosis.cures import PASS_THE_VALUE_ON, Since, lost_its_correction
from sidecar.diagnosis.ending import ending_of
from sidecar.engines.cures import AFTER_A_FAILED_WAKE
from sidecar.watch.status import copy_of
from sidecar.watch.tracker import LaunchTracker

FAILURE_SECONDS = 3600.0
DRY_RUN_PATIENCE = 3.0  # the alert waits this long for its cure, since the webhook gets it only once
DRY_RUN_SECONDS = (3.0, 60.0)  # between two dry runs
WORTH_A_RELOAD = 1.10
STILL_WORTH_A_RELOAD = 1.05
DRIVER_SECONDS = 10.0  # longer than one slow answer or a restart of the sampler

_RELOAD = "Unload the model in llama-swap when it is idle; the next request starts it with more."
_LOST = "Look for Xid errors in the kernel's log (dmesg), and check power and cooling. It usually takes a reboot."


class FailedLaunches:
    """One alert for a model, however often its clients retry. Its cure rests on a dry run, which the daemon makes."""

    def __init__(self) -> None:
        self._requests: list[LaunchRecord] = []
        self._first_seen: dict[ProcessId, float] = {}
        self._asked: dict[ProcessId, float] = {}
        self._answers: dict[ProcessId, Since] = {}

    def take_requests(self) -> list[LaunchRecord]:
        """Each is to be answered with `answer`."""
        requests, self._requests = self._requests, []
        return requests

    def answer(self, record: LaunchRecord, since: Since) -> None:
        self._answers[record.leader] = since

    def __call__(self, inputs: DetectorInput) -> Iterator[Alert]:
        now, failed = inputs.frame.now, []
        for model, record in inputs.latest.items():
            seen, known = record.seen, inputs.open.get(f"launch_failed:{model}")
            ended = record.time + (seen.leader_gone or record.began) - record.began
            is_retrying = seen.outcome is None and seen.ready_after is None
            if seen.outcome in FAILURES and inputs.frame.reading.time - ended < FAILURE_SECONDS:
                failed.append(record.leader)
                self._ask(record, now)
                is_awaited = seen.cause in MEMORY_CAUSES and record.leader not in self._answers
                if not is_awaited or now - self._first_seen[record.leader] >= DRY_RUN_PATIENCE:
                    yield self._alert(record, known, ended)
                elif known:
                    yield known
            elif is_retrying and known:
                yield known
        for table in (self._first_seen, self._asked, self._answers):
            for leader in table.keys() - failed:
                del table[leader]

    def _ask(self, record: LaunchRecord, now: float) -> None:
        """Holders come and go most right after a failure, so the interval grows with its age."""
        age = now - self._first_seen.setdefault(record.leader, now)
        least, most = DRY_RUN_SECONDS
        if now - self._asked.get(record.leader, float("-inf")) >= min(max(age / 4, least), most):
            self._asked[record.leader] = now
            self._requests.append(copy_of(record))

    def _alert(self, record: LaunchRecord, known: Alert | None, ended: float) -> Alert:
        ending, pid = ending_of(record, self._answers.get(record.leader, Since())), record.leader.pid
        text = ending.summary if ending.shortage else ending.text  # otherwise the log's line is most of what is known
        size = record.seen.failed_allocation
        problem = continued(text)
        alert = launch_alert(record, "launch_failed", problem, ending.cure or "", gpu=ending.gpu, pid=pid, size=size)
        count = known.count + (known.pid != pid) if known else 1
        key = f"launch_failed:{record.model}"
        return structs.replace(alert, key=key, count=count, repeated=ended if count > 1 else None)


def degradations(inputs: DetectorInput) -> Iterator[Alert]:
    for tracker in inputs.trackers:
        record = tracker.record
        yield from _failed_wake(tracker)
        if not tracker.is_up or (record.wakes and not record.seen.gpus):  # a wake starts no engine
            continue
        yield from _lost_correction(record)
        known = inputs.open.get(key_of("degraded", record, "reload"))
        if fresh := tracker.fresh_plan:
            if record.plan and _divides_the_same_space(record.plan, fresh):
                continue
            gain = _gain_of_free_memory if tracker.engine.takes_what_is_free(fresh.regime) else _gain_of_reload
            yield from gain(tracker, fresh, STILL_WORTH_A_RELOAD if known else WORTH_A_RELOAD)
        elif known:
            yield known


def _divides_the_same_space(plan: Plan, fresh: Plan) -> bool:
    """Shares shift as the sizes of companions are learned. That is no fault, and the next start follows it."""

    def companions(each: Plan) -> list[tuple[int, list[str]]]:
        return [(share.gpu, share.beside) for share in each.shares if share.beside]

    def outsiders(each: Plan) -> int:
        holders = (holder for card in each.gpus for holder in card.holders)
        return sum(holder.bytes or 0 for holder in holders if holder.kind not in ("model", "starting"))

    has_same_companions = bool(companions(plan)) and companions(plan) == companions(fresh)
    return has_same_companions and outsiders(plan) - outsiders(fresh) < CLEAN_BELOW


def _failed_wake(tracker: LaunchTracker) -> Iterator[Alert]:
    """llama-swap shows the model as ready all the same, since the engine still passes its health check."""
    if tracker.log.facts.failed_in == "wake" and tracker.leader_alive:
        text = "its engine failed to wake, most likely for lack of GPU memory, and keeps what it had taken back."
        yield launch_alert(tracker.record, "degraded", text, AFTER_A_FAILED_WAKE, part="wake")


def _lost_correction(record: LaunchRecord) -> Iterator[Alert]:
    plan, reported = record.plan, record.seen.utilization
    if plan and plan.mode != "observe" and lost_its_correction(record):
        yield launch_alert(
            record,
            "degraded",
            f"the plan set the value to {plan.changes.utilization:g}, but the engine (pid "
            f"{record.leader.pid}) runs with {reported:g}. The correction did not arrive.",
            PASS_THE_VALUE_ON,
            part="correction",
            gpu=plan.limiting_gpu,
            pid=record.leader.pid,
        )


def _gain_of_reload(tracker: LaunchTracker, fresh: Plan, factor: float) -> Iterator[Alert]:
    """Scales the engine's own figures by the change of budget, since a plan's token count may be an estimate."""
    record, seen = tracker.record, tracker.record.seen
    running = seen.utilization or (record.plan.utilization.planned if record.plan else None)
    offered = fresh.utilization.planned
    if running is None or offered is None or fresh.verdict in ("will_not_fit", "passthrough") or not fresh.gpus:
        return
    more = int((offered - running) * min(gpu.total for gpu in fresh.gpus))
    if seen.kv_bytes and seen.kv_bytes > 0:
        gain = 1 + more / seen.kv_bytes
    elif record.plan and record.plan.kv_tokens and fresh.kv_tokens and more > 0:
        gain = fresh.kv_tokens / record.plan.kv_tokens
    else:
        gain = offered / running
    if seen.disturbed and seen.kv_tokens and fresh.kv_tokens and fresh.non_kv and fresh.non_kv.source != "estimated":
        gain = fresh.kv_tokens / seen.kv_tokens  # its cache was reduced by what others took during its start
    longer = more > 0 and bool(seen.context and fresh.context and fresh.context >= seen.context * factor)
    if gain < factor and not longer:
        return
    text = f"a reload would now give {gain - 1:.0%} more KV cache"
    if seen.kv_tokens:
        text += f", about {int(seen.kv_tokens * gain):,} tokens instead of {seen.kv_tokens:,}"
    if longer:
        text += f", and a context of {fresh.context:,} instead of {seen.context:,}"
    gpu = record.plan.limiting_gpu if record.plan else None
    where = f", sized for GPU{gpu} as it was then" if gpu is not None else ""
    yield launch_alert(
        record,
        "degraded",
        f"{text}. The engine (pid {record.leader.pid}) runs at {running:g}{where}; a plan now gives {offered:g}.",
        _RELOAD,
        part="reload",
        gpu=gpu,
        pid=record.leader.pid,
        size=max(more, 0),
    )


def _gain_of_free_memory(tracker: LaunchTracker, fresh: Plan, factor: float) -> Iterator[Alert]:
    """For an engine that took what was free, the value says nothing. Only learned sizes are close enough to compare."""
    record, had, offered = tracker.record, tracker.record.seen.kv_tokens, fresh.kv_tokens
    is_learned = fresh.non_kv is not None and fresh.non_kv.source == "learned"
    if had and offered and is_learned and offered >= had * factor and fresh.verdict != "will_not_fit":
        text = (
            f"a reload would now give {offered / had - 1:.0%} more KV cache, about {offered:,} tokens instead of "
            f"{had:,}. The engine (pid {record.leader.pid}) was sized for what was free when it started."
        )
        gpu = record.plan.limiting_gpu if record.plan else None
        more = int((record.seen.kv_bytes or 0) * (offered / had - 1)) or None
        yield launch_alert(record, "degraded", text, _RELOAD, part="reload", gpu=gpu, pid=record.leader.pid, size=more)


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
            cure=_LOST,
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
