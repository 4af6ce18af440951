"""Waits until the cards are as the engine will find them: stopped models gone, earlier starts done, memory steady."""

import os
import time
from collections.abc import Callable, Mapping

from sidecar.core.clock import uptime
from sidecar.core.readings import Reading, size_of
from sidecar.core.records import LaunchRecord
from sidecar.core.units import MIB, size_text
from sidecar.engines.registry import engine_for
from sidecar.host.processes import is_alive, read_process
from sidecar.occupancy.holders import Occupancy, Tenant
from sidecar.preflight.parent_swap import ParentSwap
from sidecar.preflight.recorder import Recorder
from sidecar.survey.surveyor import Surveyor

_NOTICEABLE = 64 * MIB  # a smaller change in memory is noise
_WORTH_WATCHING = 4 * _NOTICEABLE  # where others hold less, nothing is waited for
_FIRST_LOOK = 0.25  # seconds for which memory must hold still at first
_AFTER_CHANGE = 1.5  # and after it has fallen
_LONGEST = 15.0  # a training job never holds still
POLL_SECONDS = 0.05
_DOWNLOAD_SECONDS = 60.0  # an engine with no GPU memory by then is counted, not waited for
_NO_GPU_SECONDS = 10.0  # the same for a program that may never take any
_LONGEST_START = 900.0
_LONGEST_BLIND_START = 120.0  # where there is no port to ask
_STILL_FALLING_SECONDS = 5.0
_QUIET_SECONDS = 0.5  # a shorter wait is not worth a line

_RELEASABLE = ("other", "sleeper", "orphan", "unattributed")

Held = Mapping[int, int]  # by GPU, what others may yet release


class Steadiness:
    """Tells when others' memory has stopped falling. vLLM aborts if memory is freed while it profiles."""

    def __init__(self, held: Held, now: float, *, is_profiled: bool) -> None:
        self._last = self._high = self._first = held
        self._steady_at = now + (_FIRST_LOOK if is_profiled else 0)
        self._leftover_until = now
        self._give_up_at = now + _LONGEST

    def after_a_wait(self, now: float) -> None:
        """The last of a stopped model's memory may show as unattributed, and still be falling."""
        self._leftover_until, self._give_up_at = now + _AFTER_CHANGE, now + _LONGEST

    def is_steady(self, held: Held, now: float) -> bool:
        if any(size < self._high.get(gpu, 0) - _NOTICEABLE for gpu, size in held.items()):
            self._high, self._steady_at = held, now + _AFTER_CHANGE
        else:
            # A rise counts once it is seen twice: a process that ends during a reading shows as nobody's memory.
            confirmed = {gpu: min(size, self._last.get(gpu, 0)) for gpu, size in held.items()}
            self._high = {gpu: max(size, self._high.get(gpu, 0)) for gpu, size in confirmed.items()}
        self._last = held
        if max(held.values(), default=0) <= _WORTH_WATCHING or now >= self._give_up_at:
            return True
        has_leftover = any(size > self._first.get(gpu, 0) + _WORTH_WATCHING for gpu, size in held.items())
        return now >= self._steady_at and not (has_leftover and now < self._leftover_until)


class Settler:
    def __init__(
        self, own: LaunchRecord, recorder: Recorder, swap: ParentSwap, surveyor: Surveyor, *, is_named: bool
    ) -> None:
        """`is_named`: the model's ID was given, not made up from the command."""
        self._own = own
        self._swap = swap
        self._surveyor = surveyor
        self._is_named = is_named
        self._recorder = recorder
        self._stopping: dict[int, bool] = {}
        self._last_fall: dict[int, tuple[int, float]] = {}  # by launch: what it holds, and when that last fell

    def settle(
        self, read: Callable[[], Reading], deadline: Callable[[], float], say: Callable[[str], None]
    ) -> Occupancy:
        """`deadline` is called only once there is something to wait for, since it reads llama-swap's config."""
        occupancy = self.look(read())
        began, told, blocker = uptime(), False, None
        is_profiled = engine_for(self._own.engine).profiles_memory
        steadiness = Steadiness(self._releasable(occupancy), began, is_profiled=is_profiled)
        while True:
            was_blocked, blocker = blocker, self._blocker(occupancy)
            if was_blocked and not blocker:
                occupancy = self.look(read())  # an engine may have taken more between the reading and its port's answer
                steadiness.after_a_wait(uptime())
            is_steady = steadiness.is_steady(self._releasable(occupancy), uptime())  # all along, so waits do not add up
            if is_steady and not blocker:
                return occupancy
            awaited = blocker or "free memory to be steady"
            if (blocker or uptime() - began > _AFTER_CHANGE) and uptime() >= deadline():
                say(f"out of time to wait for {awaited}; planning with what is known")
                return occupancy
            if not told and uptime() - began > _QUIET_SECONDS:
                say(f"waiting for {awaited}")
                told = True
            time.sleep(POLL_SECONDS)
            occupancy = self.look(read())

    def look(self, reading: Reading) -> Occupancy:
        records = [record for record in self._surveyor.records() if self._recorder.is_neighbour(record)]
        occupancy = self._surveyor.occupancy(
            reading,
            records,
            stopping=[record.id for record in records if self._is_stopping(record, records)],
            falling=[each for each, (_, fell) in self._last_fall.items() if uptime() - fell < _STILL_FALLING_SECONDS],
            elsewhere=[record.id for record in records if not self._shares_cards(record)],
            waking=self._own.url if self._own.wakes else None,
        )
        for tenant in occupancy.tenants:
            held = sum(tenant.held.values())
            before, fell = self._last_fall.get(tenant.record.id, (held, -_STILL_FALLING_SECONDS))
            self._last_fall[tenant.record.id] = (held, uptime()) if held < before - _NOTICEABLE else (before, fell)
        return occupancy

    def _is_stopping(self, record: LaunchRecord, records: list[LaunchRecord]) -> bool:
        """Whether llama-swap has let go of a launch whose leader still runs, as it does in a reload."""
        if record.id > self._own.id > 0 or not self._shares_cards(record) or not is_alive(record.leader):
            return False
        if record.id not in self._stopping:
            self._stopping[record.id] = not self._is_of_our_script(record) and (
                self._is_replaced(record) or self._is_evicted(record, records)
            )
        return self._stopping[record.id]

    def _is_of_our_script(self, record: LaunchRecord) -> bool:
        leader = read_process(record.leader.pid) if self._swap.process else None
        return self._recorder.encloses(record) or (leader is not None and leader.group == os.getpgrp())

    def _is_replaced(self, record: LaunchRecord) -> bool:
        own = self._own
        if record.wakes and own.wakes and record.url == own.url:
            return False
        return (self._is_named and record.model == own.model) or (own.url is not None and record.url == own.url)

    def _is_evicted(self, record: LaunchRecord, records: list[LaunchRecord]) -> bool:
        swap, config, leader = self._swap.process, self._swap.config, read_process(record.leader.pid)
        known = config.models if config else {}
        is_sibling = swap and leader and [parent.pid for parent in leader.ancestors[:1]] == [swap.pid]
        if is_sibling and (states := self._swap.states()) is not None:
            running = {model for model, state in states.items() if state in ("starting", "ready")}
            if record.model in known or record.model in running:
                return record.model not in running
            # Its entry has been removed, or its name was made up. It runs only if a running model has no record.
            unmatched = running - {self._own.model, *(each.model for each in records if is_alive(each.leader))}
            return len(unmatched) <= (self._own.model not in running)
        if not config or record.model not in known or self._own.model not in known:
            return False
        return bool(config.routing.evicted(self._own.model, [record.model]))

    def _shares_cards(self, record: LaunchRecord) -> bool:
        ours, theirs = self._own.gpus, record.gpus
        return theirs != [] and (ours is None or theirs is None or not set(ours).isdisjoint(theirs))

    def _blocker(self, occupancy: Occupancy) -> str | None:
        for tenant in occupancy.tenants:
            record = tenant.record
            held = [size for gpu, size in tenant.held.items() if self._own.gpus is None or gpu in self._own.gpus]
            if tenant.phase == "leaving" and (held or (tenant.leader_alive and self._shares_cards(record))):
                return f"{record.model} to let go of {size_text(sum(held)) if sum(held) else 'the GPUs'}"
            if self._shares_cards(record) and self._goes_first(tenant, bool(held)):
                return f"{record.model} to finish starting"
        return None

    def _goes_first(self, tenant: Tenant, is_on_our_cards: bool) -> bool:
        record = tenant.record
        if tenant.phase == "waiting":
            is_there = record.planned_by is None or is_alive(record.planned_by)  # a script may outlive its wrapper
            return is_there and record.id < self._own.id and uptime() - record.began < _LONGEST_START
        if tenant.phase != "starting":
            return False
        age = uptime() - (record.launched or record.began)
        if not tenant.held:
            return age < (_DOWNLOAD_SECONDS if engine_for(record.engine).starts_slowly else _NO_GPU_SECONDS)
        if record.gpus is None and not is_on_our_cards:
            return False
        return age < (_LONGEST_START if self._swap.url_of(record) else _LONGEST_BLIND_START)

    def _releasable(self, occupancy: Occupancy) -> dict[int, int]:
        gpus = [gpu for gpu in occupancy.snapshot.gpus if self._own.gpus is None or gpu.index in self._own.gpus]
        return {gpu.index: size_of(each for each in gpu.holders if each.kind in _RELEASABLE) for gpu in gpus}
