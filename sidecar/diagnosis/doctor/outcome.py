"""Checks that launches go through the wrapper, and that the daemon sees them and their memory."""

import time
from collections.abc import Iterator

from sidecar.core.records import LaunchRecord
from sidecar.core.status import Status
from sidecar.core.text import listed, sentence
from sidecar.core.units import size_text
from sidecar.diagnosis.doctor.setup import Check, Setup, in_other_namespace
from sidecar.host.processes import is_alive
from sidecar.launch.container.lookup import find_containers
from sidecar.state import signals
from sidecar.swap.wrapping import unwrap

_CATCH_UP_SECONDS = 4.0  # the daemon may not have seen yet what llama-swap has just told us
_RESTART = "Run `sidecar install` again, or restart the daemon as llama-swap's user; its log may say more."


def check_outcome(setup: Setup) -> Iterator[Check]:
    ready = [model for model, state in (setup.states or {}).items() if state == "ready"]
    setup.copy_state_again()  # a launch may have begun since the first check
    records = {each.model: each for each in setup.store.open_launches() if each.wrapped and is_alive(each.leader)}
    running = [records[model] for model in ready if model in records]
    if signals.is_enabled(setup.state_dir) and not setup.state_problem and not setup.failed & {"wrapper", "state"}:
        yield from _unrecorded_launches(setup, ready, set(records))
    if not setup.has_daemon:
        return
    deadline, status = time.monotonic() + _CATCH_UP_SECONDS, setup.status
    if status is None:
        fix = "If it has a token, set `token` or SIDECAR_TOKEN. If it ran before an upgrade, restart it."
        yield Check("launch", "note", "The daemon cannot be asked from here, so what it sees was not checked.", fix)
        return
    while True:
        checks = [*_daemon_faults(setup, status), *(_running(setup, each, status) for each in running)]
        if all(check.status != "failed" for check in checks) or time.monotonic() > deadline:
            break
        time.sleep(0.25)
        status = setup.ask_daemon() or status
    yield from checks
    if not running:
        yield _last_launch(status)


def _unrecorded_launches(setup: Setup, ready: list[str], recorded: set[str]) -> Iterator[Check]:
    swap = setup.workspace.swap
    if not swap or in_other_namespace(swap.pid, "pid"):  # its launches' PIDs mean nothing here
        return
    expected = (model for model in ready if model in setup.wrapped and unwrap(setup.wrapped[model].argv).model)
    if models := [model for model in expected if model not in recorded]:
        text = f"Running as written, since the wrapper has no record of the launch: {listed(models)}."
        fix = (
            "If the sidecar was off then, unload the model. Otherwise the first lines of the model's log say what "
            "stopped the wrapper; if there are none, reload llama-swap, which has an older config."
        )
        yield Check("launch", "failed", text, fix)


def _daemon_faults(setup: Setup, status: Status) -> Iterator[Check]:
    """It may have other groups, variables and a sandbox, so what works from here may not work there."""
    if (status.error or status.stale) and "driver" not in setup.failed:
        cause = sentence(status.error or "its readings have stalled")
        yield Check("daemon", "failed", f"The daemon cannot read the GPUs: {cause}", _RESTART)
    is_up = setup.states is not None or setup.workspace.swap is not None
    if status.swap != "connected" and is_up and "swap_api" not in setup.failed:
        fix = f"Set `swap_url`, `swap_api_key` or `swap_certificate` if that names one. {_RESTART}"
        yield Check("daemon", "failed", f"The daemon does not follow llama-swap: {sentence(status.swap)}", fix)
    if not setup.failed & {"settings", "swap_config", "state"}:
        for alert in status.alerts:
            if alert.kind == "config_invalid":
                yield Check("daemon", "failed", f"The daemon says: {alert.message}", alert.cure or _RESTART)


def _running(setup: Setup, record: LaunchRecord, status: Status) -> Check:
    model = record.model
    known = status.models[model].launch if model in status.models else None
    if not known or known.id != record.id or known.seen.outcome:
        text = f"The daemon does not recognise the running launch of {model}, so nothing is learned from it."
        return Check("launch", "failed", text, _RESTART)
    # A woken engine's memory may be that of the launch which started it.
    holders = [holder for gpu in status.gpus for holder in gpu.holders if holder.model == model]
    if own := [holder.bytes or 0 for holder in holders if holder.launch == record.id or record.wakes]:
        size = f" and its {size_text(sum(own))}" if sum(own) else ""
        return Check("launch", "ok", f"{model} went through the wrapper, and the daemon recognises it{size}.")
    text = f"{model} went through the wrapper, but the daemon sees none of the GPUs' memory as its own."
    if status.error or status.stale or setup.failed & {"driver", "pids"}:
        return Check("launch", "note", text, "Put right what failed above.")
    if not (record.plan and any(gpu.budget for gpu in record.plan.gpus)):
        return Check("launch", "note", text, "That is right if it uses no GPU.")
    return Check("launch", "failed", text, _attribution_fix(record))


def _attribution_fix(record: LaunchRecord) -> str:
    if not record.container:
        return "Have its command keep the engine as a child, and not hand it to another service."
    problems: list[str] = []
    find_containers(record, problems.append)
    if problems:
        return f"Report this as a fault of the sidecar: {sentence(problems[0])}"
    return "Let the daemon's user run the container client without sudo, or give a Podman container a `--name`."


def _last_launch(status: Status) -> Check:
    launches = (each.launch for each in status.models.values() if each.launch and each.launch.wrapped)
    last = max((each for each in launches if each.seen.ready_after), key=lambda each: each.id, default=None)
    if last is None:
        text = "No launch through the wrapper has been watched, so the whole has not been seen to work."
        return Check("launch", "note", text, "Ask llama-swap for a model, and run this again.")
    if not last.seen.gpus:
        text = f"The daemon watched the last launch, of {last.model}, but saw no GPU memory of it."
        return Check("launch", "note", text, "If it uses a GPU, run this again while it is loaded.")
    return Check("launch", "ok", f"The daemon recognised the last launch, of {last.model}, and its memory.")
