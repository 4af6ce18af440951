"""Blames a change only on evidence: a launch failed with it, and the next one worked without it."""

from sidecar.core.clock import date_text
from sidecar.core.plans import Blame, Finding, Plan
from sidecar.core.records import Seen
from sidecar.planner.inputs import PlanInputs

GUARD = "guard"
RAISE = "raise"

_LASTS_WHILE_SAME = ("engine", "plugins", "env")


def weigh_blame(inputs: PlanInputs) -> Blame:
    launches = inputs.alike(_LASTS_WHILE_SAME)[::-1]
    if not launches:
        return Blame()
    inherited = launches[0][1].lessons.blame
    suspects, withdrawn, cleared = dict(inherited.suspects), dict(inherited.withdrawn), set(inherited.cleared)
    setup = launches[0][0].setup
    for record, plan in launches:
        if record.setup != setup:  # the user's edit may be what cured it
            suspects, setup = {}, record.setup
        made = changes_of(plan)
        on_trial = {name: cause for name, cause in suspects.items() if name not in made}
        if failure := unexplained_failure(record.seen):
            cleared |= {name for name, cause in on_trial.items() if cause == failure}
            suspects = {name: failure for name in [*on_trial, *made] if name not in cleared}
        elif record.seen.ready_after is not None:
            # A crash under load is disproved only by serving load.
            proven = [name for name, cause in on_trial.items() if cause != "crash" or record.seen.served]
            withdrawn |= dict.fromkeys(proven, record.time)
            suspects = {name: cause for name, cause in on_trial.items() if name not in proven}
            cleared -= set(made)
    return Blame(suspects=suspects if setup == inputs.setup else {}, withdrawn=withdrawn, cleared=sorted(cleared))


def changes_of(plan: Plan) -> list[str]:
    """The changes that could do harm. A lowered value is judged by the KV cache that it leaves."""
    requested, changed = plan.utilization.requested, plan.changes.utilization
    raised = [RAISE] if changed is not None and requested is not None and changed > requested else []
    return [*([GUARD] if plan.changes.guard != "off" else []), *raised, *plan.changes.env]


def unexplained_failure(seen: Seen) -> str | None:
    if seen.outcome == "failed_start" and seen.cause in (None, "unknown", "cuda_error"):
        return seen.cause or "unknown"
    return "crash" if seen.outcome == "crashed" and seen.cause == "cuda_error" else None


def held_back(blame: Blame, change: str, model: str) -> Finding | None:
    """Why a change is left out, if it is."""
    name = {GUARD: "The guard", RAISE: "A higher value"}.get(change, change)
    if change in blame.withdrawn:
        return Finding(
            "withdrawn",
            "warning",
            f"{name} stays off: a launch failed with it, and the one of {date_text(blame.withdrawn[change])} worked "
            "without it. It returns when the engine, its plugins or the env change, or after "
            f"`sidecar forget {model}`.",
        )
    if change in blame.suspects:
        text = f"{name} is left out this time: the last launch failed with it, and this one shows whether it was why."
        return Finding("on_trial", "warning", text)
    return None
