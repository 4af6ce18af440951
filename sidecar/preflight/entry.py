"""A launch's entry in the state. The launch goes on whether or not it can be written."""

import os
import time

from sidecar.core.clock import boot_id, uptime
from sidecar.core.plans import Plan
from sidecar.core.readings import Process, ProcessId
from sidecar.core.records import LaunchRecord, Surroundings
from sidecar.core.secrets import mask_argv
from sidecar.core.text import storable
from sidecar.preflight.masking import masked_plan
from sidecar.preflight.steering import steering_env
from sidecar.state.database import StateError
from sidecar.state.signals import ring_bell
from sidecar.state.store import Store, unless_broken

_PRUNE_EVERY = 25  # launches; with no daemon, nothing else bounds the state


class Entry:
    def __init__(self, store: Store, wrapper: Process) -> None:
        self._store = store
        self._wrapper = wrapper
        self.lineage: set[ProcessId] = {wrapper.id, *wrapper.ancestors}
        self.problem: str | None = None
        self.daemon_listens = False

    def enclosing(self) -> LaunchRecord | None:
        """The record of a launch that this wrapper is, or is part of."""
        records = unless_broken(self._store.open_launches) or []
        ours = (each for each in reversed(records) if each.boot == boot_id() and each.leader in self.lineage)
        return next((record for record in ours if record.wrapped), None)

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
            surroundings=Surroundings(cwd=storable(cwd), env=steering_env(inherited_env)),
        )

    def save(self, record: LaunchRecord) -> None:
        if self.problem:  # a locked database would cost its timeout at each try
            return
        try:
            if record.id:
                self._store.save_launch(record)
            else:
                self._store.add_launch(record)
        except StateError as error:
            self.problem = str(error)
        self.daemon_listens = ring_bell(self._store.folder or os.curdir)

    def save_launched(self, record: LaunchRecord, plan: Plan, keep_days: float) -> None:
        record.plan, record.launched = masked_plan(plan), uptime()
        self.save(record)
        if record.id % _PRUNE_EVERY == 0 and not self.problem and not self.daemon_listens:
            unless_broken(lambda: self._store.prune(keep_days))
