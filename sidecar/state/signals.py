"""The two files besides the database through which commands reach each other."""

import os
import stat
from contextlib import suppress

OFF_FILE = "off"
DAEMON_URL = "daemon_url"  # a key of the cache
WAKEUP_FIFO = "bell"


def is_enabled(folder: str) -> bool:
    """False after `sidecar off`: launches then run as written."""
    return not os.path.exists(os.path.join(folder, OFF_FILE))


def set_enabled(folder: str, enabled: bool) -> None:
    path = os.path.join(folder, OFF_FILE)
    if enabled:
        with suppress(FileNotFoundError):
            os.unlink(path)
    else:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600))


def open_wakeup_fifo(folder: str) -> int:
    """A descriptor that becomes readable whenever a launch's record changes, so that the daemon need not poll."""
    path = os.path.join(folder, WAKEUP_FIFO)
    if os.path.isfile(path):  # as a backup may restore it
        os.unlink(path)
    with suppress(FileExistsError):
        os.mkfifo(path, 0o600)
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)  # also a writer, or it would read as closed between wake-ups


def wake_daemon(folder: str) -> bool:
    """Never blocks. True if a daemon is listening."""
    try:
        descriptor = os.open(os.path.join(folder, WAKEUP_FIFO), os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return False
    is_fifo = stat.S_ISFIFO(os.fstat(descriptor).st_mode)
    if is_fifo:
        with suppress(OSError):
            os.write(descriptor, b"\n")
    os.close(descriptor)
    return is_fifo
