"""How a launch ended, why, and what to do about it. `why`, `report`, the alerts and the page all take it from here."""

import time
from typing import Literal

from msgspec import Struct

from sidecar.core.clock import boot_id
from sidecar.core.records import FAILURES, Cause, LaunchRecord, Outcome
from sidecar.core.text import printable
from sidecar.core.units import size_text
from sidecar.diagnosis.cures import Since, cure_of
from sidecar.diagnosis.shortage import ShortCard, shortage_of, shortage_text
from sidecar.engines.cures import OUTSIDE_CAUSES
from sidecar.engines.failures import CANNOT_RUN
from sidecar.engines.registry import engine_for
from sidecar.host.processes import is_alive
from sidecar.state.learning import timed_out_after_a_wait
from sidecar.state.signals import wake_daemon
from sidecar.state.store import Store

_OUTCOME_SECONDS = 4.0

_WATCH_THE_NEXT = "Keep `sidecar serve` running, so that the next launch is watched and learned from."
# The reason and the cure. Those for a lack of memory depend on the engine, which words them.
_CAUSES: dict[Cause, tuple[str, str]] = {
    "memory_freed": (
        "it lost a race with a neighbour, which freed memory while it was being sized",
        "Request it again; a retry cures this.",
    ),
    "bad_flag": ("the engine rejected its arguments", "Correct the command in llama-swap's config."),
    "bad_model": ("the model could not be loaded", "Check the model's path, its files and access to them."),
    "port_in_use": ("its port is in use", "Stop what holds the port, or give the model another."),
    "cuda_error": ("CUDA reported an error", "Read the model's log, and look for Xid errors in the kernel's."),
}
_UNKNOWN = ("the cause is not known", "Read the model's log in llama-swap.")
_NO_PROGRAM = ("its program cannot be run", "Install it, or correct its path in llama-swap's config.")


class Ending(Struct):
    outcome: Outcome | Literal["running"]
    text: str
    cure: str | None = None
    cause: Cause | None = None
    gpu: int | None = None  # None where no card has a part in it
    shortage: ShortCard | None = None
    summary: str = ""  # the text without the log's line

    def __post_init__(self) -> None:
        self.summary = self.summary or self.text


def with_outcome(record: LaunchRecord, store: Store) -> LaunchRecord:
    """Waits briefly for the outcome, since right after a failure the daemon may still be reading the log."""
    if record.seen.outcome or _running_pid(record) or not (store.folder and wake_daemon(store.folder)):
        return record
    is_followed = any(each.id == record.id for each in store.open_launches())
    until = time.monotonic() + _OUTCOME_SECONDS
    while is_followed and not record.seen.outcome and time.monotonic() < until:
        time.sleep(0.1)
        record = store.launch(record.id) or record
    return record


def ending_of(record: LaunchRecord, since: Since) -> Ending:
    seen = record.seen
    if seen.outcome in FAILURES:
        return _failure(record, since)
    if seen.outcome == "stopped":
        return Ending("stopped", f"{_start_text(record)} It was stopped later, with no sign of a failure.")
    if seen.cause == "timeout":
        return _timeout(record)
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


def _failure(record: LaunchRecord, since: Since) -> Ending:
    seen = record.seen
    failure = engine_for(record.engine).explain_failure(record)
    reason, advice = (failure.reason, failure.cure) if failure else _reason_and_cure(record)
    summary = (
        f"{'It crashed' if seen.outcome == 'crashed' else 'The start failed'} (pid {record.leader.pid}): {reason}."
    )
    shortage = shortage_of(record, failure) if failure else None
    gpu = shortage.gpu if shortage else None
    tightest = min(seen.gpus, key=lambda card: card.free_at_peak, default=None)
    may_be_memory = failure or (
        seen.cause in (None, "unknown", "cuda_error", "memory_freed") and not seen.outside_cause
    )
    if shortage:
        summary += f" {shortage_text(shortage, record)}"
    elif tightest and tightest.peak and may_be_memory:
        gpu = tightest.index
        summary += (
            f" On GPU{gpu} it held up to {size_text(tightest.peak)}, with {size_text(tightest.free_at_peak)} free."
        )
    text = f"{summary} The log says: {seen.detail}" if seen.detail else summary
    cure = printable(cure_of(record, advice, failure, shortage, since))
    return Ending(seen.outcome or "unseen", printable(text), cure, seen.cause, gpu, shortage, printable(summary))


def _reason_and_cure(record: LaunchRecord) -> tuple[str, str]:
    seen = record.seen
    if (seen.detail or "").startswith(CANNOT_RUN):
        return _NO_PROGRAM
    return OUTSIDE_CAUSES[seen.outside_cause] if seen.outside_cause else _CAUSES.get(seen.cause or "unknown", _UNKNOWN)


def _timeout(record: LaunchRecord) -> Ending:
    gone = record.seen.leader_gone
    text = f"It timed out{f' after {gone - record.began:.0f} s' if gone else ''}, before it was ready."
    cure = "Raise `healthCheckTimeout` in llama-swap's config, and see in the model's log where the time goes."
    if gone and record.launched and timed_out_after_a_wait(record):
        text += (
            f" The sidecar first waited {record.launched - record.began:.1f} s, for its turn, for memory or for the "
            f"probe, which left the engine only {gone - record.launched:.1f} s."
        )
        cure = "Request it again: with this `healthCheckTimeout` it will not wait. A higher one leaves time for both."
    return Ending("cancelled", text, cure, "timeout")


def _running_pid(record: LaunchRecord) -> int | None:
    """The leader, or the API server of a sleeping engine, which outlives the command that started it."""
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
