"""Writes a launch's record: one, however many wrappers it passes. The launch goes on even if that fails."""

import os
import time
from functools import cached_property

from msgspec import Struct

from sidecar.core.clock import boot_id, uptime
from sidecar.core.plans import Plan
from sidecar.core.readings import Process, ProcessId
from sidecar.core.records import LaunchRecord, Surroundings
from sidecar.core.secrets import mask_argv
from sidecar.core.text import storable
from sidecar.host.processes import is_alive
from sidecar.state.database import StateError
from sidecar.state.signals import wake_daemon
from sidecar.state.store import Store, note_key, unless_broken
from sidecar.survey.fingerprint import launch_env
from sidecar.survey.planning import masked_plan

_PRUNE_EVERY = 25  # launches; with no daemon, nothing else bounds the state
_START_PRECISION = 0.02  # of a process's start time


class _Claim(Struct):
    """The first wrapper inside a wrapped command, which takes its record over."""

    wrapper: ProcessId
    since: float


class Recorder:
    def __init__(self, store: Store, wrapper: Process) -> None:
        self._store = store
        self._wrapper = wrapper
        self._lineage = [wrapper.id, *wrapper.ancestors]
        self.problem: str | None = None
        self.daemon_listens = False

    @cached_property
    def outer(self) -> LaunchRecord | None:
        """The record of the nearest launch that this wrapper is, or is part of."""
        records = reversed(unless_broken(self._store.open_launches) or [])
        ours = [each for each in records if each.wrapped and each.boot == boot_id() and self.encloses(each)]
        return min(ours, key=lambda record: self._lineage.index(record.leader), default=None)

    def encloses(self, record: LaunchRecord) -> bool:
        return record.leader in self._lineage

    def is_planned_already(self) -> bool:
        outer = self.outer
        return bool(outer and outer.planned_by and outer.launched and self._follows(outer.planned_by, outer.launched))

    def take_over(self) -> LaunchRecord | None:
        """The enclosing record, unless it stands for another engine of the same script."""
        outer = self.outer
        if not outer or outer.planned_by == self._wrapper.id:
            return outer
        if outer.planned_by or outer.seen.ready_after is not None:
            return None
        own = _Claim(self._wrapper.id, uptime())
        unless_broken(lambda: self._store.remember(note_key(outer.id, "claim"), own, keep_first=True))
        first = self._claim(outer) or own
        return outer if self._follows(first.wrapper, first.since) else None

    def is_neighbour(self, record: LaunchRecord) -> bool:
        """False for this launch itself, and for the scripts around it unless they have started another engine."""
        if not self.encloses(record):
            return True
        claim = self._claim(record)
        return claim is not None and is_alive(claim.wrapper) and not self._follows(claim.wrapper, claim.since)

    def _claim(self, record: LaunchRecord) -> _Claim | None:
        return unless_broken(lambda: self._store.cached(note_key(record.id, "claim"), _Claim))

    def _follows(self, wrapper: ProcessId, since: float) -> bool:
        """Whether this is that wrapper, or comes from its command. A script may fork one and then become another."""
        if wrapper not in self._lineage:
            return False
        at = self._lineage.index(wrapper)
        return at == 0 or self._lineage[at - 1].start >= since - _START_PRECISION

    def new_record(self, model: str, argv: list[str], cwd: str, inherited_env: dict[str, str]) -> LaunchRecord:
        wrapper = self._wrapper
        return LaunchRecord(
            model=storable(model),
            time=time.time(),
            boot=boot_id(),
            began=uptime(),
            leader=wrapper.id,
            group=wrapper.group if wrapper.group == wrapper.id.pid else None,
            argv=mask_argv(argv),
            surroundings=Surroundings(cwd=storable(cwd), env=launch_env(inherited_env)),
        )

    def save(self, record: LaunchRecord) -> None:
        try:
            if record.id and not self._store.save_launch(record):
                # The database has been set aside since. A daemon may have put the launch into the new one.
                same = (each for each in self._store.open_launches() if each.time == record.time)
                record.id = next((each.id for each in same if each.leader == record.leader), 0)
                if record.id:
                    self._store.save_launch(record)
            if not record.id:
                self._store.add_launch(record)
            self.problem = None
        except StateError as error:
            self.problem = str(error)
        self.daemon_listens = wake_daemon(self._store.folder or os.curdir)

    def save_launched(self, record: LaunchRecord, plan: Plan, keep_days: float) -> None:
        record.plan, record.launched = masked_plan(plan), uptime()
        self.save(record)
        if record.id % _PRUNE_EVERY == 0 and not self.problem and not self.daemon_listens:
            unless_broken(lambda: self._store.prune(keep_days))
