"""What the guard did in a launch. A plan only asks; a rescue or a cap counts when the guard's own line was seen."""

from sidecar.core.records import LaunchRecord
from sidecar.engines.registry import engine_for

_CURES = {
    "script": "The script may reset PYTHONPATH or VLLM_PLUGINS, start a container, or send the log elsewhere. "
    "Put `sidecar exec --` before the engine's own command in it.",
    "container": "The container's entrypoint may reset PYTHONPATH, or the container may be barred from the mount. "
    "Make the engine's own command the entrypoint.",
    "native": "Something may reset PYTHONPATH or VLLM_PLUGINS before vLLM starts, or send its log elsewhere.",
}


def guard_lines(record: LaunchRecord) -> list[str]:
    """Sentences for people. Empty if the plan asked for no rescue or cap, and none was seen."""
    if not (seen := record.seen.guard):
        return _about_silence(record)
    lines = []
    if seen.capped:
        lines.append(f"The guard lowered the value from {seen.capped.before:g} to {seen.capped.after:g}, as planned.")
    if seen.rescued:
        lines.append(
            f"The guard rescued the start: too little was free for {seen.rescued.before:g}, "
            f"so it lowered the value to {seen.rescued.after:g}."
        )
    return [*lines, *(f'The guard wrote "{text}".' for text in seen.declined)]


def _about_silence(record: LaunchRecord) -> list[str]:
    plan, seen = record.plan, record.seen
    is_too_early = seen.ready_after is None and seen.outcome is None and seen.weights is None
    if not plan or not (plan.changes.rescue or plan.changes.cap) or is_too_early:
        return []
    wanted = f"the cap of {plan.changes.cap:g}" if plan.changes.cap else "a rescue"
    silence = f"No line of the guard was seen in the log, so {wanted} is not known to have reached the engine."
    if seen.outcome == "unseen" or (seen.ready_after is None and not seen.lines):
        return [silence]  # nobody read the log, or the launch ended before any plugin could load
    kind = "container" if record.container else "native" if record.launcher == "native" else "script"
    cure = next((finding.text for finding in plan.findings if finding.code == "guard_doubt"), _CURES[kind])
    is_sure = engine_for(record.engine).has_guard or any(member.role == "engine_core" for member in seen.members)
    return [silence, cure if is_sure else f"The guard works only in vLLM. {cure}"]
