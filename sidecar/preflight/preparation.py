"""The wrapper's child: settles, takes its turn, probes, plans and records. It then tells its parent what to run."""

import os
import signal
import time
from functools import cached_property
from typing import cast, get_args

from sidecar.core.clock import uptime
from sidecar.core.errors import InputError
from sidecar.core.launches import Command
from sidecar.core.paths import state_dir
from sidecar.core.plans import Finding, Mode, Plan
from sidecar.core.probes import ProbeResult
from sidecar.core.readings import Reading
from sidecar.core.records import LaunchRecord
from sidecar.core.secrets import mask_text, secret_values
from sidecar.core.settings import Settings, find_settings
from sidecar.host.gpus import read_host
from sidecar.host.processes import is_alive, read_process
from sidecar.preflight import planning
from sidecar.preflight.child import Send
from sidecar.preflight.entry import Entry
from sidecar.preflight.invocation import Invocation
from sidecar.preflight.outcome import summary_lines, wake_plan
from sidecar.preflight.planning import Subject
from sidecar.preflight.quick_settings import quick_settings
from sidecar.preflight.settle import POLL_SECONDS, Settler
from sidecar.preflight.stopping import StopWatch
from sidecar.preflight.survey import READING_SECONDS, Surveyor
from sidecar.preflight.swap_side import SwapSide
from sidecar.probe.turn import cancel_probes
from sidecar.state.signals import is_enabled
from sidecar.state.store import Store, unless_broken
from sidecar.tenants.census import Census, take_census
from sidecar.tenants.outlook import with_full_budgets

_UNKNOWN_TIMEOUT = 120.0
_START_TIME_FACTOR = 1.2
_LAST_STEPS_SECONDS = 3.0  # planning after the wait, and llama-swap's next health check
_SHORTEST_PROBE = 3.0
_CANCEL_SECONDS = 3.0
_ABANDONED_PROBE_SECONDS = 1.0
_VERDICT_SECONDS = 3.0
_SET_PARENT_DEATH_SIGNAL = 1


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
        _die_with(self._given.pid)
        if not is_enabled(self._state_dir) or self._is_planned_already():
            self._send("start", self._program(), self._given.argv, {})
            return
        if self._given.mistake or self._given.options.get("--mode", "fit") not in get_args(Mode):
            raise InputError(self._given.mistake or "--mode takes observe, fit or max")
        record, stop_watch = self._record, self._stop_watch
        self._entry.save(record)
        plan = self._plan(record)
        stop_watch.hold_if_stopped(record.model, lambda seconds: self._send("allow", seconds))
        self._entry.save_launched(record, plan, self._settings.keep_days)
        for line in summary_lines(record.plan or plan, self._entry.problem):
            self._say(line)
        self._send("start", self._program(), plan.argv, plan.env)

    def give_up(self, cause: str) -> str:
        """After a fault: puts the launch on record as it will now run, and returns the line to print."""
        given = self._given
        cause = mask_text(cause.removeprefix("InputError: "), secret_values(given.argv, given.env))
        text = f"Running the command unchanged after a fault: {cause}"
        cancel_probes(self._state_dir, _ABANDONED_PROBE_SECONDS)
        record = self._entry.enclosing() or self._new_record(Settings())
        plan = Plan(model=record.model, verdict="passthrough", argv=given.argv, original_argv=given.argv)
        plan.findings = [Finding("fault", "warning", text)]
        self._entry.save_launched(record, plan, Settings().keep_days)
        return f"launch {record.id}: {text}" if record.id else text

    @cached_property
    def time_allowed(self) -> float:
        """How long all waits together may take, so that the start still fits in llama-swap's timeout."""
        timeout = float(self._swap.config.health_timeout if self._swap.config else _UNKNOWN_TIMEOUT)
        history = unless_broken(lambda: self._store.history(self._record.model)) or []
        start = next((each.seen.ready_after for each in history if each.seen.ready_after), None)
        return timeout / 4 if start is None else max(0.0, timeout - _START_TIME_FACTOR * start - _LAST_STEPS_SECONDS)

    @cached_property
    def _deadline(self) -> float:
        deadline = self._record.began + self.time_allowed
        self._send("allow", max(0.0, deadline - uptime()))
        return deadline

    @cached_property
    def _settings(self) -> Settings:
        return quick_settings(find_settings(self._given.options.get("--config")), self._store)

    @cached_property
    def _swap(self) -> SwapSide:
        return SwapSide(self._given.options.get("--swap-config"), self._settings)

    @cached_property
    def _stop_watch(self) -> StopWatch:
        return StopWatch(self._swap, self._record.leader)

    @cached_property
    def _outer(self) -> LaunchRecord | None:
        return self._entry.enclosing()

    def _is_planned_already(self) -> bool:
        return self._outer is not None and self._outer.planned_by in self._entry.lineage

    @cached_property
    def _record(self) -> LaunchRecord:
        """One launch has one record, however many wrappers it passes: an inner one takes over a script's."""
        outer = self._outer
        if outer and outer.planned_by is None and outer.seen.ready_after is None:
            outer.launched = outer.plan = None
            return outer
        return self._new_record(self._settings)

    def _new_record(self, settings: Settings) -> LaunchRecord:
        given, swap = self._given, SwapSide(None, settings).process
        model = given.options.get("--model") or self._made_up_name(settings)
        return self._entry.new_record(model, given.argv, os.getcwd(), (swap and swap.env) or given.env)

    def _made_up_name(self, settings: Settings) -> str:
        from sidecar.launch.describe import describe

        command = Command(argv=self._given.argv, env=self._given.env, cwd=os.getcwd())
        named = describe(command, settings.for_model("")).args.model or self._given.argv[0]
        return mask_text(os.path.basename(named.rstrip("/")))

    @cached_property
    def _first_path(self) -> str | None:
        """llama-swap's PATH, unless a script of the user's stands between, which may have chosen its own."""
        given, path = self._given, self._given.swap_path()
        if given.program(path) == given.program(None):
            return path
        if self._outer:
            return None
        config = self._swap.config
        entry = self._swap.entry(given.options.get("--model", ""))
        entries = [entry] if entry else config.models.values() if config else None
        return path if entries is None or any(given.argv[0] in each.argv for each in entries) else None

    def _program(self) -> str | None:
        return self._given.program(self._first_path)

    def _say(self, line: str) -> None:
        self._send("say", f"launch {self._record.id}: {line}" if self._record.id else line)

    def _read(self) -> Reading:
        self._stop_watch.note()
        self._send("step", "reading the GPUs through NVML", READING_SECONDS)
        reading = read_host()
        self._send("step", "planning", float("inf"))
        return reading

    def _plan(self, record: LaunchRecord) -> Plan:
        reading = self._read()
        subject = self._subject(record, reading)
        launch = subject.launch
        record.engine, record.launcher, record.gpus = launch.engine, launch.launcher, launch.gpus
        record.url, record.wakes, record.container = launch.url, launch.wakes, launch.container
        record.planned_by = self._wrapper.id if launch.takes_value else None
        self._entry.save(record)

        census, probe = self._settled(record, subject, reading)
        if launch.wakes and (plan := wake_plan(subject, census)):
            return plan
        starting = [tenant for tenant in census.tenants if tenant.phase == "starting"]
        snapshot = with_full_budgets(census.snapshot, starting)
        situation = planning.situation_of(subject, snapshot, self._store, probe)
        record.setup = situation.setup
        if subject.settings.mode == "max" and self._swap.config:
            from sidecar.preflight.neighbours import room_for_neighbours

            situation.beside = room_for_neighbours(subject, snapshot, self._swap.config, self._settings, self._store)
        return planning.finished_plan(
            subject, situation, lambda: planning.guard_files_for(launch, self._settings, self._state_dir, install=True)
        )

    def _subject(self, record: LaunchRecord, reading: Reading) -> Subject:
        given = self._given
        command = Command(argv=given.argv, env=given.env, cwd=os.getcwd(), swap_path=self._first_path)
        mode = cast("Mode | None", given.options.get("--mode"))
        host = take_census(reading, []).snapshot
        return planning.subject_of(record.model, command, self._settings, mode, host, self._store, may_run=True)

    def _settled(self, record: LaunchRecord, subject: Subject, reading: Reading) -> tuple[Census, ProbeResult | None]:
        surveyor = Surveyor(self._store, self._swap.url_of, keeps_notes=True)
        is_named = "--model" in self._given.options or record is self._outer
        settler = Settler(record, self._swap, surveyor, is_named=is_named, lineage=self._entry.lineage)
        if subject.launch.gpus == [] or not reading.gpus:
            census = settler.look(reading)
        else:
            cancel_probes(self._state_dir, _CANCEL_SECONDS, subject.launch.gpus)
            self._await_last_verdict(record)
            reading = self._read()
            is_observing = subject.settings.mode == "observe"
            deadline = lambda: self._deadline  # noqa: E731 - reading the config is put off until there is a wait
            census = settler.look(reading) if is_observing else settler.settle(reading, self._read, deadline, self._say)
        for tenant in census.tenants:
            if tenant.phase == "gone" and not self._entry.daemon_listens:
                surveyor.close(tenant.record)
        probe = planning.known_probe(subject, census.snapshot, self._store)
        if probe or subject.settings.mode == "observe" or not planning.wants_probe(subject, census.snapshot):
            return census, probe
        probe = self._probe(subject, census)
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

    def _probe(self, subject: Subject, census: Census) -> ProbeResult | None:
        timeout = min(self._settings.probe_timeout, self._deadline - uptime())
        if timeout < min(_SHORTEST_PROBE, self._settings.probe_timeout):
            return None
        from sidecar.probe.service import probe

        return probe(subject.launch, census.snapshot, self._store, timeout=timeout, for_launch=True)


def _die_with(parent: int) -> None:
    """A wrapper that is killed must leave no child that waits on, probes, or records a launch that never was."""
    import ctypes

    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(0)
