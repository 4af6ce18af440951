"""Clocks. Durations use uptime; the wall clock is only for showing dates."""

import os
import time
from functools import cache

BOOT_VARIABLE = "SIDECAR_BOOT_ID"


def uptime() -> float:
    """Seconds since boot, comparable between processes of one boot."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


@cache
def boot_id() -> str:
    """Changes at each boot, after which PIDs and uptimes on record mean nothing.

    In nspawn or LXC, a sandboxed unit reads the outer host's ID from /proc. So the units pass on systemd's own.
    """
    if len(given := os.environ.get(BOOT_VARIABLE, "")) == 32:
        return "-".join((given[:8], given[8:12], given[12:16], given[16:20], given[20:]))
    try:
        with open("/proc/sys/kernel/random/boot_id", "rb") as file:
            return file.read().decode().strip()
    except OSError:
        return ""


def date_text(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(timestamp))
