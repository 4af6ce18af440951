"""Follows one launch from its record to its end, and fills in its `Seen`."""

from collections.abc import Mapping, Sequence

from sidecar.core.plans import Plan
from sidecar.core.readings import size_of
from sidecar.core.records import FAILURES, LaunchRecord
from sidecar.core.secrets import MASK
from sidecar.core.units import MIB
from sidecar.engines.base import Engine
from sidecar.engines.log_facts import FAILURE_FACTS
from sidecar.engines.metrics import EngineReport
from sidecar.engines.registry import engine_for
from sidecar.swap.config import Entry
from sidecar.watch.footprint import Footprint, LastReadings, SleepState, Timeline
from sidecar.watch.frame import Frame
from sidecar.watch.logs import LaunchLog, LogFile, secrets_of
from sidecar.watch.outcome import EndSigns, SwapView, judge
from sidecar.watch.processes import Members, System

FROM_THE_START = 5.0  # seconds; a launch that is found later may have been ready for long
LAST_LINES_SECONDS = 2.0  # an end with no sign of a failure waits this long for one
LATE_LINES_SECONDS = 15.0  # and can still turn into a failure until then
RECENT_ERROR_SECONDS = 60.0
HANG_SECONDS = 5.0  # a program that appears this long after an error did not cause it
FALLING_SECONDS = 6.0
SETTLED_SECONDS = 120.0  # with no port or llama-swap to ask, memory that is constant this long means ready
STOP_SLACK_SECONDS = 60.0
CLEAR_GROWTH = 256 * MIB
LARGE_MOVE = 1024 * MIB


class Baseline:
    """What earlier launches of the model held, for the alerts to compare with."""

    def __init__(self, history: Sequence[LaunchRecord] = ()) -> None:
        """`history` is newest first."""
        slept = ({gpu.index: gpu.asleep for gpu in each.seen.gpus if gpu.asleep is not None} for each in history)
        self.residues: dict[int, int] = next(filter(None, slept), {})  # by GPU, at the last sleep
        self._peaks = [
            (each.setup, {} if each.seen.cause == "out_of_memory" else {gpu.index: gpu.peak for gpu in each.seen.gpus})
            for each in history
            if each.seen.served or each.seen.cause == "out_of_memory"
        ]

    def peak(self, setup: Mapping[str, str], gpu: int) -> int | None:
        """The peak of the last launch with this set-up that served requests. None if that one ran out of memory."""
        return next((peaks.get(gpu) for earlier, peaks in self._peaks if earlier == setup), None)


class LaunchTracker:
    def __init__(self, record: LaunchRecord, system: System, entry: Entry | None, health_timeout: float | None) -> None:
        self.record = record
        self.entry, self.health_timeout = entry, health_timeout
        self.members = Members(record, system)
        self.footprint = Footprint(record)
        self.sleep = SleepState(record)
        self.timeline = Timeline()
        self.swap = SwapView(record.model)
        self.baseline = Baseline()
        self.fresh_plan: Plan | None = None
        self.is_this_boot = record.boot == system.boot()
        self.leader_alive = self.is_this_boot and system.is_alive(record.leader)
        self.log = LaunchLog(
            record, secrets_of(system.command(record.leader.pid) if self.leader_alive else None, entry)
        )
        output = system.open_output(record.leader) if self.leader_alive else None
        self.log_file = None if output is None else LogFile(output, self.log)
        self.now = 0.0
        self.moved = 0.0  # when its memory last changed
        self.jumped = float("-inf")  # when it changed by so much that the engine may have gone to sleep or woken
        self.error_at: float | None = None
        self._system = system
        self._last_readings = LastReadings(record)
        self._was_watched = self.leader_alive
        self._is_timed = self._has_answered = self._log_asleep = self._stop_came_first = False
        self._is_kept_for_waking, self._was_judged_before = False, record.seen.outcome is not None
        self._held = 0
        self._fell = self._all_gone = float("-inf")
        self._error: str | None = None
        self._first_requests: int | None = None
        self._requests_since_error: int | None = None

    @property
    def engine(self) -> Engine:
        return engine_for(self.record.engine)

    @property
    def url(self) -> str | None:
        """The entry's proxy stands in where the command shows no port, or the record has its password masked."""
        url = self.record.url
        return self.entry.proxy if self.entry and (not url or MASK in url) else url

    @property
    def has_gone(self) -> bool:
        """A sleeping engine counts as present after the command that started it has ended."""
        return not self.leader_alive and not (self.record.wakes and self.members.any_alive("api_server"))

    @property
    def is_stopping(self) -> bool:
        return self.swap.stop_asked is not None and not self.record.wakes

    @property
    def is_up(self) -> bool:
        return self.record.seen.ready_after is not None and not self.is_stopping and not self.has_gone

    @property
    def is_falling(self) -> bool:
        return self.now - self._fell < FALLING_SECONDS

    @property
    def is_done(self) -> bool:
        seen = self.record.seen
        return seen.ended is not None and self.now - self._all_gone >= LATE_LINES_SECONDS

    @property
    def needs_containers(self) -> bool:
        """Compose can start several, so the search goes on until one of them uses a GPU."""
        record, seen = self.record, self.record.seen
        is_found = bool(seen.containers and (seen.gpus or seen.ready_after is not None))
        has_some = record.container is not None or record.launcher in ("container", "compose")
        return has_some and record.launched is not None and self.leader_alive and not is_found

    def close(self) -> None:
        if self.log_file:
            self.log_file.close()
            self.log_file = None

    def answered(self, healthy: bool) -> None:
        self._has_answered |= healthy
        self._is_timed |= not healthy

    def reported(self, report: EngineReport) -> None:
        seen = self.record.seen
        if seen.ready_after is None or self.has_gone:
            return
        seen.utilization = (seen.guard and seen.guard.value) or report.utilization or seen.utilization
        seen.kv_tokens = self.log.facts.kv_tokens or seen.kv_tokens or report.kv_tokens
        if report.asleep is not None:
            self.sleep.reported(report.asleep)
        if report.requests is None:
            return
        if self._first_requests is None:
            self._first_requests = report.requests if self.engine.sends_warm_up_requests else 0
        seen.served |= report.requests > self._first_requests
        if self.log.facts.detail:
            if self._requests_since_error is not None and report.requests > self._requests_since_error:
                self.log.survived()
            self._requests_since_error = report.requests if self.log.facts.detail else None

    def swap_changed(self, states: Mapping[str, str] | None) -> None:
        self.swap.update(
            states, self.now, is_alive=self.leader_alive, is_ready=self.record.seen.ready_after is not None
        )
        self.log.is_under_swap = self.swap.has_run
        self._is_timed |= self.swap.state == "starting"

    def check_leader(self, now: float) -> None:
        self.now = now
        self.leader_alive = self.leader_alive and self._system.is_alive(self.record.leader)
        record = self.record
        if self.leader_alive or (self._is_kept_for_waking and not self.has_gone):
            record.seen.leader_gone = None
        elif record.seen.leader_gone is None and now and self.is_this_boot:
            record.seen.leader_gone = max(now, record.launched or record.began)

    def step(self, frame: Frame, previous: Frame | None) -> None:
        record, seen = self.record, self.record.seen
        if seen.ended is not None or not self.is_this_boot:
            self.conclude(frame.reading.time, holds_memory=False)
            return
        held = frame.held_by(record.id)
        if record.launched is None and (held or self.swap.state == "ready"):
            record.launched = record.began  # the wrapper could not write its plan, and launched all the same
        if record.launched is not None and not frame.reading.error:
            self._measure(frame, previous)
        if record.launched is not None and seen.ready_after is None and not self.has_gone:
            self._follow_start(frame, previous)
        if self.log.facts.asleep != self._log_asleep:
            self._log_asleep = self.log.facts.asleep
            self.sleep.reported(self._log_asleep)
        # An engine that outlives its command is an orphan only while it is awake and no later command woke it.
        self._is_kept_for_waking = record.wakes and frame.phases.get(record.id) in ("serving", "asleep")
        patience = (self.health_timeout or 0) + STOP_SLACK_SECONDS
        if self.swap.stop_asked is not None and self.leader_alive and self.now - self.swap.stop_asked > patience:
            self.swap.stop_asked = None  # the llama-swap that started it has gone
        self.conclude(frame.reading.time, holds_memory=frame.phases.get(record.id) != "gone")

    def conclude(self, wall_time: float, *, holds_memory: bool = True) -> None:
        """Records the outcome as soon as it is clear. This may be between two readings."""
        seen = self.record.seen
        if self.log_file:
            self.log_file.read(self.now)
        self._note_error()
        self._note_snapshots()
        if not self.has_gone or not self.now:
            return
        if not self.is_this_boot:
            seen.outcome, seen.ended = seen.outcome or "unseen", seen.ended or wall_time
            return
        if self._all_gone < 0 and not holds_memory and not self.members.any_alive():
            self._all_gone, seen.asleep = self.now, False
            self._mark_phase("ended")
        waited = self.now - (seen.leader_gone or self.now)
        may_change = seen.cause in (None, "unknown", "timeout") and not self._was_judged_before
        if seen.outcome is None or (may_change and waited <= LATE_LINES_SECONDS):
            self._judge(may_wait=waited < LAST_LINES_SECONDS)
        if seen.outcome in FAILURES and not self._was_judged_before:
            self._last_readings.keep_holders(at_error=seen.detail is not None)
        if self._all_gone >= 0 and seen.outcome and seen.ended is None:
            seen.ended = wall_time - (self.now - self._all_gone)

    def _measure(self, frame: Frame, previous: Frame | None) -> None:
        record, seen = self.record, self.record.seen
        held, processes = frame.held_by(record.id), frame.reading.processes
        pids = {holder.pid for holders in held.values() for holder in holders}
        self.members.update((processes[pid] for pid in pids if pid in processes), leader_alive=self.leader_alive)
        has_gone = self.has_gone
        if self._was_watched:
            self._last_readings.add(frame, has_gone=has_gone)
        hanging = self.log.facts.cause == "out_of_memory" and self.now - (self.error_at or self.now) > HANG_SECONDS
        self.footprint.measure(
            frame, previous, self.members.roles, ending=has_gone or self.is_stopping, hanging=hanging
        )
        sizes = {gpu: size_of(holders) for gpu, holders in held.items()}
        if (total := sum(sizes.values())) != self._held:
            self._fell = self.now if total < self._held else self._fell
            self.jumped = self.now if abs(total - self._held) >= LARGE_MOVE else self.jumped
            self._held, self.moved = total, self.now
        self.timeline.gpus = [gpu.index for gpu in seen.gpus]
        self.timeline.add(
            self._elapsed(), {index: (sizes.get(index, 0), gpu.total - gpu.free) for index, gpu in frame.gpus.items()}
        )
        if seen.ready_after is not None and not has_gone:
            self.sleep.measure(self.now, self.footprint.own, is_stopping=self.is_stopping)
            if not seen.asleep and not self.is_stopping:
                self.footprint.mark_ready()
                seen.served |= max(self.footprint.gains().values(), default=0) >= CLEAR_GROWTH

    def _follow_start(self, frame: Frame, previous: Frame | None) -> None:
        seen, footprint, reached = self.record.seen, self.footprint, self.log.facts.phases
        self._is_timed |= self._elapsed() < FROM_THE_START
        if any(footprint.own.values()) and seen.watched_start:
            self._mark_phase("context")
        for phase in ("weights", "kv_cache"):
            if phase in reached and phase not in seen.phases and seen.watched_start:
                self._mark_phase(phase)
                footprint.load_began()
                footprint.keep_holders("after_weights", previous if "kv_cache" in reached else frame)
        if not self._is_ready(frame):
            return
        seen.ready_after = max(self._elapsed(), 0.01) if self._is_timed else 0.0
        if self._is_timed:
            self._mark_phase("ready")
        if not seen.asleep:
            footprint.mark_ready()
        if seen.watched_start:
            footprint.load_began()
            footprint.keep_holders("after_kv_cache", frame)

    def _is_ready(self, frame: Frame) -> bool:
        record, reading = self.record, frame.reading
        is_checked = not self.entry or self.entry.check_endpoint != "none"
        if self.log.shows_ready or (self.swap.state == "ready" and is_checked):
            return True
        if self._has_answered:
            # Another program may hold the port. An engine that answers has its memory.
            is_visible = not (reading.error or reading.foreign_pids or reading.wsl or record.wakes)
            must_hold = is_visible and record.launcher == "native" and self.engine.has_engine_core and bool(record.gpus)
            self._has_answered = bool(frame.held_by(record.id)) or not must_hold
            return self._has_answered
        if record.url or self.swap.state == "starting" or not self._held or self.now - self.moved < SETTLED_SECONDS:
            return False
        self._is_timed = False
        return True

    def _note_error(self) -> None:
        if (error := self.log.facts.detail) and error != self._error:
            self._error, self.error_at, self._stop_came_first = error, self.now, self.swap.stop_asked is not None
            self._last_readings.note_error()

    def _note_snapshots(self) -> None:
        gpus = self.record.gpus or []
        for visible, memory in self.log.facts.start_memory.items():
            if visible < len(gpus):
                self.record.seen.reported_free[gpus[visible]] = memory.free
                self.footprint.note_snapshot(gpus[visible], memory.free, memory.total)

    def _judge(self, *, may_wait: bool) -> None:
        record, seen, facts = self.record, self.record.seen, self.log.facts
        gone = seen.leader_gone or self.now
        has_error = bool(facts.detail) and gone - (self.error_at or gone) <= RECENT_ERROR_SECONDS
        was_ready = seen.ready_after is not None or self.log.shows_ready or self.swap.vanished
        is_asked = self.swap.stop_asked is not None
        lasted = gone - record.began + FROM_THE_START / 2
        outcome, cause = judge(
            EndSigns(
                was_ready=was_ready,
                was_watched=self._was_watched,
                cause=facts.cause,
                has_error=has_error,
                was_asked_to_stop=self._stop_came_first if has_error or facts.cause else is_asked,
                was_signalled=self.log.was_signalled or self.swap.was_swapped_out,
                timed_out=self.swap.has_run and lasted >= (self.health_timeout or float("inf")),
                vanished=self.swap.vanished and not record.wakes,
            )
        )
        is_clear = cause not in (None, "unknown", "timeout") or (was_ready and is_asked)
        if may_wait and not is_clear and not (outcome in FAILURES and has_error):
            return
        seen.outcome, seen.cause = outcome, cause
        if outcome == "failed_start":
            seen.ready_after = None
        elif was_ready and seen.ready_after is None:
            seen.ready_after = max(round(self._elapsed() - (self.now - gone), 2), 0.01) if self._is_timed else 0.0
        if outcome in FAILURES:
            for name in FAILURE_FACTS:
                setattr(seen, name, getattr(facts, name))
        if cause == "refused":
            self.footprint.refused(self.members.roles)
            self._note_snapshots()
        self.footprint.load_began()

    def _elapsed(self) -> float:
        return round(max(self.now - (self.record.launched or self.record.began), 0), 2)

    def _mark_phase(self, phase: str) -> None:
        if self._was_watched:
            self.record.seen.phases.setdefault(phase, self._elapsed())
