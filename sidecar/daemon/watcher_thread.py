"""The daemon's state, and the one thread in which it changes.

The watcher writes to the database, which another process may keep locked, so it never runs in the event loop.
Everyone else hands it calls, which run one at a time and in order, and reads what a round has published.
"""

from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from sidecar.core.readings import Reading
from sidecar.daemon.configuration import Configuration
from sidecar.daemon.tasks import Workers
from sidecar.diagnosis.alerts.monitor import AlertMonitor
from sidecar.state.store import Store
from sidecar.watch.watcher import Watcher

P = ParamSpec("P")
T = TypeVar("T")


class WatcherThread:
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
