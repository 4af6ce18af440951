"""How a launch ended, as far as its record shows, and what to do about it."""

import time
from typing import Literal

from msgspec import Struct

from sidecar.core.clock import boot_id
from sidecar.core.records import Cause, LaunchRecord, Outcome
from sidecar.core.text import printable
from sidecar.host.processes import is_alive
from sidecar.state.signals import wake_daemon
from sidecar.state.store import Store
from sidecar.watch.detectors.launches import failure_alert
from sidecar.watch.outcome import FAILURES

_VERDICT_SECONDS = 4.0
_WATCH_THE_NEXT = "Keep `sidecar serve` running, so that the next launch is watched and learned from."


class Ending(Struct):
    outcome: Outcome | Literal["running"]
    text: str
    cure: str | None = None
    cause: Cause | None = None


def with_verdict(record: LaunchRecord, store: Store) -> LaunchRecord:
    """People ask right after a failure, when a daemon may still be reading the last lines of the log."""
    if record.seen.outcome or _running_pid(record) or not (store.folder and wake_daemon(store.folder)):
        return record
    is_followed = any(each.id == record.id for each in store.open_launches())
    until = time.monotonic() + _VERDICT_SECONDS
    while is_followed and not record.seen.outcome and time.monotonic() < until:
        time.sleep(0.1)
        record = store.launch(record.id) or record
    return record


def ending_of(record: LaunchRecord) -> Ending:
    seen = record.seen
    if seen.outcome in FAILURES:
        return _failed(record)
    if seen.outcome == "stopped":
        return Ending("stopped", f"{_start_text(record)} It was stopped later, with no sign of a failure.")
    if seen.cause == "timeout":
        lasted = f" after {seen.leader_gone - record.began:.0f} s" if seen.leader_gone else ""
        cure = "Raise `healthCheckTimeout` in llama-swap's config, and see in the model's log where the time goes."
        return Ending("cancelled", f"It timed out{lasted}, before it was ready.", cure, "timeout")
    if not seen.outcome and (pid := _running_pid(record)):
        return Ending("running", _running_text(record, pid))
    if record.launched is None and seen.ready_after is None:
        return Ending("cancelled", "It was stopped while the wrapper waited or planned; no engine start is on record.")
    if seen.outcome == "cancelled":
        text = "It ended before it was ready, and no error was seen: it was stopped, or its log could not be read."
        return Ending("cancelled", text, "If nobody stopped it, read the model's log in llama-swap.")
    if seen.ready_after is not None:
        return Ending("unseen", f"{_start_text(record)} It has ended since, and nobody watched how.", _WATCH_THE_NEXT)
    text = "It has ended, and nobody watched how, so it is not known whether it ever became ready."
    return Ending("unseen", text, f"The model's log in llama-swap has the engine's own words. {_WATCH_THE_NEXT}")


def _failed(record: LaunchRecord) -> Ending:
    alert = failure_alert(record)
    text = alert.message.removeprefix(printable(f"{record.model}: "))
    return Ending(record.seen.outcome or "unseen", text[:1].upper() + text[1:], alert.cure, record.seen.cause)


def _running_pid(record: LaunchRecord) -> int | None:
    """A sleeping engine outlives the command that started it."""
    servers = [member.id for member in record.seen.members if record.wakes and member.role == "api_server"]
    processes = [record.leader, *servers] if record.boot == boot_id() else []
    return next((process.pid for process in processes if is_alive(process)), None)


def _running_text(record: LaunchRecord, pid: int) -> str:
    seen = record.seen
    if seen.ready_after is not None:
        return f"{_start_text(record)} It is {'asleep' if seen.asleep else 'still running'} (pid {pid})."
    if record.launched is None:
        return f"The wrapper (pid {pid}) is still waiting for memory or for its turn, or planning."
    if seen.members:
        return f"It is running (pid {pid}), and has not been seen to be ready yet."
    return f"It is running (pid {pid}). Nobody has watched it so far, so it is not known whether it is ready."


def _start_text(record: LaunchRecord) -> str:
    seen = record.seen
    after = f" after {seen.ready_after:.0f} s" if seen.ready_after else ""
    tokens = f", with {seen.kv_tokens:,} KV tokens" if seen.kv_tokens else ""
    return f"It was ready{after}{tokens}{', and served requests' if seen.served else ''}."
