"""Clocks. Durations use uptime; the wall clock is only for showing dates."""

import time
from functools import cache


def uptime() -> float:
    """Seconds since boot, comparable between processes of one boot."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


@cache
def boot_id() -> str:
    """Changes at each boot, after which PIDs and uptimes on record mean nothing."""
    try:
        with open("/proc/sys/kernel/random/boot_id", "rb") as file:
            return file.read().decode().strip()
    except OSError:
        return ""


def date_text(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(timestamp))
