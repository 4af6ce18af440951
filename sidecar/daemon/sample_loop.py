"""The round: take a reading, give it to the watcher, and publish what it makes of it."""

import asyncio
import logging
import os
import time
from dataclasses import dataclass

from sidecar import __version__
from sidecar.core.clock import uptime
from sidecar.core.readings import Reading
from sidecar.core.secrets import mask_text
from sidecar.core.status import Alert, Status
from sidecar.daemon.pollers import Pollers
from sidecar.daemon.probing import Prober
from sidecar.daemon.sampling import Sampler
from sidecar.daemon.status_cache import StatusCache
from sidecar.daemon.swap_link import SwapLink
from sidecar.daemon.tasks import InterruptibleSleep
from sidecar.daemon.watcher_thread import WatcherThread
from sidecar.daemon.webhook import Webhook
from sidecar.state.signals import is_enabled
from sidecar.watch.polls import Requests
from sidecar.watch.watcher import Watcher

log = logging.getLogger(__name__)

FAST_INTERVAL = 0.1
SHORTEST_GAP = 0.02  # however often the bell rings


@dataclass
class _Step:
    status: Status
    wants: Requests
    alerts: list[Alert]  # those that opened or closed
    notes: list[str]


@dataclass
class SampleLoop:
    watcher_thread: WatcherThread
    status_cache: StatusCache
    sampler: Sampler
    link: SwapLink
    pollers: Pollers
    prober: Prober
    webhook: Webhook
    nap: InterruptibleSleep
    last_round: float = 0.0  # monotonic, as systemd's watchdog is
    _sampled: float | None = None
    _has_rung: bool = False

    def ring(self) -> None:
        """A launch's record may have changed: the next round begins at once, and reads the records first."""
        self._has_rung = True
        self.nap.wake()

    async def run(self) -> None:
        while True:
            began = self.last_round = time.monotonic()
            is_fast = await self._round()
            interval = FAST_INTERVAL if is_fast else self.watcher_thread.configuration.settings.sample_interval
            await asyncio.sleep(max(0, began + SHORTEST_GAP - time.monotonic()))
            await self.nap.sleep(0 if self.sampler.is_waiting else began + interval - time.monotonic())

    async def _round(self) -> bool:
        """True while a launch is starting."""
        if self._has_rung:
            self._has_rung = False
            await self.watcher_thread.call(Watcher.reload)
        reading = await self.sampler.read()
        if reading:
            self.watcher_thread.reading, self._sampled = reading, uptime()
        elif self.sampler.problem:
            # Launches still start and end while the GPUs cannot be read.
            reading = self.watcher_thread.reading = Reading(
                time=time.time(), uptime=uptime(), error=self.sampler.problem
            )
        step = await self.watcher_thread.call(self._step, reading)
        self._publish(step.status)
        self.link.follow_logs(step.wants.logs)
        self.pollers.start(step.wants)
        for note in step.notes:
            log.info("%s", note)
        for alert in step.alerts:
            self._announce(alert)
        return step.wants.fast

    def _step(self, watcher: Watcher, reading: Reading | None) -> _Step:
        monitor = self.watcher_thread.monitor
        if reading:
            monitor.update(watcher.observe(reading))
        status = Status(
            version=__version__,
            time=time.time(),
            simulated=bool(os.environ.get("SIDECAR_NVML_MODULE")),
            enabled=is_enabled(self.watcher_thread.configuration.workspace.state_dir),
            gpus=watcher.gpus(),
            models=watcher.models(),
            alerts=monitor.alerts(),
        )
        return _Step(status, watcher.take_requests(), monitor.take_changes(), watcher.take_notes())

    def _publish(self, status: Status) -> None:
        previous = self.status_cache.status()
        status.swap = mask_text(self.link.state)
        status.error = self.watcher_thread.reading.error if self.watcher_thread.reading else None
        if self.sampler.problem:
            status.gpus = previous.gpus  # the last that were seen; the status gives their age
        elif status.error and status.error != previous.error:
            log.warning("The GPUs cannot be read: %s", status.error)
        self.status_cache.sample_interval = self.watcher_thread.configuration.settings.sample_interval
        self.status_cache.publish(status, self._sampled)
        self.prober.notice(self.status_cache.status())

    def _announce(self, alert: Alert) -> None:
        if alert.closed is None:
            self.status_cache.counters.alerts[alert.kind] += 1
            log.warning("Alert (%s): %s %s", alert.kind, alert.message, alert.cure)
        else:
            log.info("Alert closed (%s): %s", alert.kind, alert.message)
        self.webhook.announce(alert)
