"""The daemon's life: start, reload, upkeep and stop."""

import asyncio
import logging
import os
import signal
import socket
import time
from contextlib import suppress

import aiohttp
from aiohttp import web

from sidecar.core.errors import InputError
from sidecar.core.secrets import mask_text
from sidecar.daemon import access
from sidecar.daemon.configuration import DERIVED_CONFIG, Configuration, Loaded, Options, load, until_changed
from sidecar.daemon.probing import Prober
from sidecar.daemon.queries import Queries
from sidecar.daemon.routes import Routes
from sidecar.daemon.sample_loop import Pollers, SampleLoop
from sidecar.daemon.sampling import Sampler
from sidecar.daemon.shared import StatusCache, WatcherThread
from sidecar.daemon.state_folder import StateFolder
from sidecar.daemon.swap_link import SwapLink
from sidecar.daemon.tasks import InterruptibleSleep, Tasks, Workers
from sidecar.daemon.webhook import Webhook
from sidecar.survey.workspace import open_workspace
from sidecar.watch.watcher import Watcher

log = logging.getLogger(__name__)

STATE = "the state folder"
CURES = {  # for what is not a file that the user edits
    STATE: "Make room on its disk, make it writable, or end what locks it; `sidecar doctor` says more. "
    "Launches still start, but may not be recorded.",
    DERIVED_CONFIG: "Put right what this names, and run `sidecar render`. Until then the last one written stays.",
}
UPKEEP_SECONDS = 3.0
LONGEST_ROUND = 150.0  # above the longest sample interval; beyond it the daemon is stuck, and systemd restarts it
STOPPING_SECONDS = 5.0


class Notifier:
    """Takes systemd's variables out of the environment, so that no child speaks for the service."""

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        limit, watched = os.environ.pop("WATCHDOG_USEC", ""), os.environ.pop("WATCHDOG_PID", "")
        is_watched = limit.isdecimal() and int(limit) > 0 and watched in ("", str(os.getpid()))
        self.watchdog_interval = int(limit) / 2e6 if is_watched else None

    def send(self, message: str) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(message.encode(), socket.MSG_DONTWAIT, self._address)


async def serve(options: Options) -> None:
    """Runs until SIGTERM or SIGINT. Raises InputError if it cannot start."""
    reload_asked, stop_asked = asyncio.Event(), asyncio.Event()
    loop = asyncio.get_running_loop()
    for number, event in ((signal.SIGHUP, reload_asked), (signal.SIGTERM, stop_asked), (signal.SIGINT, stop_asked)):
        loop.add_signal_handler(number, event.set)
    workspace = open_workspace(options.config, options.swap_config)
    address = access.parse_address(options.listen or workspace.settings.listen)
    first = Configuration(workspace, access.token_for(address, workspace.settings))
    # Each stream has its own connection for good, so a limit would starve the polls.
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar()) as session:
        service = Service(options, address, first, session, reload_asked)
        # A stop is heeded during the start too, which may be stuck on a config's network mount.
        starting, stopping = asyncio.create_task(service.start()), asyncio.create_task(stop_asked.wait())
        try:
            for step in asyncio.as_completed([starting, stopping]):
                await step
                if stop_asked.is_set():
                    break
        finally:
            starting.cancel()
            stopping.cancel()
            await service.stop()


class Service:
    def __init__(
        self,
        options: Options,
        address: access.Address,
        first: Configuration,
        session: aiohttp.ClientSession,
        reload_asked: asyncio.Event,
    ) -> None:
        self._options, self._address, self._reload_asked = options, address, reload_asked
        self._notifier = Notifier()
        self._tasks, self._link_task = Tasks(), Tasks()
        self._loader = Workers("config")
        self._round_pause = InterruptibleSleep()
        self._folder = StateFolder(first.workspace.state_dir, self._woken)
        self._watcher_thread = watcher_thread = WatcherThread(first)
        self._status_cache = status_cache = StatusCache()
        self._queries = Queries(watcher_thread)
        self._sampler = Sampler(status_cache.counters)
        self._link = SwapLink(watcher_thread, session, options.swap_url, self._round_pause.wake, self._found_swap)
        self._pollers = Pollers(watcher_thread, self._queries, session)
        self._prober = Prober(watcher_thread)
        self._webhook = Webhook(session, status_cache.counters.webhook)
        self._sample_loop = SampleLoop(
            watcher_thread,
            status_cache,
            self._sampler,
            self._link,
            self._pollers,
            self._prober,
            self._webhook,
            self._round_pause,
        )
        routes = Routes(
            status_cache, self._queries, lambda: watcher_thread.configuration.token, access.is_loopback(address.host)
        )
        self._connections = routes.connections
        self._runner = web.AppRunner(
            routes.application(),
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=0.5,
        )
        self._is_started = False

    async def start(self) -> None:
        self._folder.hold()
        await self._listen()
        self._is_started = True
        self._loaded = await self._load()
        self._tasks.keep("the rounds", self._sample_loop.run)
        self._tasks.keep("reloading", self._follow_configs)
        self._tasks.keep("the upkeep of the state", self._keep_state)
        self._tasks.keep("probing ahead", self._prober.run)
        self._tasks.keep("the webhook", self._webhook.run)
        self._tasks.keep("dropping idle clients", lambda: self._connections.drop_idle(self._runner))
        self._tasks.keep("the watchdog", self._feed_watchdog)
        self._notifier.send("READY=1")

    async def stop(self) -> None:
        """Models are not the daemon's children, so none of this touches them."""
        self._notifier.send("STOPPING=1")
        self._status_cache.close()
        await asyncio.gather(self._tasks.close(), self._link_task.close())
        closing = [self._link.close(), self._pollers.close(), self._sampler.close(), self._prober.close()]
        if self._is_started:  # else the state may be another daemon's
            closing.append(self._watcher_thread.close())
        endings = asyncio.gather(self._runner.cleanup(), *closing, return_exceptions=True)
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(endings, STOPPING_SECONDS)
        self._queries.close()
        self._loader.close()
        self._folder.close()

    async def _listen(self) -> None:
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, self._address.host or None, self._address.port).start()
        except (OSError, ValueError) as error:
            raise InputError(f"cannot listen on {self._address.url}: {error}") from error
        address = self._address._replace(port=self._runner.addresses[0][1])
        self._folder.url = address.local_url
        log.info("Listening on %s", address.url)

    def _woken(self) -> None:
        self._sample_loop.reread_records()
        self._prober.start_over()
        self._link.try_now()

    def _found_swap(self, pid: int) -> None:
        """Its environment fills in the config, and its arguments may be all that names the config."""
        if pid != self._watcher_thread.configuration.swap_pid:
            self._reload_asked.set()

    async def _follow_configs(self) -> None:
        while True:
            changed = asyncio.create_task(self._ask_on_change(self._loaded))
            try:
                await self._reload_asked.wait()
            finally:
                changed.cancel()
            self._reload_asked.clear()
            self._notifier.send(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
            try:
                self._loaded = await self._load()
            finally:
                self._notifier.send("READY=1")

    async def _ask_on_change(self, loaded: Loaded) -> None:
        await until_changed(loaded.paths, loaded.stamps, self._loader)
        self._reload_asked.set()

    async def _load(self) -> Loaded:
        old = self._watcher_thread.configuration
        loaded = await self._loader.run(load, self._options, self._address, old)
        self._watcher_thread.configuration = new = loaded.configuration
        self._webhook.url = new.settings.webhook
        await self._watcher_thread.call(Watcher.configure, new.settings, new.swap_config)
        for name, error in loaded.errors.items():
            await self._watcher_thread.report_config(name, error and mask_text(error), CURES.get(name))
        _log_load(loaded)
        if new.settings.listen != old.settings.listen and not self._options.listen:
            log.warning("A new `listen` address takes a restart.")
        if (new.source, new.settings.swap_url) != (old.source, old.settings.swap_url):
            await self._link_task.close()
        self._link_task.keep("the link to llama-swap", self._link.run)
        self._link.try_now()
        self._prober.start_over()
        self._round_pause.wake()
        return loaded

    async def _keep_state(self) -> None:
        while True:
            problem = await self._folder.upkeep(self._watcher_thread.configuration.settings.keep_days)
            if problem != self._watcher_thread.state_problem:
                self._watcher_thread.state_problem = problem
                await self._watcher_thread.report_config(STATE, problem, CURES[STATE])
                self._sample_loop.reread_records()  # launches may have been recorded meanwhile
                self._reload_asked.set()  # the derived config is kept there too
            await asyncio.sleep(UPKEEP_SECONDS)

    async def _feed_watchdog(self) -> None:
        """It follows the rounds and not the samples, since a restart does not cure a hung driver."""
        while interval := self._notifier.watchdog_interval:
            if time.monotonic() - self._sample_loop.last_round < LONGEST_ROUND:
                self._notifier.send("WATCHDOG=1")
            await asyncio.sleep(interval)


def _log_load(loaded: Loaded) -> None:
    config = loaded.configuration.swap_config
    has_errors = any(loaded.errors.values())
    if loaded.configuration.source is None and not has_errors:
        log.warning("Found no llama-swap config, so nothing is rendered or probed ahead; name it with --swap-config.")
    elif config and not has_errors:
        log.info("Loaded the settings and llama-swap's config; models: %d.", len(config.models))
        for warning in config.warnings:
            log.warning("%s", warning)
    if loaded.rendered:
        log.info("Wrote %s.", loaded.rendered)
