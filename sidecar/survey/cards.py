"""The host as a command that only looks finds it: who holds each card, be it wrapped, on record or neither."""

from contextlib import suppress

from sidecar.core.errors import InputError
from sidecar.core.plans import Finding
from sidecar.core.readings import Holder, Reading
from sidecar.core.records import LaunchRecord
from sidecar.core.secrets import MASK
from sidecar.core.units import GIB
from sidecar.host.isolated import read_host_safely
from sidecar.host.process_table import ProcessTable
from sidecar.occupancy.holders import Occupancy, Tenant, without_holders
from sidecar.planner.plan import make_plan
from sidecar.survey.dry_run import resolve_entry
from sidecar.survey.inputs import gather_inputs, known_probe
from sidecar.survey.local_http import swap_states
from sidecar.survey.planning import masked_plan
from sidecar.survey.surveyor import READING_SECONDS, Surveyor
from sidecar.survey.unwrapped import Finder, Matcher, runs_entry_as_written
from sidecar.survey.workspace import Workspace, api_key_for
from sidecar.swap.config import SwapConfig

_UNLISTED = GIB // 2  # memory that no process accounts for is a model's only if there is more than this
_BUDGET_DOUBT = GIB


def survey(workspace: Workspace, reading: Reading | None = None) -> Occupancy:
    """Without a reading it takes one, in a child. It stores nothing, and asks no route that could start a model."""
    reading = reading or read_host_safely(READING_SECONDS)

    def url_of(record: LaunchRecord) -> str | None:
        if not record.url or MASK in record.url:
            with suppress(InputError):
                record.url = workspace.swap_config().find(record.model).proxy
        return record.url

    surveyor = Surveyor(workspace.store, url_of, keeps_notes=False)
    records = surveyor.records()
    occupancy = surveyor.occupancy(reading, records)
    if not _may_have_unwrapped(occupancy):
        return occupancy
    try:
        config = workspace.swap_config()
    except InputError:
        return occupancy

    table, swap, states = ProcessTable(), workspace.swap, _swap_states(workspace, config)
    matcher = Matcher(table, config.models, workspace.settings, swap.pid if swap else None)
    finder = Finder(matcher, table, reading, records, [model for model in states if model in config.models])
    finder.add_launches()
    for record in records:
        if states.get(record.model) == "ready" and not record.wrapped:
            record.seen.ready_after = record.seen.ready_after or 0.0
    surveyor.occupancy(reading, records)  # asks the container clients, whose word outranks a guess
    finder.add_hidden_containers(config.health_timeout)
    occupancy = surveyor.occupancy(reading, records)
    for tenant in occupancy.tenants:
        record, entry = tenant.record, config.models.get(tenant.record.model)
        is_undescribed = not record.wrapped and not record.plan and tenant.leader_alive
        if is_undescribed and entry and runs_entry_as_written(record, entry, table):
            _describe_start(workspace, tenant, occupancy, reading)

    stopping = [record.id for record in records if record.id < 0 and states.get(record.model) == "stopping"]
    occupancy = surveyor.occupancy(reading, records, stopping=stopping)
    occupancy.unfound = finder.missing()
    for record in records:
        leader = table.process(record.leader.pid)
        is_child = bool(leader and swap and swap.pid in (ancestor.pid for ancestor in leader.ancestors))
        if not record.wrapped and leader and not is_child and record.model not in states:
            occupancy.unmanaged.append(record.model)
    return occupancy


def _may_have_unwrapped(occupancy: Occupancy) -> bool:
    holders = (holder for gpu in occupancy.snapshot.gpus for holder in gpu.holders)
    return any(not tenant.record.wrapped for tenant in occupancy.tenants) or any(
        holder.kind == "other" or (holder.kind == "unattributed" and (holder.bytes or 0) > _UNLISTED)
        for holder in holders
    )


def _swap_states(workspace: Workspace, config: SwapConfig) -> dict[str, str]:
    """Empty if llama-swap does not say. No address is guessed: another program may have its default port."""
    url = workspace.settings.swap_url or (workspace.swap.url if workspace.swap else None)
    key = api_key_for(workspace.settings, config)
    return (swap_states(url.rstrip("/"), key) if url else None) or {}


def _describe_start(workspace: Workspace, tenant: Tenant, occupancy: Occupancy, reading: Reading) -> None:
    """Gives an unwrapped launch what a wrapper in `observe` mode would have recorded, so that it can teach."""
    record, is_blind = tenant.record, not any(tenant.held.values())

    def came_with_or_after(holder: Holder) -> bool:
        process = reading.processes.get(holder.pid or 0)
        if holder.launch == record.id or holder.kind == "leaving" or (process and process.id.start > record.began):
            return True
        return is_blind and record.seen.ready_after is not None and (holder.kind == "unattributed" or not holder.bytes)

    before = without_holders(occupancy.snapshot, came_with_or_after)
    resolved = resolve_entry(workspace, record.model, before, "observe", may_run=False)
    inputs = gather_inputs(resolved, before, workspace.store, known_probe(resolved, before, workspace.store))
    plan = make_plan(inputs)
    plan.verdict, plan.argv, plan.original_argv = "passthrough", resolved.command.argv, resolved.command.argv
    plan.findings = [Finding("unwrapped", "info", "It ran as written: the sidecar did not plan it.")]
    record.plan, record.setup, record.gpus = masked_plan(plan), inputs.setup, resolved.launch.gpus

    # Where the budget follows what was free, a holder that has left since would make the cache look too small.
    follows_free = plan.utilization.limit is None and plan.non_kv is not None
    if follows_free and record.seen.ready_after is not None and not record.seen.watched_start:
        unspent = _BUDGET_DOUBT + (resolved.launch.size.activations if resolved.launch.size else 0)
        record.seen.disturbed |= all(gpu.budget - tenant.held.get(gpu.index, 0) > unspent for gpu in plan.gpus)
