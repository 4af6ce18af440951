"""The wrapper's child: settles, takes its turn, probes, plans and records. It then tells its parent what to run."""

import os
import time
import zlib
from contextlib import suppress
from functools import cached_property
from typing import cast, get_args

from msgspec import Struct, structs

from sidecar import __version__
from sidecar.core.clock import uptime
from sidecar.core.errors import InputError
from sidecar.core.invocation import Invocation
from sidecar.core.launches import Command, Launch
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
from sidecar.occupancy.forecast import with_full_budgets, without_holders
from sidecar.occupancy.holders import Occupancy, Tenant, find_occupancy
from sidecar.preflight.child import Send
from sidecar.preflight.entry import Entry
from sidecar.preflight.settle import POLL_SECONDS, Settler
from sidecar.preflight.swap_side import StopDetector, SwapSide
from sidecar.probe.turn import cancel_probes
from sidecar.state.database import StateError
from sidecar.state.signals import is_enabled
from sidecar.state.store import Store, unless_broken
from sidecar.survey import planning
from sidecar.survey.cards import READING_SECONDS, Surveyor
from sidecar.survey.planning import ResolvedCommand
from sidecar.swap.wrapping import unwrap


class _Parsed(Struct):
    stamp: str
    settings: Settings


def quick_settings(path: str | None, store: Store) -> Settings:
    """Only what a launch needs: the secrets and addresses are left out, since the result is kept in the state."""
    if path is None:
        return Settings()
    stamp, key = _stamp(path), f"settings:{path}"
    parsed = unless_broken(lambda: store.cached(key, _Parsed))
    if parsed and stamp and parsed.stamp == stamp:
        return parsed.settings
    from sidecar.core.settings_file import load_settings

    settings = structs.replace(load_settings(path), swap_url=None, swap_api_key=None, token=None, webhook=None)
    if stamp and stamp == _stamp(path):
        with suppress(StateError):
            store.remember(key, _Parsed(stamp, settings))
    return settings


def _stamp(path: str) -> str | None:
    try:
        with open(path, "rb") as file:
            changed = os.fstat(file.fileno()).st_ctime_ns
            return f"{__version__} {changed} {zlib.crc32(file.read(1 << 21))}"
    except OSError:
        return None


_WAKES = "wakes"


def summary_lines(plan: Plan, state_problem: str | None) -> list[str]:
    """A line for what was done, and one more if there is something to warn of."""
    warnings = [finding.text for finding in plan.findings if finding.level == "warning"]
    changes = [finding.text for finding in plan.findings if finding.level == "change"]
    first = " ".join(changes) or (warnings.pop(0) if warnings else next(iter(plan.reasons), "Unchanged."))
    if state_problem:
        warnings.append(f"This launch is not on record: {state_problem}.")
    return [f"{plan.model}: {first}", *([" ".join(warnings)] if warnings else [])]


def passthrough(model: str, argv: list[str], code: str, level: Level, text: str) -> Plan:
    findings = [Finding(code, level, text)]
    return Plan(model=model, verdict="passthrough", argv=argv, original_argv=argv, findings=findings)


def is_wake(record: LaunchRecord) -> bool:
    """Its time says nothing of how long a cold start takes."""
    return record.plan is not None and any(finding.code == _WAKES for finding in record.plan.findings)


def wake_plan(subject: ResolvedCommand, occupancy: Occupancy) -> Plan | None:
    """None if no engine is there to wake, so that this is a cold start."""
    launch, argv = subject.launch, subject.command.argv
    engines = (tenant for tenant in occupancy.tenants if tenant.held and tenant.phase in ("asleep", "serving"))
    sleeper = next((tenant for tenant in engines if tenant.record.wakes and tenant.record.url == launch.url), None)
    if not sleeper:
        return None
    text = "Wakes the sleeping engine, which keeps the value that it started with."
    plan = passthrough(subject.model, argv, _WAKES, "info", text)
    plan.engine, plan.launcher = launch.engine, launch.launcher
    plan.findings += _shortfalls(sleeper, occupancy)
    return plan


def _shortfalls(sleeper: Tenant, occupancy: Occupancy) -> list[Finding]:
    free = {gpu.index: gpu.free for gpu in occupancy.snapshot.gpus}
    planned = sleeper.record.plan.gpus if sleeper.record.plan and sleeper.phase == "asleep" else []
    gaps = {
        gpu.index: gpu.budget + gpu.overhead.bytes - sleeper.held.get(gpu.index, 0) - free.get(gpu.index, 0)
        for gpu in planned
    }
    return [
        Finding("wake_short", "warning", f"The wake may not fit: GPU{gpu} is about {size_text(gap)} short.")
        for gpu, gap in gaps.items()
        if gap > 0
    ]


_UNKNOWN_TIMEOUT = 120.0
START_TIME_FACTOR = 1.2
_LAST_STEPS_SECONDS = 3.0  # planning after the wait, and llama-swap's next health check
_SHORTEST_PROBE = 3.0
_CANCEL_SECONDS = 3.0
_ABANDONED_PROBE_SECONDS = 1.0
_VERDICT_SECONDS = 2.0


class Preparation:
    def __init__(self, invocation: Invocation, send: Send) -> None:
        self._given = invocation
        self._send = send
        self._state_dir = state_dir()
        self._store = Store(self._state_dir)
        if not (wrapper := read_process(invocation.pid)):
            raise ProcessLookupError("the wrapper cannot be found in /proc")
        self._wrapper = wrapper
        self._entry = Entry(self._store, wrapper)

    def run(self) -> None:
        given = self._given
        if not is_enabled(self._state_dir) or self._entry.is_planned_already():
            self._send("start", self._program(), given.argv, {})
            return
        if given.mistake or given.options.get("--mode", "fit") not in get_args(Mode):
            raise InputError(given.mistake or "--mode takes observe, fit or max")
        record, stop_watch = self._record, self._stop_watch
        mode = self._mode(record)
        record.launched = record.plan = None
        if self._is_only_another_wrapper():
            plan = passthrough(record.model, given.argv, "handed_on", "info", "The wrapper inside makes the plan.")
            plan.mode = mode or self._settings.for_model(record.model).mode or plan.mode
            self._entry.save_launched(record, plan, self._settings.keep_days)
            self._send("start", self._program(), given.argv, {})
            return
        self._entry.save(record)
        plan, program = self._plan(record, mode), self._program()
        if seconds := stop_watch.seconds_to_hold(record.model):
            self._send("allow", seconds)
            time.sleep(seconds)
        self._entry.save_launched(record, plan, self._settings.keep_days)
        if record.container or is_wake(record) or not unwrap(given.argv).wrapped:  # or the wrapper inside will tell
            for line in summary_lines(record.plan or plan, self._entry.problem):
                self._say(line)
        self._send("start", program, plan.argv, plan.env)

    def give_up(self, cause: str) -> None:
        """After a fault: puts the launch on record as it will now run."""
        given = self._given
        cause = mask_text(cause.removeprefix("InputError: "), secret_values(given.argv, given.env))
        text = f"Running the command unchanged after a fault: {cause}"
        try:
            settings = self._settings
        except Exception:  # which is then the fault that is being reported
            settings = self._settings = Settings()
        record = self._record
        if record.engine == "unknown":
            with suppress(Exception):  # this may be the very step that failed
                _take_down(self._described(given.argv, record.model), record)
        if record.gpus != []:
            cancel_probes(self._state_dir, _ABANDONED_PROBE_SECONDS, record.gpus)
        plan = passthrough(record.model, given.argv, "fault", "warning", text)
        self._entry.save_launched(record, plan, settings.keep_days)
        if not self._entry.daemon_listens:
            self._surveyor.close_ended(each for each in self._surveyor.records() if not (each.wakes or each.container))
        self._send("given up", self._numbered(text), self._program(), self._stop_watch.seconds_to_hold(record.model))

    def tell_time_allowed(self) -> None:
        self._send("allowed", self._time_allowed(self._entry.outer or self._record))

    def _time_allowed(self, record: LaunchRecord) -> float:
        """How long all waits together may take, so that the start still fits in llama-swap's timeout."""
        timeout = float(self._swap.config.health_timeout if self._swap.config else _UNKNOWN_TIMEOUT)
        history = unless_broken(lambda: self._store.history(record.model)) or []
        start = next((each.seen.ready_after for each in history if each.seen.ready_after and not is_wake(each)), None)
        return timeout / 4 if start is None else max(0.0, timeout - START_TIME_FACTOR * start - _LAST_STEPS_SECONDS)

    @cached_property
    def _deadline(self) -> float:
        deadline = self._record.began + self._time_allowed(self._record)
        self._send("allow", max(0.0, deadline - uptime()))
        return deadline

    @cached_property
    def _settings(self) -> Settings:
        return quick_settings(find_settings(self._given.options.get("--config")), self._store)

    @cached_property
    def _swap(self) -> SwapSide:
        return SwapSide(self._given.options.get("--swap-config"), self._settings)

    @cached_property
    def _stop_watch(self) -> StopDetector:
        return StopDetector(self._swap, self._record.leader, self._given)

    @cached_property
    def _surveyor(self) -> Surveyor:
        return Surveyor(self._store, self._swap.url_of, keeps_notes=True)

    @cached_property
    def _record(self) -> LaunchRecord:
        given, model = self._given, self._given.options.get("--model")
        if record := self._entry.take_over():
            if model and model != record.model and not self._swap.entry(record.model):
                record.model = storable(model)
            return record
        swap = self._swap.process
        name = model or self._made_up_name()
        return self._entry.new_record(name, given.argv, os.getcwd(), (swap and swap.env) or given.env)

    def _mode(self, record: LaunchRecord) -> Mode | None:
        """An outer wrapper's mode holds for an inner one that has no say of its own."""
        options = self._given.options
        if record.plan and not options.keys() & {"--mode", "--config", "--model"}:
            return record.plan.mode
        return cast("Mode | None", options.get("--mode"))

    def _is_only_another_wrapper(self) -> bool:
        argv, inner = self._given.argv, unwrap(self._given.argv)
        return inner.wrapped and argv[-len(inner.argv) :] == inner.argv

    def _described(self, argv: list[str], model: str) -> Launch:
        from sidecar.launch.shapes import describe

        return describe(Command(argv=argv, env=self._given.env, cwd=os.getcwd()), self._settings.for_model(model))

    def _made_up_name(self) -> str:
        argv = _innermost(self._given.argv) or self._given.argv
        return mask_text(os.path.basename((self._described(argv, "").args.model or argv[0]).rstrip("/")))

    @cached_property
    def _first_path(self) -> str | None:
        """llama-swap's PATH, unless a script of the user's stands between, which may have chosen its own."""
        given, path = self._given, self._given.swap_path()
        if given.program(path) == given.program(None):
            return path
        if (outer := self._entry.outer) and outer.argv != mask_argv(given.argv):
            commands = [outer.argv]
        elif entry := self._swap.entry(given.options.get("--model", "")):
            commands = [entry.argv]
        else:
            commands = [each.argv for each in self._swap.config.models.values()] if self._swap.config else []
        is_swaps_own = not commands or any(_innermost(argv)[:1] == _innermost(given.argv)[:1] for argv in commands)
        return path if is_swaps_own else None

    def _program(self) -> str | None:
        return self._given.program(self._first_path)

    def _numbered(self, line: str) -> str:
        return f"launch {self._record.id}: {line}" if self._record.id else line

    def _say(self, line: str) -> None:
        self._send("say", self._numbered(line))

    def _read(self) -> Reading:
        self._stop_watch.note()
        self._send("step", "reading the GPUs through NVML", READING_SECONDS)
        reading = read_host()
        self._send("step", "planning", float("inf"))
        return reading

    def _plan(self, record: LaunchRecord, mode: Mode | None) -> Plan:
        given = self._given
        host = find_occupancy(self._read(), []).snapshot
        command = Command(argv=given.argv, env=given.env, cwd=os.getcwd(), swap_path=self._first_path)
        subject = planning.subject_of(record.model, command, self._settings, mode, host, self._store, may_run=True)
        launch = subject.launch
        _take_down(launch, record)
        record.planned_by = self._wrapper.id if launch.takes_value else None
        self._entry.save(record)

        occupancy, probe = self._settled(record, subject, is_on_gpus=launch.gpus != [] and bool(host.gpus))
        if launch.wakes and (plan := wake_plan(subject, occupancy)):
            return plan
        snapshot = occupancy.snapshot
        if any(gpu.unified for gpu in snapshot.gpus):  # it does come back, and a value sized around it would be tiny
            snapshot = without_holders(snapshot, lambda holder: holder.kind == "leaving" and holder.pid is None)
        snapshot = with_full_budgets(snapshot, [tenant for tenant in occupancy.tenants if tenant.phase == "starting"])
        inputs = planning.situation_of(subject, snapshot, self._store, probe)
        record.setup = inputs.setup
        if subject.settings.mode == "max" and self._swap.config:
            from sidecar.survey.neighbours import Neighbours

            inputs.beside = Neighbours(self._swap.config, self._settings, self._store).room_beside(subject, snapshot)
        return planning.finished_plan(
            subject, inputs, lambda: planning.guard_files_for(launch, self._settings, self._state_dir, install=True)
        )

    def _settled(
        self, record: LaunchRecord, subject: ResolvedCommand, *, is_on_gpus: bool
    ) -> tuple[Occupancy, ProbeResult | None]:
        is_named = "--model" in self._given.options or record is self._entry.outer
        settler = Settler(record, self._entry, self._swap, self._surveyor, is_named=is_named)
        if is_on_gpus:
            cancel_probes(self._state_dir, _CANCEL_SECONDS, subject.launch.gpus)
            self._await_last_verdict(record)
        if is_on_gpus and subject.settings.mode != "observe":
            occupancy = settler.settle(self._read, lambda: self._deadline, self._say)
        else:
            occupancy = settler.look(self._read())
        if not self._entry.daemon_listens:
            self._surveyor.close_ended(tenant.record for tenant in occupancy.tenants if tenant.phase == "gone")
        probe = planning.known_probe(subject, occupancy.snapshot, self._store)
        is_needless = subject.settings.mode == "observe" or (subject.launch.wakes and wake_plan(subject, occupancy))
        if probe or is_needless or not planning.wants_probe(subject, occupancy.snapshot):
            return occupancy, probe
        probe = self._probe(subject, occupancy)
        return settler.look(self._read()), probe

    def _await_last_verdict(self, record: LaunchRecord) -> None:
        """A retry can come at once, before the daemon has put down how the last launch ended."""
        until = uptime() + _VERDICT_SECONDS
        while self._entry.daemon_listens and uptime() < until:
            recent = unless_broken(lambda: self._store.launches(record.model, limit=2)) or []
            last = next((each for each in recent if each.id < record.id), None)
            if not last or last.seen.outcome or last.boot != record.boot or is_alive(last.leader):
                return
            time.sleep(POLL_SECONDS)

    def _probe(self, subject: ResolvedCommand, occupancy: Occupancy) -> ProbeResult | None:
        timeout = min(self._settings.probe_timeout, self._deadline - uptime())
        if timeout < min(_SHORTEST_PROBE, self._settings.probe_timeout):
            return None
        from sidecar.probe.service import probe

        return probe(subject.launch, occupancy.snapshot, self._store, timeout=timeout, for_launch=True)


def _take_down(launch: Launch, record: LaunchRecord) -> None:
    record.engine, record.launcher, record.gpus = launch.engine, launch.launcher, launch.gpus
    record.container, record.sleep_mode = launch.container, launch.args.sleep_mode
    if not record.wakes:  # a wrapper behind vllm-wrapper cannot see that its engine will be put to sleep
        record.url, record.wakes = launch.url, launch.wakes


def _innermost(argv: list[str]) -> list[str]:
    while (inner := unwrap(argv)).wrapped:
        argv = inner.argv
    return argv
