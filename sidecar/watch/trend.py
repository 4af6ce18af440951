"""Tells a steady rise from warm-up steps and noise."""

from collections import deque
from itertools import pairwise
from statistics import median

from sidecar.core.units import GIB, MIB

SPANS = 6  # a leak lifts the floor from each span to the next; a warm-up is over after a step or two
QUICK_SPAN = 2  # minutes
SLOW_SPAN = 20
QUICK_RISE = 10 * MIB  # the least that counts, per span
SLOW_RISE = 20 * MIB
FADING = 0.6  # the latest rises against the usual one: below this, the growth is levelling off

# A leak that will fill the card before the quick spans could show it is judged on shorter ones. The shorter they are,
# the more it must have taken: for a minute or two, only more than any gradual warm-up counts.
TICK_SECONDS = 10
URGENT_SPANS = ((1, GIB), (2, GIB), (3, GIB), (4, 128 * MIB))  # ticks, and the least rise over all spans
URGENT_MINUTES = SPANS * QUICK_SPAN
URGENT_FADING = 0.8


class _Floors:
    """Each period's lowest value, which the peaks of passing requests do not touch."""

    def __init__(self, seconds: int, kept: int) -> None:
        self.values: deque[int] = deque(maxlen=kept)
        self._seconds = seconds
        self._began: float | None = None
        self._floor = 0

    def add(self, now: float, size: int) -> bool:
        """True if the values have changed."""
        is_due = self._began is None or now - self._began >= self._seconds
        if self._began is None or now - self._began >= 3 * self._seconds:  # the first value, or the first after a gap
            self.values.clear()
            self._began, self._floor = now, size
        while now - self._began >= self._seconds:
            self.values.append(self._floor)
            self._began, self._floor = self._began + self._seconds, size
        self._floor = min(self._floor, size)
        return is_due


class Trend:
    def __init__(self) -> None:
        self._minutes = _Floors(60, SPANS * SLOW_SPAN)
        self._ticks = _Floors(TICK_SECONDS, SPANS * URGENT_SPANS[-1][0])
        self._usual_rate: float | None = None
        self._urgent_rate: float | None = None
        self._is_flat = self._was_just_urgent = False
        self._urgent_at = float("-inf")

    @property
    def rate(self) -> float | None:
        """Bytes a minute while the rise is steady."""
        return self._urgent_rate or self._usual_rate

    @property
    def is_level(self) -> bool:
        """Long enough without a rise to call a leak over."""
        return self._is_flat and not self._was_just_urgent

    def add(self, now: float, size: int, free: int) -> None:
        if self._minutes.add(now, size):
            self._judge_minutes()
        if self._ticks.add(now, size):
            self._urgent_rate = _urgent_rate(list(self._ticks.values), free)
            self._urgent_at = now if self._urgent_rate else self._urgent_at
            self._was_just_urgent = now - self._urgent_at < URGENT_MINUTES * 60

    def _judge_minutes(self) -> None:
        floors = list(self._minutes.values)
        quick, slow = _rises(floors, QUICK_SPAN), _rises(floors, SLOW_SPAN)
        if _is_steady(quick, QUICK_RISE, exceptions=1) and not _is_noise(floors[-SPANS * QUICK_SPAN :], median(quick)):
            self._usual_rate = median(quick) / QUICK_SPAN
        elif _is_steady(slow, SLOW_RISE, exceptions=0):
            self._usual_rate = median(slow) / SLOW_SPAN
        else:
            self._usual_rate = None
        self._is_flat = bool(quick) and self._usual_rate is None and sum(quick) < QUICK_RISE


def _urgent_rate(floors: list[int], free: int) -> float | None:
    for span, least in URGENT_SPANS:
        rises = _rises(floors, span)
        keeps_its_pace = sum(rises[-2:]) >= URGENT_FADING * sum(rises[1:3])  # the first rise may be a partial one
        if keeps_its_pace and _is_steady(rises, least // (SPANS - 1), exceptions=0):
            rate = median(rises) * 60 / (span * TICK_SECONDS)
            if free < rate * URGENT_MINUTES and not _is_noise(floors[-SPANS * span :], median(rises)):
                return rate
    return None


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
