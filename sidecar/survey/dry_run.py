"""Plans a model of llama-swap's config without launching it."""

import os
from collections.abc import Callable
from typing import Literal, get_args

from sidecar.core.errors import InputError
from sidecar.core.plans import Finding, Mode, Plan
from sidecar.core.readings import Holder, Snapshot
from sidecar.core.settings import find_settings
from sidecar.core.settings_file import load_settings
from sidecar.core.units import size_text
from sidecar.occupancy.holders import Occupancy, without_holders
from sidecar.survey.fingerprint import entry_env
from sidecar.survey.inputs import ResolvedCommand, known_probe, resolve_command, wants_probe
from sidecar.survey.planning import Assembler
from sidecar.survey.workspace import Workspace
from sidecar.swap.config import SwapConfig
from sidecar.swap.wrapping import unwrap

Probing = Literal["run", "cache"]


def resolve_entry(
    workspace: Workspace, model: str, host: Snapshot, mode: Mode | None = None, *, may_run: bool = True
) -> ResolvedCommand:
    entry = workspace.swap_config().find(model)
    prefix, command = unwrap(entry.argv), workspace.command_for(entry)
    written = next((each for each in get_args(Mode) if each == prefix.mode), None)
    settings, fault = workspace.settings, None
    if named := prefix.config or (prefix.wrapped and entry_env(entry.env).get("SIDECAR_CONFIG")):
        try:  # `exec` will read that file, whichever one this command was given
            settings = load_settings(find_settings(os.path.join(command.cwd, os.path.expanduser(named))))
        except InputError as error:
            fault = f"`sidecar exec` cannot use its settings, and will run the command as written: {error}"
    resolved = resolve_command(entry.id, command, settings, mode or written, host, workspace.store, may_run=may_run)
    if fault:
        launch = resolved.launch
        launch.obstacle, launch.takes_value, launch.takes_env, launch.takes_guard = fault, False, False, False
    return resolved


class DryRun:
    """Plans against one reading of the cards. The plans are not masked."""

    def __init__(
        self,
        workspace: Workspace,
        occupancy: Occupancy,
        *,
        mode: Mode | None = None,
        probing: Probing = "run",
        progress: Callable[[str], None] | None = None,
    ) -> None:
        self._workspace = workspace
        self._occupancy = occupancy
        self._mode = mode
        self._may_run = probing == "run"
        self._progress = progress
        self._assembler = Assembler(workspace.settings, workspace.store, workspace.state_dir, workspace.swap_config)

    def plan(self, model: str) -> Plan:
        """Counts as free what llama-swap would stop first."""
        workspace, snapshot, store = self._workspace, self._occupancy.snapshot, self._workspace.store
        resolved = resolve_entry(workspace, model, snapshot, self._mode, may_run=self._may_run)
        probe = known_probe(resolved, snapshot, store)
        if not probe and self._may_run and wants_probe(resolved, snapshot):
            from sidecar.probe.service import probe as run_probe

            timeout = workspace.settings.probe_timeout
            probe = run_probe(resolved.launch, snapshot, store, timeout=timeout, progress=self._progress)
        stopped = _stopped_first(resolved.model, snapshot, workspace.swap_config())

        def will_go(holder: Holder) -> bool:
            if holder.kind == "sleeper":
                return holder.model == resolved.model
            return holder.kind == "leaving" or (holder.kind in ("model", "starting") and holder.model in stopped)

        staying = [tenant for tenant in self._occupancy.tenants if tenant.record.model not in stopped]
        expected = Occupancy(without_holders(snapshot, will_go), staying)
        plan, _ = self._assembler.plan(resolved, expected, probe, for_launch=False)
        ours = {gpu.index for gpu in plan.gpus}
        if going := [each for gpu in snapshot.gpus if gpu.index in ours for each in gpu.holders if will_go(each)]:
            names = ", ".join(dict.fromkeys(holder.model or holder.name for holder in going))
            size = size_text(sum(holder.bytes or 0 for holder in going))
            text = f"Counted as free: {size} of {names}, which stops first."
            plan.findings.append(Finding("freed_first", "info", text))
            plan.reasons.append(text)
        return plan


def _stopped_first(model: str, snapshot: Snapshot, config: SwapConfig) -> set[str]:
    holders = (holder for gpu in snapshot.gpus for holder in gpu.holders)
    running = {holder.model for holder in holders if holder.model and holder.kind in ("model", "starting")}
    return {model, *config.routing.evicted(model, running - {model})} & config.models.keys()
