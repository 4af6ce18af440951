"""The state folder: its lock, the wake-up FIFO, and the upkeep of the database."""

import asyncio
import fcntl
import logging
import os
import stat
import time
from collections.abc import Callable
from contextlib import closing, suppress

from sidecar.core.errors import InputError
from sidecar.daemon.tasks import Workers
from sidecar.state import database, signals
from sidecar.state.store import Store

log = logging.getLogger(__name__)

LOCK_FILE = "daemon.lock"
CHECK_SECONDS = 60.0  # sooner after a launch, and while the state is broken
PRUNE_SECONDS = 600.0
PRUNE_WAKEUPS = 50  # or sooner, when launches come fast; each wakes the daemon a few times


class StateFolder:
    def __init__(self, path: str, on_wakeup: Callable[[], None]) -> None:
        self.path = path
        self.url: str | None = None  # where the daemon answers, for `sidecar doctor`
        self._on_wakeup = on_wakeup
        self._lock: int | None = None
        self._fifo: int | None = None
        self._set_aside = database.set_aside_in(self.path)
        self._check_due = self._prune_due = 0.0
        self._wakeups = 0
        self._thread = Workers("upkeep")

    def hold(self) -> None:
        """Claims the folder and listens to its FIFO, again if it was replaced. Raises InputError if it is taken."""
        with suppress(OSError):  # a folder that cannot be written is reported by `upkeep`
            if not self._is_open(self._lock, LOCK_FILE):
                os.makedirs(self.path, mode=0o700, exist_ok=True)
                self._claim()
        if not self._is_open(self._fifo, signals.WAKEUP_FIFO):
            self._stop_listening()
            with suppress(OSError):
                self._listen()

    async def upkeep(self, keep_days: float) -> str | None:
        """Does what is due. Returns why the state cannot be used, if so."""
        try:
            self.hold()
        except InputError as error:  # the folder was replaced, and a second daemon was quicker
            return str(error)
        now = time.monotonic()
        if now < self._check_due:
            return None
        self._check_due, prunes = now + CHECK_SECONDS, now >= self._prune_due or self._wakeups >= PRUNE_WAKEUPS
        wakeups = self._wakeups
        problem = await self._thread.run(self._check, keep_days if prunes else None)
        if problem:
            self._check_due = 0.0
        elif prunes:
            self._prune_due, self._wakeups = now + PRUNE_SECONDS, self._wakeups - wakeups
        return problem

    def close(self) -> None:
        self._thread.close()
        self._release()

    def _release(self) -> None:
        self._stop_listening()
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _check(self, keep_days: float | None) -> str | None:
        """Why the database cannot be written, if so. Prunes it when given `keep_days`. Blocks."""
        try:
            with closing(Store(self.path)) as store:
                store.remember(signals.DAEMON_URL, self.url)
                if keep_days is not None:
                    store.prune(keep_days)
        except database.StateError as error:
            return str(error)
        finally:
            known, self._set_aside = self._set_aside, database.set_aside_in(self.path)
            for name in sorted(self._set_aside - known):
                path = os.path.join(self.path, name)
                log.warning("The database was corrupt, so a new one was started. The old one is kept as %s.", path)
        return None

    def _is_open(self, descriptor: int | None, name: str) -> bool:
        try:
            named = os.stat(os.path.join(self.path, name))
        except OSError:
            return False
        return descriptor is not None and os.path.samestat(os.fstat(descriptor), named)

    def _claim(self) -> None:
        descriptor = os.open(os.path.join(self.path, LOCK_FILE), os.O_RDONLY | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError):
                raise InputError(f"another `sidecar serve` is using {self.path}; stop it first") from None
            raise
        self._release()
        self._lock = descriptor

    def _listen(self) -> None:
        descriptor = signals.open_wakeup_fifo(self.path)
        if not stat.S_ISFIFO(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            return
        self._fifo = descriptor
        asyncio.get_running_loop().add_reader(descriptor, self._woken, descriptor)
        self._woken(descriptor)  # a wake-up may have been missed

    def _woken(self, descriptor: int) -> None:
        with suppress(BlockingIOError):
            self._wakeups += len(os.read(descriptor, 65536))
        self._check_due = 0.0
        self._on_wakeup()

    def _stop_listening(self) -> None:
        if self._fifo is not None:
            asyncio.get_running_loop().remove_reader(self._fifo)
            os.close(self._fifo)
            self._fifo = None
