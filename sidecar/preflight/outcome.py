"""What the wrapper says, and the plans that need no planner."""

from sidecar.core.plans import Finding, Level, Plan
from sidecar.core.records import LaunchRecord
from sidecar.core.units import size_text
from sidecar.preflight.planning import Subject
from sidecar.tenants.census import Census, Tenant

_WAKES = "wakes"


def summary_lines(plan: Plan, state_problem: str | None) -> list[str]:
    """A line for what was done, and one more if there is something to warn of."""
    warnings = [finding.text for finding in plan.findings if finding.level == "warning"]
    changes = [finding.text for finding in plan.findings if finding.level == "change"]
    first = " ".join(changes) or (warnings.pop(0) if warnings else next(iter(plan.reasons), "Unchanged."))
    if state_problem:
        warnings.append(f"This launch is not on record: {state_problem}.")
    return [f"{plan.model}: {first}", *([" ".join(warnings)] if warnings else [])]


def passthrough(model: str, argv: list[str], code: str, level: Level, text: str) -> Plan:
    findings = [Finding(code, level, text)]
    return Plan(model=model, verdict="passthrough", argv=argv, original_argv=argv, findings=findings)


def is_wake(record: LaunchRecord) -> bool:
    """Its time says nothing of how long a cold start takes."""
    return record.plan is not None and any(finding.code == _WAKES for finding in record.plan.findings)


def wake_plan(subject: Subject, census: Census) -> Plan | None:
    """None if no engine is there to wake, so that this is a cold start."""
    launch, argv = subject.launch, subject.command.argv
    engines = (tenant for tenant in census.tenants if tenant.held and tenant.phase in ("asleep", "serving"))
    sleeper = next((tenant for tenant in engines if tenant.record.wakes and tenant.record.url == launch.url), None)
    if not sleeper:
        return None
    text = "Wakes the sleeping engine, which keeps the value that it started with."
    plan = passthrough(subject.model, argv, _WAKES, "info", text)
    plan.engine, plan.launcher = launch.engine, launch.launcher
    plan.findings += _shortfalls(sleeper, census)
    return plan


def _shortfalls(sleeper: Tenant, census: Census) -> list[Finding]:
    free = {gpu.index: gpu.free for gpu in census.snapshot.gpus}
    planned = sleeper.record.plan.gpus if sleeper.record.plan and sleeper.phase == "asleep" else []
    gaps = {
        gpu.index: gpu.budget + gpu.overhead.bytes - sleeper.held.get(gpu.index, 0) - free.get(gpu.index, 0)
        for gpu in planned
    }
    return [
        Finding("wake_short", "warning", f"The wake may not fit: GPU{gpu} is about {size_text(gap)} short.")
        for gpu, gap in gaps.items()
        if gap > 0
    ]
