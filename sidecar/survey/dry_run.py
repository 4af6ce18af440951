"""Plans a launch without making it."""

import os
from collections.abc import Callable, Iterator
from functools import cached_property, partial

from msgspec import structs

from sidecar.core.errors import InputError
from sidecar.core.launches import Changes
from sidecar.core.plans import Figure, Finding, Mode, Need, Plan
from sidecar.core.probes import ProbeResult
from sidecar.core.readings import Holder, Running, Snapshot, size_of
from sidecar.core.records import LaunchRecord
from sidecar.core.settings import find_settings
from sidecar.core.settings_file import load_settings
from sidecar.core.text import listed
from sidecar.core.units import GIB, size_text
from sidecar.launch.shape import Installations
from sidecar.occupancy.holders import Occupancy, without_holders
from sidecar.planner.inputs import PlanInputs
from sidecar.state.signals import is_enabled
from sidecar.survey.fingerprint import entry_env
from sidecar.survey.inputs import (
    START_TIME_FACTOR,
    ResolvedCommand,
    known_probe,
    last_start_seconds,
    resolve_command,
    wants_probe,
    would_time_out_again,
    written_mode,
)
from sidecar.survey.neighbours import Neighbours
from sidecar.survey.planning import Assembler
from sidecar.survey.running import measure, running_findings, serving_tenants
from sidecar.survey.workspace import Workspace
from sidecar.swap.config import SwapConfig
from sidecar.swap.source import original
from sidecar.swap.wrapping import unwrap

_READ_PER_SECOND = GIB  # of weights, from an SSD


def resolve_entry(
    workspace: Workspace,
    model: str,
    host: Snapshot,
    mode: Mode | None = None,
    *,
    may_run: bool = True,
    installations: Installations | None = None,
) -> ResolvedCommand:
    entry = workspace.swap_config().find(model)
    prefix, command = unwrap(entry.argv), workspace.command_for(entry)
    written = written_mode(entry.argv)
    settings, fault = workspace.settings, None
    if named := prefix.config or (prefix.wrapped and entry_env(entry.env).get("SIDECAR_CONFIG")):
        try:  # `exec` will read that file, whichever one this command was given
            settings = load_settings(find_settings(os.path.join(command.cwd, os.path.expanduser(named))))
        except InputError as error:
            fault = f"`sidecar exec` cannot use its settings, and will run the command as written: {error}"
    resolved = resolve_command(
        entry.id,
        command,
        settings,
        mode or written,
        host,
        workspace.store,
        may_run=may_run,
        installations=installations,
    )
    if fault:
        launch = resolved.launch
        launch.obstacle, launch.takes_value, launch.takes_env, launch.takes_guard = fault, False, False, False
    return resolved


def neighbours_in(workspace: Workspace, host: Snapshot) -> Neighbours:
    resolve = partial(resolve_entry, workspace, host=host, may_run=False, installations={})
    return Neighbours(workspace.swap_config(), resolve, workspace.settings, workspace.store, host, workspace.swap)


class DryRun:
    """Plans against one reading of the cards, and stores nothing but a probe's result. The plans are not masked."""

    def __init__(
        self,
        workspace: Workspace,
        occupancy: Occupancy,
        *,
        mode: Mode | None = None,
        may_run: bool = True,
        progress: Callable[[str], None] | None = None,
    ) -> None:
        self.workspace = workspace
        self.snapshot = occupancy.snapshot
        self.mode = mode
        self.may_run = may_run  # a probe, or a container to read an image
        self._occupancy = occupancy
        self._progress = progress
        self._assembler = Assembler(workspace.settings, workspace.store, workspace.state_dir, lambda: self.neighbours)
        self._serving = serving_tenants(occupancy)
        self._measured: dict[str, tuple[Running, LaunchRecord]] = {}

    @cached_property
    def config(self) -> SwapConfig | None:
        """A command that is in no config can be planned without one."""
        try:
            return self.workspace.swap_config()
        except InputError:
            return None

    @cached_property
    def neighbours(self) -> Neighbours | None:
        return neighbours_in(self.workspace, self.snapshot) if self.config else None

    def resolve(self, model: str) -> ResolvedCommand:
        known = self.neighbours.resolved(model) if self.neighbours and self.mode is None else None
        if known and not (self.may_run and known.launch.container):
            return known
        return resolve_entry(self.workspace, model, self.snapshot, self.mode, may_run=self.may_run)

    def plan(self, model: str) -> Plan:
        return self.plan_command(self.resolve(model))

    def plan_command(self, resolved: ResolvedCommand) -> Plan:
        """The plan, with all that only a dry run has to say."""
        plan, inputs = self._assemble(resolved, self._probe(resolved), None)
        if measured := self._running(resolved.model):
            plan.running = measured[0]
            plan.findings += self._about_the_running_launch(*measured, plan, inputs)
        plan.findings += [
            *self._why_nothing_is_applied(plan),
            *self._about_the_start_time(inputs, is_running=measured is not None),
            *self._about_other_models(plan),
        ]
        plan.reasons = [finding.text for finding in plan.findings]
        return plan

    def trial(self, resolved: ResolvedCommand, without: Callable[[Holder], bool] | None = None) -> Plan:
        """The planner's answer alone, with those holders gone too. It runs no probe."""
        return self._assemble(resolved, known_probe(resolved, self.snapshot, self.workspace.store), without)[0]

    def cards_for(self, model: str) -> Snapshot:
        """The cards without what llama-swap would stop before it starts this model."""
        return without_holders(self.snapshot, self._leaves_first(model))

    def _probe(self, resolved: ResolvedCommand) -> ProbeResult | None:
        snapshot, store = self.snapshot, self.workspace.store
        probe = known_probe(resolved, snapshot, store)
        if probe or not self.may_run or not wants_probe(resolved, snapshot):
            return probe
        from sidecar.probe.service import probe as run_probe

        timeout = self.workspace.settings.probe_timeout
        return run_probe(resolved.launch, snapshot, store, timeout=timeout, progress=self._progress)

    def _assemble(
        self, resolved: ResolvedCommand, probe: ProbeResult | None, without: Callable[[Holder], bool] | None
    ) -> tuple[Plan, PlanInputs]:
        snapshot, stopped = self.cards_for(resolved.model), self._stopped_first(resolved.model)
        staying = [tenant for tenant in self._occupancy.tenants if tenant.record.model not in stopped]
        expected = Occupancy(without_holders(snapshot, without) if without else snapshot, staying)
        unwatched = self._unwatched(resolved.model)
        return self._assembler.plan(resolved, expected, probe, for_launch=False, running=unwatched)

    def _stopped_first(self, model: str) -> set[str]:
        if not self.config:
            return set()
        holders = (holder for gpu in self.snapshot.gpus for holder in gpu.holders)
        running = {holder.model for holder in holders if holder.model and holder.kind in ("model", "starting")}
        evicted = self.config.routing.evicted(model, running - {model, *self._occupancy.unmanaged})
        return {model, *evicted} & self.config.models.keys()

    def _leaves_first(self, model: str) -> Callable[[Holder], bool]:
        stopped = self._stopped_first(model)

        def leaves(holder: Holder) -> bool:
            if holder.kind == "sleeper":
                return holder.model == model
            return holder.kind == "leaving" or (holder.kind in ("model", "starting") and holder.model in stopped)

        return leaves

    def _unwatched(self, model: str) -> LaunchRecord | None:
        """The model's running launch with its figures, unless a daemon has put them on record."""
        measured = self._running(model)
        return measured[1] if measured and not self._serving[model].record.seen.gpus else None

    def _running(self, model: str) -> tuple[Running, LaunchRecord] | None:
        """The model's figures if it is serving, and its record with them filled in."""
        if model not in self._measured and (tenant := self._serving.get(model)):
            running, seen = measure(tenant.record, self.snapshot)
            self._measured[model] = running, structs.replace(tenant.record, seen=seen)
        return self._measured.get(model)

    def _about_the_running_launch(
        self, running: Running, record: LaunchRecord, plan: Plan, inputs: PlanInputs
    ) -> Iterator[Finding]:
        yield from running_findings(running)
        if not record.plan or record.setup != inputs.setup:
            text = "It was started with another command or set-up than the one planned here."
            yield Finding("running_differs", "info", text)
        elif self._unwatched(inputs.model) and _has_learned(plan):
            text = "This plan has learned from that launch. The wrapper does so only once `sidecar serve` has seen it."
            yield Finding("running_unwatched", "info", text)

    def _why_nothing_is_applied(self, plan: Plan) -> Iterator[Finding]:
        entry = self.config.models.get(plan.model) if self.config else None
        has_changes = plan.changes != Changes()
        if not self._is_enabled:
            text = "The sidecar is off, so nothing is applied and launches run as written. `sidecar on` undoes that."
            yield Finding("off", "warning", text)
        elif has_changes and entry and self._runs_original and not unwrap(entry.argv).wrapped:
            text = "Nothing is applied yet, as llama-swap does not use the wrapper. `sidecar install` sets that up."
            if self._has_wrapped_entry:
                text = f"Nothing is applied to {plan.model}, as its entry does not start with `sidecar exec`."
            yield Finding("not_wrapped", "advice", text)

    @cached_property
    def _has_wrapped_entry(self) -> bool:
        return self.config is not None and any(unwrap(each.argv).wrapped for each in self.config.models.values())

    @cached_property
    def _is_enabled(self) -> bool:
        return is_enabled(self.workspace.state_dir)

    @cached_property
    def _runs_original(self) -> bool:
        """Whether llama-swap was given the user's own config, and not the derived one."""
        source = self.workspace.swap.source if self.workspace.swap else None
        return source is not None and original(source) == source

    def _about_the_start_time(self, inputs: PlanInputs, *, is_running: bool) -> Iterator[Finding]:
        if not self.config:
            return
        timeout, size = self.config.health_timeout, inputs.launch.size
        limit = f"llama-swap's `healthCheckTimeout` of {timeout} s"
        seconds = last_start_seconds(inputs.history)
        if would_time_out_again(inputs.history, timeout):
            cause, seconds = f"Its last start outlasted {limit}.", timeout
        elif seconds:
            cause = f"Its last start took {seconds:.0f} s, so the next may outlast {limit}."
        elif size and not is_running and not any(record.seen.ready_after is not None for record in inputs.history):
            weights = sum(stage.weights for stage in size.stages or [size]) * (inputs.launch.args.tp or 1)
            seconds = inputs.engine.set_up_seconds(inputs.launch) + weights / _READ_PER_SECOND
            cause = (
                f"A first start is likely to outlast {limit}: it takes about {round(seconds, -1):.0f} s to read "
                f"{size_text(weights)} of weights at 1 GiB/s and set the engine up (estimated)."
            )
            if seconds <= timeout:  # an estimate is no reason for a margin
                return
        if seconds and seconds * START_TIME_FACTOR >= timeout:
            yield Finding("slow_start", "advice", f"{cause} Raise it to {round(2 * seconds + 5, -1):.0f}.")

    def _about_other_models(self, plan: Plan) -> Iterator[Finding]:
        ours, leaves = {gpu.index for gpu in plan.gpus}, self._leaves_first(plan.model)
        holders = [holder for gpu in self.snapshot.gpus if gpu.index in ours for holder in gpu.holders]
        if self._occupancy.unfound and any(not holder.model and holder.kind != "desktop" for holder in holders):
            text = (
                f"llama-swap runs {listed(self._occupancy.unfound)}, whose processes cannot be seen from here. "
                "Any memory of theirs counts as another program's, although llama-swap may free it first."
            )
            yield Finding("models_unseen", "warning", text)
        if going := [holder for holder in holders if leaves(holder)]:
            names = list(dict.fromkeys(holder.model or holder.name for holder in going))
            size = size_text(size_of(going))
            text = f"Counted as free: {size} of {listed(names)}, which stop{'s' * (len(names) == 1)} first"
            is_entry = not self.config or plan.model in self.config.models
            yield Finding("freed_first", "info", text + ("." if is_entry else " once this is in llama-swap's config."))


def _has_learned(plan: Plan) -> bool:
    figures: list[Need | Figure] = [*plan.needs, *(gpu.strays for gpu in plan.gpus if gpu.strays.bytes)]
    return any(figure.source == "learned" for figure in (*figures, plan.non_kv) if figure)
