"""What the daemon's tasks share: the watcher, and the status that was last published."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, TypeVar

from msgspec import Raw, json, structs

from sidecar import __version__
from sidecar.core.clock import uptime
from sidecar.core.readings import Reading
from sidecar.core.status import Status
from sidecar.daemon.configuration import Configuration
from sidecar.daemon.tasks import Workers
from sidecar.diagnosis.alerts.monitor import AlertMonitor
from sidecar.state.store import Store
from sidecar.watch.watcher import Watcher

P = ParamSpec("P")
T = TypeVar("T")

SHORTEST_STALL = 10.0  # seconds; NVML can take several to start on a host with many cards
MISSED_SAMPLES_IN_A_STALL = 3


class WatcherThread:
    """The watcher writes to a database that may be locked, so calls to it run in one thread, in order."""

    def __init__(self, configuration: Configuration) -> None:
        self.configuration = configuration  # replaced whole by a reload
        self.reading: Reading | None = None  # the latest
        self.state_problem: str | None = None  # why the database cannot be written
        self._store = Store(configuration.workspace.state_dir)
        self._watcher = Watcher(self._store, configuration.settings)
        self.monitor = AlertMonitor(self._store)  # like the watcher, only for use inside a `call`
        self._thread = Workers("watcher")

    async def call(self, method: Callable[Concatenate[Watcher, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._thread.run(method, self._watcher, *args, **kwargs)

    async def report_config(self, source: str, error: str | None, cure: str | None) -> None:
        await self._thread.run(self.monitor.config_errors.report, source, error, cure)

    async def close(self) -> None:
        await self.call(Watcher.flush)
        await self._thread.run(self.monitor.flush)
        await self._thread.run(self._store.close)
        self._thread.close()


@dataclass
class Counters:
    samples: int = 0
    sampler_restarts: int = 0
    alerts: Counter[str] = field(default_factory=Counter)  # opened, by kind
    webhook: Counter[str] = field(default_factory=Counter)  # by result


class StatusCache:
    """What requests read. Reading it never waits."""

    def __init__(self) -> None:
        self.counters = Counters()
        self.sample_interval = 0.0
        self.closed = False
        self.changed = asyncio.Event()  # set at the next change, and then replaced
        self._status = Status(version=__version__, time=time.time())
        self._began = uptime()
        self._sampled: float | None = None
        self._encoded: dict[str, Any] | None = None

    def publish(self, status: Status, sampled: float | None) -> None:
        """`sampled` is the uptime of the reading that the status shows. Nobody may change the status afterwards."""
        self._status, self._sampled, self._encoded = status, sampled, None
        self._wake_readers()

    def close(self) -> None:
        self.closed = True
        self._wake_readers()

    def status(self, **replaced: Any) -> Status:
        """The latest status, with its age as of now."""
        age = uptime() - (self._began if self._sampled is None else self._sampled)
        return structs.replace(
            self._status,
            time=time.time(),
            sample_age=None if self._sampled is None else round(age, 3),
            stale=age > max(SHORTEST_STALL, MISSED_SAMPLES_IN_A_STALL * self.sample_interval),
            **replaced,
        )

    def status_json(self) -> bytes:
        """The large parts are encoded once after each change, and only if someone asks."""
        if self._encoded is None:
            self._encoded = {part: Raw(json.encode(getattr(self._status, part))) for part in ("gpus", "models")}
        return json.encode(self.status(**self._encoded))

    def _wake_readers(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()
