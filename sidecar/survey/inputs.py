"""Gathers the planner's inputs for one command: its engine and cards, the probe's result, and earlier launches."""

from collections.abc import Iterable
from typing import get_args

from msgspec import Struct, structs

from sidecar.core.guard import GuardReport
from sidecar.core.launches import Command, Launch
from sidecar.core.plans import Mode
from sidecar.core.probes import ProbeResult
from sidecar.core.readings import Snapshot
from sidecar.core.records import LaunchRecord
from sidecar.core.settings import ModelSettings, Settings
from sidecar.engines.registry import engine_for
from sidecar.launch.shape import Installations
from sidecar.launch.shapes import resolve
from sidecar.planner.inputs import PlanInputs
from sidecar.probe.cache import cached_probe, cached_tuning
from sidecar.probe.layout import obstacle_to_probing
from sidecar.state.learning import is_wake, report_of
from sidecar.state.store import Store, unless_broken
from sidecar.survey.fingerprint import setup_of
from sidecar.swap.wrapping import unwrap

START_TIME_FACTOR = 1.2  # the next start may be this much slower than the last
_TIMEOUT_SLACK = 10  # seconds between llama-swap's giving up and the engine's end


class ResolvedCommand(Struct, kw_only=True):
    """A command to plan, with its engine, cards and model found."""

    model: str
    command: Command
    settings: ModelSettings
    launch: Launch
    as_written: Launch | None = None  # without the guard's report, if `launch` rests on one


def resolve_command(
    model: str,
    command: Command,
    settings: Settings,
    mode: Mode | None,
    host: Snapshot,
    store: Store,
    *,
    may_run: bool,
    installations: Installations | None = None,
) -> ResolvedCommand:
    """Only with `may_run` is a container started, to read an image that is not in the cache."""
    own = settings.for_model(model)
    own = structs.replace(own, mode=mode or own.mode)
    launch = resolve(command, own, host.gpus, store, may_run=may_run, installations=installations)
    if not (report := last_report(model, launch, own, store)):
        return ResolvedCommand(model=model, command=command, settings=own, launch=launch)
    reported = resolve(command, own, host.gpus, store, may_run=may_run, report=report)
    return ResolvedCommand(model=model, command=command, settings=own, launch=reported, as_written=launch)


def written_mode(argv: list[str]) -> Mode | None:
    """The `--mode` of an entry's own wrapper."""
    written = unwrap(argv).mode
    return next((mode for mode in get_args(Mode) if mode == written), None)


def last_report(model: str, launch: Launch, settings: ModelSettings, store: Store) -> GuardReport | None:
    """What the guard last found behind this very command. An edit to the command or its script voids that."""
    if not (launch.guard_only and launch.command_stamp) or settings.guard == "off":
        return None
    records = (record for each in unless_broken(lambda: store.learned(model)) or [] for record in each.launches)
    same = [record for record in records if record.command_stamp == launch.command_stamp and record.seen.guard]
    return report_of(max(same, key=lambda record: record.id)) if same else None


def known_probe(resolved: ResolvedCommand, snapshot: Snapshot, store: Store) -> ProbeResult | None:
    return cached_probe(resolved.launch, snapshot, store) if resolved.settings.probe else None


def wants_probe(resolved: ResolvedCommand, snapshot: Snapshot) -> bool:
    launch = resolved.launch
    is_planned = bool(engine_for(launch.engine).value_flag and launch.takes_value and resolved.settings.probe)
    return is_planned and not obstacle_to_probing(launch, snapshot)


def gather_inputs(resolved: ResolvedCommand, snapshot: Snapshot, store: Store, probe: ProbeResult | None) -> PlanInputs:
    """`snapshot` shows the cards as the engine will find them."""
    ours = [gpu for gpu in snapshot.gpus if gpu.index in (resolved.launch.gpus or ())]
    periods = unless_broken(store.card_periods) or {}
    setup = setup_of(resolved.command.argv, resolved.as_written or resolved.launch, snapshot)
    return PlanInputs(
        model=resolved.model,
        launch=resolved.launch,
        snapshot=snapshot,
        settings=resolved.settings,
        probe=probe,
        tuning=cached_tuning(resolved.launch, snapshot, store) if resolved.settings.probe else None,
        setup=setup | (resolved.launch.report.as_setup() if resolved.launch.report else {}),
        learned=unless_broken(lambda: store.learned(resolved.model)) or [],
        card_periods={gpu.index: periods.get(gpu.uuid, []) for gpu in ours},
    )


def last_start_seconds(history: Iterable[LaunchRecord]) -> float | None:
    """Of the newest cold start that became ready."""
    return next((each.seen.ready_after for each in history if each.seen.ready_after and not is_wake(each)), None)


def would_time_out_again(history: list[LaunchRecord], timeout: int) -> bool:
    """Not if the limit has been raised since."""
    last = next((each for each in history if each.seen.ready_after or each.seen.cause == "timeout"), None)
    if last is None or last.seen.cause != "timeout" or last.seen.leader_gone is None:
        return False
    return last.seen.leader_gone - last.began + _TIMEOUT_SLACK >= timeout
