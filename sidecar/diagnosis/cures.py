"""What to do about a failed launch. The next plan is promised only once it has been made, and seen to help."""

import re
import shlex
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct

from sidecar.core.errors import InputError
from sidecar.core.plans import SAME_VALUE, Plan
from sidecar.core.readings import Reading
from sidecar.core.records import FAILURES, LaunchRecord
from sidecar.core.text import continued, listed
from sidecar.diagnosis.guard import cure_for_lost_guard, guard_changes, value_used
from sidecar.diagnosis.shortage import ShortCard, holder_name, holders_to_move
from sidecar.engines.cures import Failure
from sidecar.engines.registry import engine_for
from sidecar.state.learning import GUARD, RAISE
from sidecar.state.signals import is_enabled
from sidecar.survey.cards import survey
from sidecar.survey.dry_run import DryRun
from sidecar.survey.planning import masked_plan
from sidecar.survey.workspace import Workspace

PASS_THE_VALUE_ON = "Let the script or image pass the value on: see `value_env` and `value_flag` in the settings."


class Since(Struct, kw_only=True):
    """What is known of the time after a failure. An empty one promises nothing."""

    good: LaunchRecord | None = None  # the model's first later launch that worked
    plan: Plan | None = None  # what the sidecar would do now, were it allowed to
    obstacle: str | None = None  # what the user must do to allow it
    holders: dict[int, set[str]] = {}  # by `holder_name`, on each card that can be read now


def was_good(record: LaunchRecord) -> bool:
    return record.seen.ready_after is not None and record.seen.outcome not in FAILURES


def find_since(
    workspace: Workspace, record: LaunchRecord, launches: Sequence[LaunchRecord], reading: Reading | None
) -> Since:
    """`launches` are the model's, newest first. Reads the GPUs unless it is given a reading, and never probes."""
    if record.seen.outcome not in FAILURES:
        return Since()
    later = [each for each in reversed(launches) if each.id > record.id > 0]
    if later:
        return Since(good=next(filter(was_good, later), None))
    since, occupancy = Since(), survey(workspace, reading)
    since.holders = {gpu.index: set(map(holder_name, gpu.holders)) for gpu in occupancy.snapshot.gpus if not gpu.error}
    with suppress(InputError):  # its entry cannot be found, so nothing is promised
        plan = DryRun(workspace, occupancy, may_run=False).plan(record.model)
        if plan.mode == "observe":
            plan = DryRun(workspace, occupancy, mode="fit", may_run=False).plan(record.model)
            since.obstacle = "Set `mode: fit`"
        elif not is_enabled(workspace.state_dir):
            since.obstacle = "Run `sidecar on`"
        elif not record.wrapped:
            since.obstacle = "Start it through `sidecar exec`"
        since.plan = masked_plan(plan)
    return since


def cure_of(record: LaunchRecord, advice: str, failure: Failure | None, card: ShortCard | None, since: Since) -> str:
    """`advice` is what the user can do about this cause. `failure` and `card` are for a lack of memory."""
    plan = since.plan
    if since.good:
        changes = _differences(record, since.good.plan) if since.good.plan else ""
        worked = f"Launch {since.good.id} has started since{f', with {changes}' if changes else ''}."
        return f"{worked} If this happens again: {continued(advice)}"
    if plan and _command_has_changed(record, plan):
        return f"Its command has changed since, so request it again. If it fails again: {continued(advice)}"
    if failure is None:
        dropped = [name for name in plan.omitted if name not in record.plan.omitted] if plan and record.plan else []
        on_trial = f" The next launch goes without {listed(list(map(_change_name, dropped)))}, to see if that was why."
        return advice + (on_trial if dropped and not since.obstacle else "")
    if lost_its_correction(record):
        return f"The engine did not get the planned value. {PASS_THE_VALUE_ON}"
    if record.seen.cause == "refused" and (cure := cure_for_lost_guard(record)):
        return f"The guard was to lower the value, and no line of it was seen. {cure}"
    if plan and failure.value_may_help and _helps(record, plan):
        changes = _differences(record, plan)
        if since.obstacle:
            return f"{since.obstacle}, and it will be launched with {changes}. Or {continued(advice)}"
        return f"Request the model again: the next plan allows for this, with {changes}."
    if record.seen.cause == "refused" and plan and _adds_rescue(record, plan) and not since.obstacle:
        lowers = "the next launch gets the guard, which lowers the value to what is free"
        return f"Request the model again: {lowers}. If it fails again: {continued(advice)}"
    latest, needs_less = plan or record.plan, record.seen.cause != "kv_too_small" and record.seen.ready_after is None
    if failure.value_may_help and needs_less and latest and latest.verdict == "will_not_fit":
        command = f"`sidecar plan {shlex.quote(record.model)}`"
        advice = f"Free memory on its GPUs, or make it need less: no value fits. {command} says what would."
    elif failure.value_may_help and record.wrapped and latest and latest.mode == "observe":
        advice += " In `observe` mode the sidecar corrects nothing."
    return _with_holders(record, advice, card, since) if card else advice


def _command_has_changed(record: LaunchRecord, plan: Plan) -> bool:
    """Only a wrapper records the command as the config has it, and then without a prefix. Ports come and go."""
    if not record.wrapped or record.launcher != plan.launcher:
        return False
    pattern = re.escape(" ".join(record.argv))
    if port := re.search(r":([0-9]+)/?$", record.url or ""):
        pattern = re.sub(rf"\b{port[1]}\b", "[0-9]+", pattern)
    return not re.search(f"{pattern}$", " ".join(plan.original_argv))


def _with_holders(record: LaunchRecord, advice: str, card: ShortCard, since: Since) -> str:
    """Others' memory does not change a KV cache that is sized by the value as written."""
    plan = record.plan
    was_lowered = bool(guard_changes(record)) or (plan and plan.changes.utilization)
    is_squeezed = plan and (was_lowered or engine_for(record.engine).takes_what_is_free(plan.regime))
    if record.seen.cause == "kv_too_small" and not is_squeezed:
        return advice
    if record.seen.failed_in == "wake" or not (holders := holders_to_move(card)):
        return advice
    names = list(dict.fromkeys(map(holder_name, holders)))
    who, (it, holds) = listed(names), ("it", "holds") if len(names) == 1 else ("them", "hold")
    if card.gpu not in since.holders or not since.holders[card.gpu].isdisjoint(names):
        return f"Stop {who}, or move {it} off GPU{card.gpu}. If that cannot be done: {continued(advice)}"
    if since.plan and since.plan.verdict == "will_not_fit":
        return advice
    return (
        f"Request the model again, since {who} no longer {holds} that memory. To keep this from happening again, "
        f"keep {who} off GPU{card.gpu}, or set `reserve` for that card."
    )


def _adds_rescue(record: LaunchRecord, plan: Plan) -> bool:
    had_it = record.plan and record.plan.changes.rescue
    return bool(plan.changes.rescue) and not had_it and plan.verdict != "will_not_fit"


def _helps(record: LaunchRecord, plan: Plan) -> bool:
    """Whether the plan changes the launch in the direction that this failure calls for."""
    if plan.verdict != "corrected" or not _differences(record, plan):
        return False
    before, after = value_used(record) or 1.0, plan.utilization.planned or 1.0
    if record.seen.cause == "kv_too_small":
        holds_context = (plan.max_context or 0) >= (plan.context or 1)
        return after > before and holds_context and not record.seen.fitting_sequences
    return after < before - SAME_VALUE or bool(plan.returned and plan.changes.guard != _guard_of(record))


def _differences(record: LaunchRecord, plan: Plan) -> str:
    """What the plan does that this launch went without."""
    before, after = value_used(record), plan.utilization.planned
    parts = []
    if after and abs(after - (before or 0)) > SAME_VALUE:
        parts.append(f"the value {after:g}" + (f" in place of {before:g}" if before else ""))
    if plan.changes.guard not in ("off", _guard_of(record)):
        parts.append("the guard")
    return " and ".join(parts)


def _guard_of(record: LaunchRecord) -> str:
    return record.plan.changes.guard if record.plan else "off"


def _change_name(change: str) -> str:
    return {GUARD: "the guard", RAISE: "the higher value"}.get(change, change)


def lost_its_correction(record: LaunchRecord) -> bool:
    """The engine reports another value than the plan set."""
    planned, reported = record.plan.changes.utilization if record.plan else None, record.seen.own_value
    return planned is not None and reported is not None and abs(planned - reported) > SAME_VALUE
