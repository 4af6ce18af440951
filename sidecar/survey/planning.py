"""The one planning path of `plan`, `exec` and HTTP: gather the planner's inputs, plan, and rewrite the command."""

import os
from collections.abc import Callable

from msgspec import Struct, structs

from sidecar.core.launches import Changes, Command, Launch
from sidecar.core.paths import writable_by_others
from sidecar.core.plans import Finding, Mode, Plan
from sidecar.core.probes import ProbeResult
from sidecar.core.readings import Snapshot
from sidecar.core.secrets import mask_argv, mask_env, mask_text, secret_values
from sidecar.core.settings import ModelSettings, Settings
from sidecar.core.text import storable
from sidecar.launch.guard_env import GuardFiles
from sidecar.launch.shapes import resolve, rewrite
from sidecar.planner.inputs import PlanInputs
from sidecar.planner.plan import make_plan
from sidecar.probe.cache import cached_probe, cached_tuning
from sidecar.probe.layout import obstacle_to_probing
from sidecar.state.store import Store, unless_broken
from sidecar.survey.fingerprint import setup_of


def masked_plan(plan: Plan) -> Plan:
    secrets = secret_values(plan.original_argv, plan.env)
    findings = [Finding(each.code, each.level, mask_text(each.text, secrets)) for each in plan.findings]
    return structs.replace(
        plan,
        model=storable(plan.model),
        original_argv=mask_argv(plan.original_argv),
        argv=mask_argv(plan.argv),
        env=mask_env(plan.env),
        findings=findings,
        reasons=[finding.text for finding in findings],
    )


def storable_plan(plan: Plan) -> Plan:
    """With its secrets, for the user's own `--json`; only bytes that JSON cannot hold are escaped."""
    return structs.replace(
        masked_plan(plan),
        original_argv=[storable(word) for word in plan.original_argv],
        argv=[storable(word) for word in plan.argv],
        env={name: storable(value) for name, value in plan.env.items()},
    )


class ResolvedCommand(Struct, kw_only=True):
    """A command to plan."""

    model: str
    command: Command
    settings: ModelSettings
    launch: Launch


def subject_of(
    model: str, command: Command, settings: Settings, mode: Mode | None, host: Snapshot, store: Store, *, may_run: bool
) -> ResolvedCommand:
    own = settings.for_model(model)
    own = structs.replace(own, mode=mode or own.mode)
    launch = resolve(command, own, host.gpus, store, may_run=may_run)
    return ResolvedCommand(model=model, command=command, settings=own, launch=launch)


def known_probe(subject: ResolvedCommand, snapshot: Snapshot, store: Store) -> ProbeResult | None:
    return cached_probe(subject.launch, snapshot, store) if subject.settings.probe else None


def wants_probe(subject: ResolvedCommand, snapshot: Snapshot) -> bool:
    launch = subject.launch
    is_planned = launch.engine in ("vllm", "sglang") and launch.takes_value and bool(subject.settings.probe)
    return is_planned and not obstacle_to_probing(launch, snapshot)


def situation_of(subject: ResolvedCommand, snapshot: Snapshot, store: Store, probe: ProbeResult | None) -> PlanInputs:
    """`snapshot` shows the cards as the engine will find them."""
    history = unless_broken(lambda: store.history(subject.model)) or []
    return PlanInputs(
        model=subject.model,
        launch=subject.launch,
        snapshot=snapshot,
        settings=subject.settings,
        probe=probe,
        tuning=cached_tuning(subject.launch, snapshot, store) if subject.settings.probe else None,
        setup=setup_of(subject.command.argv, subject.launch, snapshot),
        history=history,
    )


def finished_plan(subject: ResolvedCommand, inputs: PlanInputs, guard_files: Callable[[], GuardFiles]) -> Plan:
    """`guard_files` is called only for a plan that wants the guard, and raises OSError if it cannot be had."""
    plan, guard = make_plan(inputs), None
    if plan.changes.guard != "off":
        try:
            guard = guard_files()
        except OSError as error:
            plan = make_plan(structs.replace(inputs, guard_obstacle=str(error)))
    command = subject.command
    plan.original_argv = plan.argv = command.argv
    if plan.changes != Changes():
        rewritten = rewrite(command, subject.settings, subject.launch, plan.changes, guard)
        plan.argv, plan.env = rewritten.argv, rewritten.env
    return plan


def guard_files_for(launch: Launch, settings: Settings, state_dir: str, *, install: bool) -> GuardFiles:
    from sidecar.survey.guard_files import guard_folder, install_guard

    folder = guard_folder(state_dir)
    if ":" in folder:
        raise OSError(f"PYTHONPATH cannot hold the colon in {folder}")
    if part := writable_by_others(folder):
        raise PermissionError(f"another user could write to {part}")
    host_folder: str | None = folder
    if settings.host_state_dir:
        host_folder = os.path.join(settings.host_state_dir, os.path.relpath(folder, state_dir))
    elif launch.container and any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv"))):
        raise OSError("the sidecar runs in a container, so mounting it takes the `host_state_dir` setting")
    return GuardFiles(install_guard(state_dir) if install else folder, host_folder)
