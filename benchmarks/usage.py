"""What processes use of the host."""

import ctypes
import os
import re
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from sidecar.core.units import KIB, MIB
from sidecar.state.database import FILE_NAME
from sidecar.watch.processes import System

MOST_GROWTH = 1.1
SPARE_FILES = 4  # a poll or a query may be under way
BOUNDED = f"bounded: in the second half under {MOST_GROWTH - 1:.0%} more bytes, and at most {SPARE_FILES} more files"

_MAPPING = r"(?ms)^\w+-\w+ \S+ (\w+) (\S+ \d+).*?^Rss: +(\d+).*?^Anonymous: +(\d+)"


def with_children(pid: int) -> list[int]:
    return [pid, *(child.id.pid for child in System().children(pid))]


def cpu_seconds(pids: Iterable[int]) -> float:
    """By the kernel's own clocks: the ticks in /proc are too coarse for an idle process."""
    total, clock = 0.0, ctypes.c_int()
    for pid in pids:
        if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
            raise ProcessLookupError(f"process {pid} ended while it was measured")
        total += time.clock_gettime(clock.value)
    return total


def memory(pids: Iterable[int], kind: str = "Rss") -> int:
    """`Rss` counts a page that they share once for each; `Pss` divides it among all its users."""
    lines = (line for pid in pids for line in Path(f"/proc/{pid}/smaps").read_text().splitlines())
    return sum(int(line.split()[1]) * KIB for line in lines if line.startswith(f"{kind}:"))


def memory_once(pids: Iterable[int]) -> int:
    """RSS, with each part of a file that several of them map counted for the one that holds most of it."""
    anonymous, files = 0, Counter[tuple[str, str]]()
    for pid in pids:
        for offset, file, rss, own in re.findall(_MAPPING, Path(f"/proc/{pid}/smaps").read_text()):
            anonymous += int(own)
            files[file, offset] = max(files[file, offset], int(rss) - int(own))
    return (anonymous + files.total()) * KIB


class Holdings(NamedTuple):
    memory: int
    files: int
    database: int


def holdings(pids: Sequence[int], state: Path) -> Holdings:
    files = sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids)
    return Holdings(memory(pids), files, sum(file.stat().st_size for file in state.glob(f"{FILE_NAME}*")))


def is_bounded(middle: Holdings, end: Holdings) -> bool:
    return (
        end.memory < middle.memory * MOST_GROWTH
        and end.database < middle.database * MOST_GROWTH
        and end.files <= middle.files + SPARE_FILES
    )


def course_text(course: Sequence[Holdings]) -> str:
    memories = ", ".join(f"{each.memory / MIB:.1f}" for each in course)
    databases = ", ".join(f"{each.database / MIB:.1f}" for each in course)
    return f"RSS {memories} MiB; open files {', '.join(str(each.files) for each in course)}; database {databases} MiB"
