"""What the guard did in a launch. A plan only asks; a rescue or a cap counts when the guard's own line was seen."""

from sidecar.core.plans import Finding
from sidecar.core.records import LaunchRecord
from sidecar.core.text import continued
from sidecar.engines.registry import engine_for
from sidecar.state.learning import report_of

_CURES = {
    "script": "The script may reset PYTHONPATH or VLLM_PLUGINS, start a container, or send the log elsewhere. "
    "Put `sidecar exec --` before the engine's own command in it.",
    "container": "The container's entrypoint may reset PYTHONPATH, or the container may be barred from the mount. "
    "Make the engine's own command the entrypoint.",
    "native": "Something may reset PYTHONPATH or VLLM_PLUGINS before vLLM starts, or send its log elsewhere.",
}


def guard_changes(record: LaunchRecord) -> list[str]:
    seen = record.seen.guard
    made = (("cap", seen.capped), ("rescue", seen.rescued)) if seen else ()
    return [f"value {each.was} -> {each.after:g} (the guard's {kind})" for kind, each in made if each]


def with_guard_findings(record: LaunchRecord, planned: list[Finding]) -> list[Finding]:
    """The plan's findings and the guard's. Once it is known whether the guard arrived, the plan's guesses go."""
    is_settled = record.command_stamp and (record.seen.guard or cure_for_lost_guard(record))
    kept = [each for each in planned if not (is_settled and each.code in ("guard_doubt", "remedy"))]
    return kept + _guard_findings(record)


def _guard_findings(record: LaunchRecord) -> list[Finding]:
    """Empty if the plan asked for no rescue or cap, and none was seen."""
    if not (seen := record.seen.guard):
        return _guard_unseen(record)
    findings = []
    if seen.capped:
        did = f"lowered the value from {seen.capped.was}" if seen.capped.before else "set the value"
        findings.append(Finding("capped", "change", f"The guard {did} to {seen.capped.after:g}, as it was asked."))
    if seen.rescued:
        text = f"too little was free for {seen.rescued.was}, so it lowered the value to {seen.rescued.after:g}"
        did = "tried to rescue" if record.seen.outcome == "failed_start" else "rescued"
        findings.append(Finding("rescued", "change", f"The guard {did} the start: {text}."))
    return [*findings, *(Finding("declined", "warning", f'The guard wrote "{text}".') for text in seen.declined)]


def _guard_unseen(record: LaunchRecord) -> list[Finding]:
    plan, seen = record.plan, record.seen
    if not plan or not (plan.changes.rescue or plan.changes.cap):
        return []
    wanted = f"the cap of {plan.changes.cap:g}" if plan.changes.cap else "the rescue"
    silence = f"No line of the guard was seen in the log, so {wanted} is not known to have reached the engine."
    if cure := cure_for_lost_guard(record):
        return [Finding("guard_unseen", "warning" if _could_load_it(record) else "info", f"{silence} {cure}")]
    return [Finding("guard_unseen", "info", silence)] if seen.outcome or seen.ready_after is not None else []


def cure_for_lost_guard(record: LaunchRecord) -> str | None:
    """For a launch that was given the guard, and was watched past the point at which the guard writes its line."""
    plan, seen = record.plan, record.seen
    is_past = bool(seen.ready_after) or seen.weights is not None or seen.cause == "refused"
    if not plan or not plan.changes.rescue or seen.guard or not is_past:
        return None
    kind = "container" if record.container else "native" if record.launcher == "native" else "script"
    cure = next((finding.text for finding in plan.findings if finding.code == "guard_doubt"), _CURES[kind])
    return cure if _could_load_it(record) else f"It works only in vLLM. If this is vLLM: {continued(cure)}"


def _could_load_it(record: LaunchRecord) -> bool:
    """An unknown script may run any program."""
    has_core = any(member.role == "engine_core" for member in record.seen.members)
    return engine_for(record.engine).has_guard or has_core or record.seen.cause == "refused"


def value_asked(record: LaunchRecord) -> float | None:
    """None if it was not set. A script's own is known only from the guard's report."""
    if report := report_of(record):
        return report.value
    return record.plan.utilization.requested if record.plan and not record.plan.utilization.is_default else None


def value_used(record: LaunchRecord) -> float | None:
    """As the engine or the guard gave it, or else as the command did. A cap that was not seen does not count."""
    if record.seen.sizes_itself and record.seen.utilization == 1 and record.plan and not value_asked(record):
        return None  # the engine's figure for a value that is not set
    if record.seen.utilization or not record.plan:
        return record.seen.utilization
    return record.plan.utilization.requested if record.plan.changes.cap else record.plan.utilization.planned
