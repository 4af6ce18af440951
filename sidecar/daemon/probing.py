"""Probing ahead on idle GPUs, so that launches find the result cached."""

import logging
import threading
from contextlib import suppress

from sidecar.core.errors import InputError
from sidecar.core.readings import Snapshot
from sidecar.core.status import Status
from sidecar.daemon.shared import WatcherThread
from sidecar.daemon.tasks import InterruptibleSleep, Workers
from sidecar.probe.cache import failed_ahead
from sidecar.probe.safety import unsafe_because
from sidecar.probe.service import probe
from sidecar.state.database import StateError
from sidecar.survey.cards import survey
from sidecar.survey.dry_run import resolve_entry
from sidecar.survey.inputs import known_probe, wants_probe
from sidecar.survey.workspace import Workspace

log = logging.getLogger(__name__)

QUIET_SECONDS = 3.0  # the pause between the two halves of a swap is not idleness
LOOK_AGAIN_SECONDS = 900.0  # for what sends no news, such as an upgraded engine
UNSETTLED = ("waiting", "starting", "stopping")


class Prober:
    def __init__(self, watcher_thread: WatcherThread) -> None:
        self._watcher_thread = watcher_thread
        self._idle: frozenset[int] = frozenset()
        self._stop = threading.Event()
        self._pause = InterruptibleSleep()
        self._thread = Workers("probe")

    def notice(self, status: Status) -> None:
        if (idle := _idle_gpus(status)) != self._idle:
            self._idle = idle
            self.start_over()

    def start_over(self) -> None:
        """Stops any probe at once. The models are gone through again when all has been quiet for a while."""
        self._stop.set()
        self._pause.wake()

    async def run(self) -> None:
        while True:
            self._stop = stop = threading.Event()
            await self._pause.sleep(QUIET_SECONDS)
            config = self._watcher_thread.configuration.swap_config
            for model in config.models if config else ():
                # Without the state, a result would be lost and a launch could not cancel the probe.
                if stop.is_set() or not self._idle or self._watcher_thread.state_problem:
                    break
                await self._thread.run(self._probe_if_due, model, self._idle, stop)
            if not stop.is_set():
                await self._pause.sleep(LOOK_AGAIN_SECONDS)

    async def close(self) -> None:
        self._stop.set()
        await self._thread.run(lambda: None)  # its ranks are gone when the thread is free
        self._thread.close()

    def _probe_if_due(self, model: str, idle: frozenset[int], stop: threading.Event) -> None:
        configuration = self._watcher_thread.configuration
        if not configuration.settings.for_model(model).probe:
            return
        with configuration.own_workspace() as workspace, suppress(InputError, StateError):
            _probe(workspace, model, survey(workspace, self._watcher_thread.reading).snapshot, idle, stop)


def _probe(workspace: Workspace, model: str, snapshot: Snapshot, idle: frozenset[int], stop: threading.Event) -> None:
    resolved = resolve_entry(workspace, model, snapshot, may_run=False)
    if not resolved.launch.gpus or not idle.issuperset(resolved.launch.gpus):
        return
    if resolved.launch.container:
        resolved = resolve_entry(workspace, model, snapshot, may_run=True)  # it may have to look inside the image
    launch = resolved.launch
    if not wants_probe(resolved, snapshot) or known_probe(resolved, snapshot, workspace.store):
        return
    if stop.is_set() or unsafe_because(launch, snapshot) or failed_ahead(launch, snapshot, workspace.store):
        return
    timeout = workspace.settings.probe_timeout
    result = probe(launch, snapshot, workspace.store, timeout=timeout, cancelled=stop.is_set, ahead=True)
    if result.error:
        log.info("The probe ahead for %s gave no result: %s", model, result.error)
    else:
        log.info("Probed ahead for %s in %.1f s.", model, result.seconds)


def _idle_gpus(status: Status) -> frozenset[int]:
    """The cards on which no model holds memory. There are none while any model comes or goes."""
    if status.stale or not status.enabled or any(model.state in UNSETTLED for model in status.models.values()):
        return frozenset()
    readable = (gpu for gpu in status.gpus if not gpu.error)
    return frozenset(gpu.index for gpu in readable if not any(holder.model for holder in gpu.holders))
