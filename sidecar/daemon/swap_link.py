"""Following llama-swap's states and its models' logs. It only reads, and it reconnects by itself."""

import asyncio
import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial

import aiohttp

from sidecar.daemon.shared import WatcherThread
from sidecar.daemon.tasks import Backoff, InterruptibleSleep, Tasks, Workers
from sidecar.survey.swap_lookup import certificate_for, running_swap
from sidecar.swap.api import SwapClient, SwapError
from sidecar.watch.watcher import Watcher

log = logging.getLogger(__name__)

CONNECTED = "connected"
FIRST_STATES_SECONDS = 10.0
FIRST_PAUSE = 0.1  # streams end at each reload, and are back at once
LONGEST_PAUSE = 15.0  # a launch cuts it short
LONGEST_LOG_PAUSE = 5.0
STEADY_SECONDS = 1.0  # a connection that lasted this long resets the pauses


class SwapLink:
    def __init__(
        self,
        watcher_thread: WatcherThread,
        session: aiohttp.ClientSession,
        given_url: str | None,
        on_change: Callable[[], None],
        on_new_process: Callable[[int], None],
    ) -> None:
        self.state = "not asked yet"
        self._watcher_thread = watcher_thread
        self._session = session
        self._given_url = given_url
        self._on_change = on_change
        self._on_new_process = on_new_process
        self._pid: int | None = None
        self._client: SwapClient | None = None
        self._logs = Tasks()
        self._pause = InterruptibleSleep()
        self._finder = Workers("swap")

    def try_now(self) -> None:
        self._pause.wake()

    def follow_logs(self, models: Collection[str]) -> None:
        """A stream that is open is read to its end, even if the states' stream ends first."""
        wanted = {f"the log of {model}": model for model in models}
        self._logs.cancel_all_but(wanted)
        if self._client:
            for key, model in wanted.items():
                self._logs.keep(key, partial(self._read_log, model))

    async def run(self) -> None:
        pauses, clock = Backoff(FIRST_PAUSE, LONGEST_PAUSE), asyncio.get_running_loop().time
        while True:
            began = clock()
            try:
                await self._read_states(await self._find())
                reason = "its event stream ended, as it does at a reload"
            except SwapError as error:
                reason = str(error)
            if self._client and clock() - began > STEADY_SECONDS:
                pauses.reset()
            await self._disconnected(reason)
            await self._pause.sleep(pauses.next())

    async def close(self) -> None:
        await self._logs.close()
        self._finder.close()

    async def _find(self) -> SwapClient:
        """Never a guessed address: another llama-swap may be there, and it would be sent this one's key."""
        configuration = self._watcher_thread.configuration
        running = await self._finder.run(running_swap, configuration.source)
        pid = running.pid if running else None
        if pid != self._pid:
            self._pid = pid
            await self._watcher_thread.call(Watcher.swap_process, pid)
            if running:
                self._on_new_process(running.pid)
        if url := self._given_url or configuration.settings.swap_url or (running.url if running else None):
            certificate = certificate_for(url, configuration.settings, running)
            return SwapClient(self._session, url, configuration.swap_key, certificate)
        if configuration.source is None:
            raise SwapError("found no llama-swap and no config of it; name the config with --swap-config")
        raise SwapError("found no running llama-swap that uses this config; if there is one, set `swap_url`")

    async def _read_states(self, client: SwapClient) -> None:
        stream = client.states()
        try:
            states = await asyncio.wait_for(anext(stream, None), FIRST_STATES_SECONDS)
        except asyncio.TimeoutError:
            raise SwapError("llama-swap took the connection, but does not answer") from None
        while states is not None:
            await self._watcher_thread.call(Watcher.swap_states, states)
            self._set(client, CONNECTED)
            states = await anext(stream, None)

    async def _disconnected(self, reason: str) -> None:
        if self._client:
            await self._watcher_thread.call(Watcher.swap_states, None)
        if reason != self.state:
            self._set(None, reason)

    def _set(self, client: SwapClient | None, state: str) -> None:
        if state != self.state:
            log.info("llama-swap: %s.", state)
        self._client, self.state = client, state
        self._on_change()

    async def _read_log(self, model: str) -> None:
        pauses = Backoff(FIRST_PAUSE, LONGEST_LOG_PAUSE)
        while client := self._client:
            is_new = True
            with suppress(SwapError):
                async for chunk in client.log(model):
                    if is_new:
                        is_new = False
                        await self._watcher_thread.call(Watcher.log_opened, model)
                    await self._watcher_thread.call(Watcher.log_chunk, model, chunk)
            await asyncio.sleep(pauses.next())
