"""What the wrapper's child does: wait for the cards, probe, plan, record, and tell its parent what to run."""

import os
import time
import zlib
from contextlib import suppress
from functools import cached_property, partial
from typing import cast, get_args

from msgspec import Struct, structs

from sidecar import __version__
from sidecar.core.clock import uptime
from sidecar.core.errors import InputError
from sidecar.core.invocation import Invocation
from sidecar.core.launches import Command, Launch
from sidecar.core.learned import LearnedSetup
from sidecar.core.paths import state_dir
from sidecar.core.plans import Finding, Level, Mode, Plan
from sidecar.core.probes import ProbeResult
from sidecar.core.readings import Reading
from sidecar.core.records import LaunchRecord
from sidecar.core.secrets import mask_argv, mask_text, secret_values
from sidecar.core.settings import Settings, find_settings
from sidecar.core.text import storable
from sidecar.core.units import size_text
from sidecar.host.gpus import read_host
from sidecar.host.processes import is_alive, read_process
from sidecar.launch.guard import without_guard
from sidecar.launch.shapes import describe
from sidecar.occupancy.holders import Occupancy, find_occupancy, without_holders
from sidecar.preflight.child import Allow, Say, Send, Start, Step, Unchanged
from sidecar.preflight.parent_swap import ParentSwap, StopDetector
from sidecar.preflight.recorder import Recorder
from sidecar.preflight.settle import POLL_SECONDS, Settler
from sidecar.probe.turn import cancel_probes
from sidecar.state.database import StateError
from sidecar.state.learning import WAKES, is_wake, timed_out_after_a_wait
from sidecar.state.signals import is_enabled
from sidecar.state.store import Store, unless_broken
from sidecar.survey.inputs import (
    START_TIME_FACTOR,
    ResolvedCommand,
    known_probe,
    resolve_command,
    wants_probe,
)
from sidecar.survey.planning import Assembler
from sidecar.survey.surveyor import READING_SECONDS, Surveyor
from sidecar.swap.wrapping import unwrap

_UNKNOWN_TIMEOUT = 120.0
_LAST_STEPS_SECONDS = 3.0  # planning after the wait, and llama-swap's next health check
_SHORTEST_PROBE = 3.0
_CANCEL_SECONDS = 3.0
_ABANDONED_PROBE_SECONDS = 1.0
_OUTCOME_SECONDS = 2.0


class Preparation:
    def __init__(self, given: Invocation, send: Send) -> None:
        self._given = given
        self._send = send
        self._state_dir = state_dir()
        self._store = Store(self._state_dir)
        if not (wrapper := read_process(given.pid)):
            raise ProcessLookupError("the wrapper cannot be found in /proc")
        self._wrapper = wrapper
        self._recorder = Recorder(self._store, wrapper)

    def run(self) -> None:
        given = self._given
        if not is_enabled(self._state_dir) or self._recorder.is_planned_already():
            self._send(Start(self._program(), given.argv, {}))
            return
        if given.mistake or given.options.get("--mode", "fit") not in get_args(Mode):
            raise InputError(given.mistake or "--mode takes observe, fit or max")
        record, stop_detector = self._record, self._stop_detector  # made early, so that it sees every stop
        mode = self._mode(record)
        record.launched = record.plan = None
        if self._is_only_another_wrapper():
            plan = _passthrough(record.model, given.argv, "handed_on", "info", "The wrapper inside makes the plan.")
            plan.mode = mode or self._settings.for_model(record.model).mode or plan.mode
            self._recorder.save_launched(record, plan, self._settings.keep_days)
            self._send(Start(self._program(), given.argv, {}))
            return
        self._recorder.save(record)
        plan, program = self._plan(record, mode), self._program()
        if seconds := stop_detector.seconds_to_hold(record.model):
            self._send(Allow(seconds))
            time.sleep(seconds)
        self._recorder.save_launched(record, plan, self._settings.keep_days)
        if record.container or is_wake(record) or not unwrap(given.argv).wrapped:  # else the inner wrapper says it
            for line in _log_lines(record.plan or plan, self._recorder.problem):
                self._say(line)
        self._send(Start(program, plan.argv, self._outer_guard_undone | plan.env))

    def give_up(self, cause: str) -> None:
        """After a fault: puts the launch on record as it will now run."""
        given = self._given
        cause = mask_text(cause.removeprefix("InputError: "), secret_values(given.argv, given.env))
        text = f"Running the command unchanged after a fault: {cause}"
        try:
            settings = self._settings
        except Exception:  # then the settings are the fault that is being reported
            settings = self._settings = Settings()
        record = self._record
        if record.engine == "unknown":
            with suppress(Exception):  # this may be the very step that failed
                _copy_to_record(self._described(given.argv, record.model), record)
        if record.gpus != []:
            cancel_probes(self._state_dir, _ABANDONED_PROBE_SECONDS, record.gpus)
        plan = _passthrough(record.model, given.argv, "fault", "warning", text)
        self._recorder.save_launched(record, plan, settings.keep_days)
        if not self._recorder.daemon_listens:
            self._surveyor.close_ended(each for each in self._surveyor.records() if not (each.wakes or each.container))
        self._send(Unchanged(self._numbered(text), self._program(), self._stop_detector.seconds_to_hold(record.model)))

    def tell_time_allowed(self) -> None:
        self._send(Allow(self._time_allowed(self._recorder.outer or self._record)))

    def _time_allowed(self, record: LaunchRecord) -> float:
        """How long all waits together may take, so that the start still fits in llama-swap's timeout."""
        timeout = float(self._swap.config.health_timeout if self._swap.config else _UNKNOWN_TIMEOUT)
        start = _start_seconds(unless_broken(lambda: self._store.learned(record.model)) or [])
        return timeout / 4 if start is None else max(0.0, timeout - START_TIME_FACTOR * start - _LAST_STEPS_SECONDS)

    @cached_property
    def _deadline(self) -> float:
        deadline = self._record.began + self._time_allowed(self._record)
        self._send(Allow(max(0.0, deadline - uptime())))
        return deadline

    @cached_property
    def _settings(self) -> Settings:
        return _cached_settings(find_settings(self._given.options.get("--config")), self._store)

    @cached_property
    def _outer_guard_undone(self) -> dict[str, str]:
        """A wrapper inside a script knows more than the one around it, whose cap and rescue must not linger."""
        return without_guard(self._given.env, self._state_dir)

    @cached_property
    def _swap(self) -> ParentSwap:
        return ParentSwap(self._given.options.get("--swap-config"), self._settings)

    @cached_property
    def _stop_detector(self) -> StopDetector:
        return StopDetector(self._swap, self._record.leader, self._given)

    @cached_property
    def _surveyor(self) -> Surveyor:
        return Surveyor(self._store, self._swap.url_of, keeps_notes=True)

    @cached_property
    def _record(self) -> LaunchRecord:
        given, model = self._given, self._given.options.get("--model")
        if record := self._recorder.take_over():
            if model and model != record.model and not self._swap.entry(record.model):
                record.model = storable(model)
            return record
        swap = self._swap.process
        name = model or self._name_from_command()
        return self._recorder.new_record(name, given.argv, os.getcwd(), (swap and swap.env) or given.env)

    def _mode(self, record: LaunchRecord) -> Mode | None:
        """An outer wrapper's mode holds for an inner one that was given no options."""
        options = self._given.options
        if record.plan and not options.keys() & {"--mode", "--config", "--model"}:
            return record.plan.mode
        return cast("Mode | None", options.get("--mode"))

    def _is_only_another_wrapper(self) -> bool:
        argv, inner = self._given.argv, unwrap(self._given.argv)
        return inner.wrapped and argv[-len(inner.argv) :] == inner.argv

    def _described(self, argv: list[str], model: str) -> Launch:
        return describe(Command(argv=argv, env=self._given.env, cwd=os.getcwd()), self._settings.for_model(model))

    def _name_from_command(self) -> str:
        argv = _innermost(self._given.argv) or self._given.argv
        return mask_text(os.path.basename((self._described(argv, "").args.model or argv[0]).rstrip("/")))

    @cached_property
    def _search_path(self) -> str | None:
        """Where the program is looked up: llama-swap's PATH, unless a script in between may have set its own."""
        given, path = self._given, self._given.swap_path()
        if given.program(path) == given.program(None):
            return path
        if (outer := self._recorder.outer) and outer.argv != mask_argv(given.argv):
            commands = [outer.argv]
        elif entry := self._swap.entry(given.options.get("--model", "")):
            commands = [entry.argv]
        else:
            commands = [each.argv for each in self._swap.config.models.values()] if self._swap.config else []
        is_swaps_own = not commands or any(_innermost(argv)[:1] == _innermost(given.argv)[:1] for argv in commands)
        return path if is_swaps_own else None

    def _program(self) -> str | None:
        return self._given.program(self._search_path)

    def _numbered(self, line: str) -> str:
        return f"launch {self._record.id}: {line}" if self._record.id else line

    def _say(self, line: str) -> None:
        self._send(Say(self._numbered(line)))

    def _read(self) -> Reading:
        self._stop_detector.note()
        self._send(Step("reading the GPUs through NVML", READING_SECONDS))
        reading = read_host()
        self._send(Step("planning"))
        return reading

    def _plan(self, record: LaunchRecord, mode: Mode | None) -> Plan:
        given = self._given
        host = find_occupancy(self._read(), []).snapshot
        env = given.env | self._outer_guard_undone
        command = Command(argv=given.argv, env=env, cwd=os.getcwd(), swap_path=self._search_path)
        resolved = resolve_command(record.model, command, self._settings, mode, host, self._store, may_run=True)
        launch = resolved.launch
        _copy_to_record(launch, record)
        record.planned_by = self._wrapper.id if launch.takes_value and not launch.guard_only else None
        self._recorder.save(record)

        occupancy, probe = self._settled(record, resolved, is_on_gpus=launch.gpus != [] and bool(host.gpus))
        if plan := _wake_plan(resolved, occupancy):
            return plan
        # Unified memory comes back slowly but surely, and a value sized around it would be tiny.
        if any(gpu.unified for gpu in host.gpus):
            occupancy.snapshot = without_holders(
                occupancy.snapshot, lambda each: each.kind == "leaving" and not each.pid
            )
        neighbours = partial(self._swap.neighbours, resolved, host, self._store)
        assembler = Assembler(self._settings, self._store, self._state_dir, neighbours)
        plan, inputs = assembler.plan(resolved, occupancy, probe, for_launch=True)
        record.setup = inputs.setup
        return plan

    def _settled(
        self, record: LaunchRecord, resolved: ResolvedCommand, *, is_on_gpus: bool
    ) -> tuple[Occupancy, ProbeResult | None]:
        is_named = "--model" in self._given.options or record is self._recorder.outer
        settler = Settler(record, self._recorder, self._swap, self._surveyor, is_named=is_named)
        if is_on_gpus:
            cancel_probes(self._state_dir, _CANCEL_SECONDS, resolved.launch.gpus)
            self._await_last_outcome(record)
        if is_on_gpus and resolved.settings.mode != "observe":
            occupancy = settler.settle(self._read, lambda: self._deadline, self._say)
        else:
            occupancy = settler.look(self._read())
        if not self._recorder.daemon_listens:
            self._surveyor.close_ended(tenant.record for tenant in occupancy.tenants if tenant.phase == "gone")
        probe = known_probe(resolved, occupancy.snapshot, self._store)
        is_needless = resolved.settings.mode == "observe" or _wake_plan(resolved, occupancy)
        if probe or is_needless or not wants_probe(resolved, occupancy.snapshot):
            return occupancy, probe
        probe = self._probe(resolved, occupancy)
        return settler.look(self._read()), probe

    def _await_last_outcome(self, record: LaunchRecord) -> None:
        """A retry can come at once, before the daemon has recorded how the last launch ended."""
        until = uptime() + _OUTCOME_SECONDS
        while self._recorder.daemon_listens and uptime() < until:
            recent = unless_broken(lambda: self._store.launches(record.model, limit=2)) or []
            last = next((each for each in recent if each.id < record.id), None)
            if not last or last.seen.outcome or last.boot != record.boot or is_alive(last.leader):
                return
            time.sleep(POLL_SECONDS)

    def _probe(self, resolved: ResolvedCommand, occupancy: Occupancy) -> ProbeResult | None:
        timeout = min(self._settings.probe_timeout, self._deadline - uptime())
        if timeout < min(_SHORTEST_PROBE, self._settings.probe_timeout):
            return None
        from sidecar.probe.service import probe

        return probe(resolved.launch, occupancy.snapshot, self._store, timeout=timeout, for_launch=True)


def _start_seconds(learned: list[LearnedSetup]) -> float | None:
    """Of the last start that was timed. One that timed out after a wait counts with all the time that it had."""
    for record in sorted((record for each in learned for record in each.launches), key=lambda record: -record.id):
        seen = record.seen
        if seen.ready_after:
            return seen.ready_after
        if timed_out_after_a_wait(record) and seen.leader_gone:
            return seen.leader_gone - record.began
    return None


def _copy_to_record(launch: Launch, record: LaunchRecord) -> None:
    record.engine, record.launcher, record.gpus = launch.engine, launch.launcher, launch.gpus
    record.container, record.sleep_mode = launch.container, launch.args.sleep_mode
    record.command_stamp = launch.command_stamp if launch.guard_only else None
    if not record.wakes:  # a wrapper behind vllm-wrapper cannot see that its engine will be put to sleep
        record.url, record.wakes = launch.url, launch.wakes


def _innermost(argv: list[str]) -> list[str]:
    while (inner := unwrap(argv)).wrapped:
        argv = inner.argv
    return argv


def _passthrough(model: str, argv: list[str], code: str, level: Level, text: str) -> Plan:
    findings = [Finding(code, level, text)]
    return Plan(model=model, verdict="passthrough", argv=argv, original_argv=argv, findings=findings)


def _wake_plan(resolved: ResolvedCommand, occupancy: Occupancy) -> Plan | None:
    """None for a cold start, where no engine is there to wake."""
    launch = resolved.launch
    engines = (tenant for tenant in occupancy.tenants if tenant.held and tenant.phase in ("asleep", "serving"))
    sleeper = next((tenant for tenant in engines if tenant.record.wakes and tenant.record.url == launch.url), None)
    if not launch.wakes or not sleeper:
        return None
    text = "Wakes the sleeping engine, which keeps the value that it started with."
    plan = _passthrough(resolved.model, resolved.command.argv, WAKES, "info", text)
    plan.engine, plan.launcher = launch.engine, launch.launcher
    free = {gpu.index: gpu.free for gpu in occupancy.snapshot.gpus}
    for gpu in sleeper.record.plan.gpus if sleeper.record.plan and sleeper.phase == "asleep" else ():
        if (gap := gpu.budget + gpu.overhead.bytes - sleeper.held.get(gpu.index, 0) - free.get(gpu.index, 0)) > 0:
            text = f"The wake may not fit: GPU{gpu.index} is about {size_text(gap)} short."
            plan.findings.append(Finding("wake_short", "warning", f"{text} If it fails, restart the engine."))
    return plan


def _log_lines(plan: Plan, state_problem: str | None) -> list[str]:
    """A line for what was done, and one more if there is something to warn of."""
    warnings = [finding.text for finding in plan.findings if finding.level == "warning"]
    changes = [finding.text for finding in plan.findings if finding.level == "change"]
    first = " ".join(changes) or (warnings.pop(0) if warnings else next(iter(plan.reasons), "Unchanged."))
    if state_problem:
        warnings.append(f"This launch is not on record: {state_problem}.")
    return [f"{plan.model}: {first}", *([" ".join(warnings)] if warnings else [])]


class _CachedSettings(Struct):
    stamp: str
    settings: Settings


def _cached_settings(path: str | None, store: Store) -> Settings:
    """Spares a launch the YAML parser. Secrets and addresses are left out, since the result is kept in the state."""
    if path is None:
        return Settings()
    stamp, key = _stamp(path), f"settings:{path}"
    parsed = unless_broken(lambda: store.cached(key, _CachedSettings))
    if parsed and stamp and parsed.stamp == stamp:
        return parsed.settings
    from sidecar.core.settings_file import load_settings

    settings = structs.replace(load_settings(path), swap_url=None, swap_api_key=None, token=None, webhook=None)
    if stamp and stamp == _stamp(path):
        with suppress(StateError):
            store.remember(key, _CachedSettings(stamp, settings))
    return settings


def _stamp(path: str) -> str | None:
    try:
        with open(path, "rb") as file:
            changed = os.fstat(file.fileno()).st_ctime_ns
            return f"{__version__} {changed} {zlib.crc32(file.read(1 << 21))}"
    except OSError:
        return None
