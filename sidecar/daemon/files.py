"""Noticing that config files have changed, however they were saved."""

import asyncio
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress

from watchfiles import watch

from sidecar.daemon.tasks import Workers

QUIET_MS = 400  # a change counts after this much quiet; watchfiles' thread also wakes this often
LOOK_SECONDS = 5.0  # for what raises no event: network mounts, and folders that do not exist yet
SETTLE_SECONDS = 0.2
CONFIG_ENDINGS = (".yaml", ".yml")

Stamps = dict[str, tuple[object, ...] | None]


def stamps_of(paths: Iterable[str]) -> Stamps:
    """Differs after any change of the files, or of the config files in those that are folders."""
    return {file: _stamp(file) for path in paths for file in _files_of(path)}


def _files_of(path: str) -> list[str]:
    try:
        return [os.path.join(path, name) for name in os.listdir(path) if name.endswith(CONFIG_ENDINGS)]
    except OSError:
        return [path]


def _stamp(file: str) -> tuple[object, ...] | None:
    try:
        info = os.stat(file)
    except OSError:
        return None
    return info.st_dev, info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns


def _folders_of(paths: Sequence[str]) -> set[str]:
    """A watch on a file falls silent after a save by rename, and a link's folder hears nothing of its target."""
    files = [file for path in paths for file in _files_of(path)]
    parents = {os.path.dirname(form) for file in files for form in (file, os.path.realpath(file))}
    return {folder for folder in (*paths, *parents) if os.path.isdir(folder)}


async def until_changed(paths: Sequence[str], known: Stamps, workers: Workers) -> None:
    """Returns when the paths differ from `known` and have come to rest, since a half-written file can be valid."""

    async def look() -> Stamps:
        return await workers.run(stamps_of, paths)

    while (latest := await look()) == known:
        await _until_event(await workers.run(_folders_of, paths), lambda: stamps_of(paths) != known)
    while latest != known:
        known = latest
        await asyncio.sleep(SETTLE_SECONDS)
        latest = await look()


async def _until_event(folders: set[str], has_changed: Callable[[], bool]) -> None:
    """In a thread of our own: `awatch` would use one too, and load anyio's back end for it."""
    stop = threading.Event()

    def wait() -> bool:
        events = watch(
            *folders,
            watch_filter=None,
            recursive=False,
            step=QUIET_MS,
            stop_event=stop,
            rust_timeout=int(LOOK_SECONDS * 1000),
            yield_on_timeout=True,
        )
        # The host may be out of inotify watches, or a folder may be gone. Looking now and then still works.
        with suppress(OSError, RuntimeError, UnicodeError), closing(events):
            return any(has_changed() for _ in events)
        return False

    try:
        with closing(Workers("files")) as thread:
            heard = await thread.run(wait) if folders else False
    finally:
        stop.set()
    if not heard:
        await asyncio.sleep(LOOK_SECONDS)
