"""Tells a steady rise from warm-up steps and noise."""

from collections import deque
from itertools import pairwise
from statistics import median

from sidecar.core.units import MIB

SPANS = 6  # a leak lifts the floor from each span to the next; a warm-up is over after a step or two
QUICK_SPAN = 2  # minutes
SLOW_SPAN = 20
QUICK_RISE = 10 * MIB  # the least that counts, per span
SLOW_RISE = 20 * MIB
FADING = 0.6  # the latest rises against the usual one: below this, the growth is levelling off


class Trend:
    """Works on each minute's lowest value, which the peaks of passing requests do not touch."""

    def __init__(self) -> None:
        self.rate: float | None = None  # bytes a minute while the rise is steady
        self.is_level = False  # long enough without a rise to call a leak over
        self._floors: deque[int] = deque(maxlen=SPANS * SLOW_SPAN)
        self._minute: float | None = None
        self._floor = 0

    def add(self, now: float, size: int) -> None:
        if self._minute is None or now - self._minute >= 180:  # the first value, or the first after a gap
            self._floors.clear()
            self._minute, self._floor = now, size
        while now - self._minute >= 60:
            self._floors.append(self._floor)
            self._minute, self._floor = self._minute + 60, size
            self._judge()
        self._floor = min(self._floor, size)

    def _judge(self) -> None:
        floors = list(self._floors)
        quick, slow = _rises(floors, QUICK_SPAN), _rises(floors, SLOW_SPAN)
        if _is_steady(quick, QUICK_RISE, exceptions=1) and not _is_noise(floors[-SPANS * QUICK_SPAN :], median(quick)):
            self.rate = median(quick) / QUICK_SPAN
        elif _is_steady(slow, SLOW_RISE, exceptions=0):
            self.rate = median(slow) / SLOW_SPAN
        else:
            self.rate = None
        self.is_level = bool(quick) and self.rate is None and sum(quick) < QUICK_RISE


def _rises(floors: list[int], span: int) -> list[int]:
    """From each of the last spans to the next. Empty until there are enough of them."""
    first = len(floors) - SPANS * span
    if first < 0:
        return []
    lows = [min(floors[start : start + span]) for start in range(first, len(floors), span)]
    return [later - earlier for earlier, later in pairwise(lows)]


def _is_steady(rises: list[int], least: int, exceptions: int) -> bool:
    if not rises or (usual := median(rises)) < least:
        return False
    unusual = sum(not usual / 3 <= rise <= usual * 3 for rise in rises)
    return unusual <= exceptions and min(rises) > -usual / 2 and sum(rises[-2:]) / 2 >= FADING * usual


def _is_noise(floors: list[int], usual_rise: float) -> bool:
    """Chance can lift a few floors in a row, but then they also fall from one minute to the next."""
    return sum(min(max(earlier - later, 0), usual_rise) for earlier, later in pairwise(floors)) > usual_rise
