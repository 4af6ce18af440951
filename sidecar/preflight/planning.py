"""The one planning path of `plan`, `exec` and HTTP: gather the planner's inputs, plan, and rewrite the command."""

import os
from collections.abc import Callable

from msgspec import Struct, structs

from sidecar.core.launches import Changes, Command, Launch
from sidecar.core.paths import writable_by_others
from sidecar.core.plans import Mode, Plan
from sidecar.core.probes import ProbeResult
from sidecar.core.readings import Snapshot
from sidecar.core.settings import ModelSettings, Settings
from sidecar.launch.guard_env import GuardFiles
from sidecar.launch.resolve import resolve
from sidecar.launch.rewrite import rewrite
from sidecar.planner.plan import make_plan
from sidecar.planner.situation import Situation
from sidecar.preflight.steering import setup_of
from sidecar.probe.cache import cached_probe, cached_tuning
from sidecar.probe.layout import obstacle_to_probing
from sidecar.state.store import Store, unless_broken


class Subject(Struct, kw_only=True):
    """A command to plan."""

    model: str
    command: Command
    settings: ModelSettings
    launch: Launch


def subject_of(
    model: str, command: Command, settings: Settings, mode: Mode | None, host: Snapshot, store: Store, *, may_run: bool
) -> Subject:
    own = settings.for_model(model)
    own = structs.replace(own, mode=mode or own.mode)
    launch = resolve(command, own, host.gpus, store, may_run=may_run)
    return Subject(model=model, command=command, settings=own, launch=launch)


def known_probe(subject: Subject, snapshot: Snapshot, store: Store) -> ProbeResult | None:
    return cached_probe(subject.launch, snapshot, store) if subject.settings.probe else None


def wants_probe(subject: Subject, snapshot: Snapshot) -> bool:
    launch = subject.launch
    is_planned = launch.engine in ("vllm", "sglang") and launch.takes_value and bool(subject.settings.probe)
    return is_planned and not obstacle_to_probing(launch, snapshot)


def situation_of(subject: Subject, snapshot: Snapshot, store: Store, probe: ProbeResult | None) -> Situation:
    """`snapshot` shows the cards as the engine will find them."""
    history = unless_broken(lambda: store.history(subject.model)) or []
    return Situation(
        model=subject.model,
        launch=subject.launch,
        snapshot=snapshot,
        settings=subject.settings,
        probe=probe,
        tuning=cached_tuning(subject.launch, snapshot, store) if subject.settings.probe else None,
        setup=setup_of(subject.command.argv, subject.launch, snapshot),
        history=history,
    )


def finished_plan(subject: Subject, situation: Situation, guard_files: Callable[[], GuardFiles]) -> Plan:
    """`guard_files` is called only for a plan that wants the guard, and raises OSError if it cannot be had."""
    plan, guard = make_plan(situation), None
    if plan.changes.guard != "off":
        try:
            guard = guard_files()
        except OSError as error:
            plan = make_plan(structs.replace(situation, guard_obstacle=str(error)))
    command = subject.command
    plan.original_argv = plan.argv = command.argv
    if plan.changes != Changes():
        rewritten = rewrite(command, subject.settings, subject.launch, plan.changes, guard)
        plan.argv, plan.env = rewritten.argv, rewritten.env
    return plan


def guard_files_for(launch: Launch, settings: Settings, state_dir: str, *, install: bool) -> GuardFiles:
    from sidecar.preflight.guard_files import guard_folder, install_guard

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
