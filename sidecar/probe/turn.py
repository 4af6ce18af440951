"""Lets one probe run at a time, and lets a launch cancel it. `exec` imports this.

A running probe holds a lock on a file that says whether it is a launch's own. A second file asks it to stop.
"""

import fcntl
import os
import time
from collections.abc import Collection
from contextlib import suppress

import msgspec

LOCK_FILE = "probe.lock"
CANCEL_FILE = "probe.cancel"
POLL_SECONDS = 0.01


class _Holder(msgspec.Struct):
    for_launch: bool
    gpus: list[int]


def cancel_probes(state_dir: str, timeout: float, gpus: Collection[int] | None = None) -> None:
    """Stops a probe-ahead or a user's probe, and returns once its memory is back or `timeout` has passed.

    Another launch's probe is never stopped. It is waited for, unless `gpus` shows that it is on other cards.
    """
    try:
        lock = os.open(os.path.join(state_dir, LOCK_FILE), os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return
    deadline = time.monotonic() + timeout
    try:
        while not _try_lock(lock, fcntl.LOCK_SH):
            holder = _read_holder(lock)
            if not (holder and holder.for_launch):
                with suppress(OSError):
                    os.close(os.open(os.path.join(state_dir, CANCEL_FILE), os.O_RDONLY | os.O_CREAT, 0o600))
            elif gpus is not None and set(gpus).isdisjoint(holder.gpus):
                return
            if time.monotonic() >= deadline:
                return
            time.sleep(POLL_SECONDS)
    finally:
        os.close(lock)


def _try_lock(lock: int, kind: int) -> bool:
    """False only if another process holds it: a file system without locks must not stop anything."""
    try:
        fcntl.flock(lock, kind | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _read_holder(lock: int) -> _Holder | None:
    try:
        return msgspec.json.decode(os.pread(lock, 4096, 0), type=_Holder)
    except (OSError, ValueError, msgspec.DecodeError):
        return None


class ProbeLock:
    """Held while a probe runs. Without a usable state folder it is granted at once, and nothing can cancel."""

    def __init__(self, state_dir: str | None, gpus: list[int], *, for_launch: bool) -> None:
        self._holder = _Holder(for_launch, gpus)
        self._cancel_file: str | None = None
        self._held = False
        self.descriptor: int | None = None  # the probe's leader inherits it, so it outlasts a killed parent
        if state_dir:
            with suppress(OSError):
                os.makedirs(state_dir, mode=0o700, exist_ok=True)
                self.descriptor = os.open(os.path.join(state_dir, LOCK_FILE), os.O_RDWR | os.O_CREAT, 0o600)
                self._cancel_file = os.path.join(state_dir, CANCEL_FILE)

    def take(self) -> bool:
        """False while another probe runs."""
        if self.descriptor is None or self._cancel_file is None:
            return True
        if not _try_lock(self.descriptor, fcntl.LOCK_EX):
            return False
        self._held = True
        try:
            os.unlink(self._cancel_file)
        except FileNotFoundError:
            pass
        except OSError:
            self._cancel_file = None  # an old request that cannot be removed would cancel every probe
        with suppress(OSError):
            os.ftruncate(self.descriptor, 0)
            os.pwrite(self.descriptor, msgspec.json.encode(self._holder), 0)
        return True

    def is_cancelled(self) -> bool:
        return self._held and not self._holder.for_launch and os.path.exists(self._cancel_file or "")

    def close(self) -> None:
        if self.descriptor is None:
            return
        if self._held:
            with suppress(OSError):
                os.ftruncate(self.descriptor, 0)
            _try_lock(self.descriptor, fcntl.LOCK_UN)  # closing is not enough while a stuck child has it open
        os.close(self.descriptor)
