"""The ways in which a probe ends without figures."""

import time
from collections.abc import Callable
from dataclasses import dataclass


class ProbeError(Exception):
    """The probe cannot run, or went wrong. This is remembered."""


class AllReduceError(ProbeError):
    """An all-reduce hung or gave a wrong result, as happens where P2P is broken."""


class NotNowError(Exception):
    """The probe was cancelled or would be unsafe. That says nothing of the next try."""


@dataclass(frozen=True)
class Limit:
    """When to give up."""

    deadline: float  # on the monotonic clock
    cancelled: Callable[[], bool]

    def left(self) -> float:
        return self.deadline - time.monotonic()

    def check(self, doing: str) -> None:
        if self.cancelled():
            raise NotNowError("the probe was cancelled")
        if self.left() <= 0:
            raise ProbeError(f"the time limit passed while {doing}")
