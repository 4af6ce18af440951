"""What the wrapper says, and its plan for a command that only wakes an engine."""

from sidecar.core.plans import Finding, Plan
from sidecar.core.units import size_text
from sidecar.preflight.planning import Subject
from sidecar.tenants.census import Census, Tenant


def summary_lines(plan: Plan, state_problem: str | None) -> list[str]:
    """A line for what was done, and one more if there is something to warn of."""
    warnings = [finding.text for finding in plan.findings if finding.level == "warning"]
    changes = [finding.text for finding in plan.findings if finding.level == "change"]
    first = " ".join(changes) or (warnings.pop(0) if warnings else plan.findings[0].text)
    if state_problem:
        warnings.append(f"This launch is not on record: {state_problem}.")
    return [f"{plan.model}: {first}", *([" ".join(warnings)] if warnings else [])]


def wake_plan(subject: Subject, census: Census) -> Plan | None:
    """None if no engine is there to wake, so that this is a cold start."""
    launch, argv = subject.launch, subject.command.argv
    engines = (tenant for tenant in census.tenants if tenant.held and tenant.phase in ("asleep", "serving"))
    sleeper = next((tenant for tenant in engines if tenant.record.wakes and tenant.record.url == launch.url), None)
    if not sleeper:
        return None
    findings = [Finding("wakes", "info", "Wakes the sleeping engine, which keeps the value that it started with.")]
    findings += _shortfalls(sleeper, census)
    return Plan(
        model=subject.model,
        verdict="passthrough",
        engine=launch.engine,
        launcher=launch.launcher,
        original_argv=argv,
        argv=argv,
        findings=findings,
        reasons=[finding.text for finding in findings],
    )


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
