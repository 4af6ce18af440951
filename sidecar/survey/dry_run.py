"""Plans a model of llama-swap's config without launching it."""

from collections.abc import Callable
from typing import Literal, get_args

from sidecar.core.launches import Launch
from sidecar.core.plans import Finding, Mode, Plan
from sidecar.core.readings import Holder, Snapshot
from sidecar.core.units import size_text
from sidecar.occupancy.forecast import with_full_budgets, without_holders
from sidecar.occupancy.holders import Occupancy
from sidecar.survey import planning
from sidecar.survey.neighbours import Neighbours
from sidecar.survey.planning import ResolvedCommand
from sidecar.survey.workspace import Workspace
from sidecar.swap.routing import Routing
from sidecar.swap.wrapping import unwrap

Probing = Literal["run", "cache"]


def resolve_model(workspace: Workspace, model: str, snapshot: Snapshot, *, may_run: bool = True) -> Launch:
    return subject_in(workspace, model, snapshot, None, may_run=may_run).launch


def subject_in(
    workspace: Workspace, model: str, host: Snapshot, mode: Mode | None, *, may_run: bool
) -> ResolvedCommand:
    entry = workspace.swap_config().find(model)
    written = next((each for each in get_args(Mode) if each == unwrap(entry.argv).mode), None)
    command = workspace.command_for(entry)
    return planning.subject_of(
        entry.id, command, workspace.settings, mode or written, host, workspace.store, may_run=may_run
    )


def dry_run(
    workspace: Workspace,
    model: str,
    occupancy: Occupancy,
    *,
    mode: Mode | None = None,
    probing: Probing = "run",
    progress: Callable[[str], None] | None = None,
    neighbours: Neighbours | None = None,
) -> Plan:
    """Counts as free what llama-swap would stop first. The plan is not masked."""
    config, store = workspace.swap_config(), workspace.store
    subject = subject_in(workspace, model, occupancy.snapshot, mode, may_run=probing == "run")
    probe = planning.known_probe(subject, occupancy.snapshot, store)
    if not probe and probing == "run" and planning.wants_probe(subject, occupancy.snapshot):
        from sidecar.probe.service import probe as run_probe

        timeout = workspace.settings.probe_timeout
        probe = run_probe(subject.launch, occupancy.snapshot, store, timeout=timeout, progress=progress)

    stopped = _stopped_first(subject.model, occupancy.snapshot, config.routing) & config.models.keys()
    will_go = _going_with(stopped, subject.model)
    staying = [each for each in occupancy.tenants if each.phase == "starting" and each.record.model not in stopped]
    snapshot = with_full_budgets(without_holders(occupancy.snapshot, will_go), staying)
    inputs = planning.situation_of(subject, snapshot, store, probe)
    if subject.settings.mode == "max":
        neighbours = neighbours or Neighbours(config, workspace.settings, store)
        inputs.beside = neighbours.room_beside(subject, snapshot)
    plan = planning.finished_plan(
        subject,
        inputs,
        lambda: planning.guard_files_for(subject.launch, workspace.settings, workspace.state_dir, install=False),
    )
    ours = {gpu.index for gpu in plan.gpus}
    going = [
        holder for gpu in occupancy.snapshot.gpus if gpu.index in ours for holder in gpu.holders if will_go(holder)
    ]
    if going:
        names = ", ".join(dict.fromkeys(holder.model or holder.name for holder in going))
        size = size_text(sum(holder.bytes or 0 for holder in going))
        plan.findings.append(Finding("freed_first", "info", f"Counted as free: {size} of {names}, which stops first."))
        plan.reasons.append(plan.findings[-1].text)
    return plan


def _stopped_first(model: str, snapshot: Snapshot, routing: Routing) -> set[str]:
    running = {
        holder.model
        for gpu in snapshot.gpus
        for holder in gpu.holders
        if holder.model and holder.kind in ("model", "starting")
    }
    return {model, *routing.evicted(model, running - {model})}


def _going_with(stopped: set[str], model: str) -> Callable[[Holder], bool]:
    def will_go(holder: Holder) -> bool:
        if holder.kind == "sleeper":
            return holder.model == model
        return holder.kind == "leaving" or (holder.kind in ("model", "starting") and holder.model in stopped)

    return will_go
