"""Launches that failed, or that run with less than they should."""

from collections.abc import Iterator

from msgspec import structs

from sidecar.core.plans import Plan
from sidecar.core.records import Cause, LaunchRecord
from sidecar.core.status import Alert
from sidecar.core.units import size_text
from sidecar.engines.failures import CANNOT_RUN
from sidecar.planner.blame import changes_of, unexplained_failure
from sidecar.watch.detectors.cures import PASS_THE_VALUE_ON, lost_its_correction, promise_or_advice
from sidecar.watch.detectors.inputs import DetectorInput, about, key_of
from sidecar.watch.outcome import FAILURES
from sidecar.watch.tracker import LaunchTracker

FAILURE_SECONDS = 3600.0
WORTH_A_RELOAD = 1.10
STILL_WORTH_A_RELOAD = 1.05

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


def failures(inputs: DetectorInput) -> Iterator[Alert]:
    """One alert for a model, however often its clients retry."""
    now = inputs.frame.reading.time
    for model, record in inputs.latest.items():
        seen, key = record.seen, f"launch_failed:{model}"
        if seen.outcome in FAILURES:
            failed = record.time + (seen.leader_gone or record.began) - record.began
            if now - failed < FAILURE_SECONDS:
                yield structs.replace(failure_alert(record), key=key)
        elif seen.outcome is None and seen.ready_after is None and key in inputs.open:
            yield inputs.open[key]  # a retry is under way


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


def failure_alert(record: LaunchRecord) -> Alert:
    """Of a launch that failed. `sidecar why` uses the same words."""
    seen = record.seen
    why, cure = _reason_and_cure(record)
    text = f"{'it crashed' if seen.outcome == 'crashed' else 'the start failed'} (pid {record.leader.pid}): {why}."
    tightest = min(seen.gpus, key=lambda gpu: gpu.free_at_peak, default=None)
    gpu = tightest.index if tightest else record.plan.limiting_gpu if record.plan else None
    if tightest:
        text += f" On GPU{gpu} it held up to {size_text(tightest.peak)}, with {size_text(tightest.free_at_peak)} free."
    if seen.strays:
        text += f" Its stray contexts held {size_text(sum(stray.bytes for stray in seen.strays))}."
    if seen.detail:
        text += f" The log says: {seen.detail}"
    return about(record, "launch_failed", text, cure, gpu=gpu, pid=record.leader.pid, size=seen.failed_allocation)


def degradations(inputs: DetectorInput) -> Iterator[Alert]:
    for tracker in inputs.trackers:
        record = tracker.record
        if not tracker.is_up or (record.wakes and not record.seen.gpus):  # a wake starts no engine
            continue
        yield from _lost_correction(record)
        known = inputs.open.get(key_of("degraded", record, "reload"))
        if tracker.fresh_plan:
            yield from _gain_of_reload(tracker, tracker.fresh_plan, STILL_WORTH_A_RELOAD if known else WORTH_A_RELOAD)
        elif known:
            yield known


def _lost_correction(record: LaunchRecord) -> Iterator[Alert]:
    plan, reported = record.plan, record.seen.utilization
    if plan and plan.mode != "observe" and lost_its_correction(record):
        yield about(
            record,
            "degraded",
            f"the plan set the memory fraction to {plan.changes.utilization:g}, but the engine (pid "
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
        gain = fresh.kv_tokens / seen.kv_tokens  # it paid for what others took during its start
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
    yield about(
        record,
        "degraded",
        f"{text}. The engine (pid {record.leader.pid}) runs at {running:g}{where}; a plan now gives {offered:g}.",
        "Unload the model in llama-swap when it is idle; the next request starts it with more.",
        part="reload",
        gpu=gpu,
        pid=record.leader.pid,
        size=max(more, 0),
    )
