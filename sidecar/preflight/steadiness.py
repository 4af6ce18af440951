"""Whether others have stopped letting go. Memory that is freed during the engine's profiling aborts its start."""

from collections.abc import Mapping

from sidecar.core.units import MIB

NOTICEABLE = 64 * MIB
WORTH_WATCHING = 4 * NOTICEABLE
FIRST_LOOK = 0.25
AFTER_CHANGE = 1.5
LONGEST = 15.0  # a training job never holds still

Held = Mapping[int, int]  # by GPU, what may yet be let go


class Steadiness:
    def __init__(self, held: Held, now: float, *, is_profiled: bool) -> None:
        self._last = self._high = self._first = held
        self._steady_at = now + (FIRST_LOOK if is_profiled else 0)
        self._leftover_until = now
        self._give_up_at = now + LONGEST

    def after_a_wait(self, now: float) -> None:
        """The last of a leaver's memory may show as nobody's, and still be falling."""
        self._leftover_until, self._give_up_at = now + AFTER_CHANGE, now + LONGEST

    def is_steady(self, held: Held, now: float) -> bool:
        if any(size < self._high.get(gpu, 0) - NOTICEABLE for gpu, size in held.items()):
            self._high, self._steady_at = held, now + AFTER_CHANGE
        else:
            # A rise counts once it is seen twice: a process that ends during a reading shows as nobody's memory.
            confirmed = {gpu: min(size, self._last.get(gpu, 0)) for gpu, size in held.items()}
            self._high = {gpu: max(size, self._high.get(gpu, 0)) for gpu, size in confirmed.items()}
        self._last = held
        if max(held.values(), default=0) <= WORTH_WATCHING or now >= self._give_up_at:
            return True
        has_leftover = any(size > self._first.get(gpu, 0) + WORTH_WATCHING for gpu, size in held.items())
        return now >= self._steady_at and not (has_leftover and now < self._leftover_until)
