"""How a launch ended, why, and what to do about it. `why`, `report`, the alerts and the page all take it from here."""

import time
from typing import Literal

from msgspec import Struct

from sidecar.core.clock import boot_id
from sidecar.core.plans import SAME_VALUE
from sidecar.core.records import FAILURES, Cause, LaunchRecord, Outcome
from sidecar.core.text import printable
from sidecar.core.units import size_text
from sidecar.engines.failures import CANNOT_RUN
from sidecar.engines.registry import engine_for
from sidecar.host.processes import is_alive
from sidecar.planner.blame import changes_of, unexplained_failure
from sidecar.state.signals import wake_daemon
from sidecar.state.store import Store

_OUTCOME_SECONDS = 4.0

PASS_THE_VALUE_ON = "Let the script or image pass the value on: see `value_env` and `value_flag` in the settings."
_WATCH_THE_NEXT = "Keep `sidecar serve` running, so that the next launch is watched and learned from."
_NEXT_PLAN = "Request the model again: the next plan allows for this. If it cannot, `sidecar plan` says what would fit."
_CAUSES: dict[Cause, tuple[str, str]] = {
    "refused": ("less memory was free than its fraction asks for", _NEXT_PLAN),
    "out_of_memory": ("it ran out of GPU memory", _NEXT_PLAN),
    "kv_too_small": ("the KV cache is too small for its context", "Shorten the context, or give it more memory."),
    "memory_freed": (
        "it lost a race with a neighbour, which freed memory while it was being sized",
        "Request it again; a retry cures this.",
    ),
    "unbalanced": ("free memory differs too much between its GPUs", "Free the fuller card, or choose other GPUs."),
    "bad_flag": ("the engine rejected its arguments", "Correct the command in llama-swap's config."),
    "bad_model": ("the model could not be loaded", "Check the model's path, its files and access to them."),
    "port_in_use": ("its port is in use", "Stop what holds the port, or give the model another."),
    "cuda_error": ("CUDA reported an error", "Read the model's log, and look for Xid errors in the kernel's."),
}
_UNKNOWN = ("the cause is not known", "Read the model's log in llama-swap.")
_NO_PROGRAM = ("its program cannot be run", "Install it, or correct its path in llama-swap's config.")
_ON_TRIAL = "The next launch goes without the guard, overrides or a raised value, to show whether they were why."


class Ending(Struct):
    outcome: Outcome | Literal["running"]
    text: str
    cure: str | None = None
    cause: Cause | None = None
    gpu: int | None = None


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


def ending_of(record: LaunchRecord) -> Ending:
    seen = record.seen
    if seen.outcome in FAILURES:
        return failure_of(record)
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


def failure_of(record: LaunchRecord) -> Ending:
    seen = record.seen
    why, cure = _reason_and_cure(record)
    text = f"{'It crashed' if seen.outcome == 'crashed' else 'The start failed'} (pid {record.leader.pid}): {why}."
    tightest = min(seen.gpus, key=lambda gpu: gpu.free_at_peak, default=None)
    gpu = tightest.index if tightest else record.plan.limiting_gpu if record.plan else None
    if tightest:
        text += f" On GPU{gpu} it held up to {size_text(tightest.peak)}, with {size_text(tightest.free_at_peak)} free."
    if seen.strays:
        text += f" Its stray contexts held {size_text(sum(stray.bytes for stray in seen.strays))}."
    if seen.detail:
        text += f" The log says: {seen.detail}"
    return Ending(seen.outcome or "unseen", printable(text), cure, seen.cause, gpu)


def _reason_and_cure(record: LaunchRecord) -> tuple[str, str]:
    seen, plan = record.seen, record.plan
    if (seen.detail or "").startswith(CANNOT_RUN):
        return _NO_PROGRAM
    why, cure = _CAUSES.get(seen.cause or "unknown", _UNKNOWN)
    if cure == _NEXT_PLAN:
        return why, promise_or_advice(record, cure)
    if plan and unexplained_failure(seen) and set(changes_of(plan)) - set(plan.lessons.blame.cleared):
        return why, f"{cure} {_ON_TRIAL}"
    return why, cure


def lost_its_correction(record: LaunchRecord) -> bool:
    """The engine reports another fraction than the plan set."""
    planned, reported = record.plan.changes.utilization if record.plan else None, record.seen.utilization
    return planned is not None and reported is not None and abs(planned - reported) > SAME_VALUE


def promise_or_advice(record: LaunchRecord, promise: str) -> str:
    """`promise` says what the next plan will do. Where no plan can, this is what the user must do instead."""
    plan = record.plan
    if not engine_for(record.engine).may_take_value:
        return "Free memory on its GPUs, or make it need less: the sidecar cannot size this engine."
    if not record.wrapped:
        return "Lower its memory fraction, or start it through `sidecar exec`, which does that."
    if plan and plan.mode == "observe":
        return "Set `mode: fit`, or lower the value yourself: in `observe` mode the sidecar corrects nothing."
    if plan and (plan.verdict == "passthrough" or any(finding.code == "passthrough" for finding in plan.findings)):
        return "Lower its memory fraction yourself: the sidecar could not set it, and `sidecar why` says why."
    if plan and plan.verdict == "will_not_fit":
        return "Free memory on its GPUs, or make it need less: no value fitted. `sidecar plan` says what would."
    return PASS_THE_VALUE_ON if lost_its_correction(record) else promise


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
