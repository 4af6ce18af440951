"""What requests read: the latest status and the daemon's counters. Reading it never waits for anything."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from msgspec import Raw, json, structs

from sidecar import __version__
from sidecar.core.clock import uptime
from sidecar.core.status import Status

SHORTEST_STALL = 10.0  # seconds; NVML can take several to start on a host with many cards
MISSED_SAMPLES_IN_A_STALL = 3


@dataclass
class Counters:
    samples: int = 0
    sampler_restarts: int = 0
    alerts: Counter[str] = field(default_factory=Counter)  # opened, by kind
    webhook: Counter[str] = field(default_factory=Counter)  # by result


class StatusCache:
    def __init__(self) -> None:
        self.counters = Counters()
        self.sample_interval = 0.0
        self.closed = False
        self._status = Status(version=__version__, time=time.time())
        self._began = uptime()
        self._sampled: float | None = None
        self._encoded: dict[str, Any] | None = None
        self._changed = asyncio.Event()

    def publish(self, status: Status, sampled: float | None) -> None:
        """`sampled` is the uptime of the reading that the status shows. Nobody may change the status afterwards."""
        self._status, self._sampled, self._encoded = status, sampled, None
        self._wake_readers()

    def close(self) -> None:
        self.closed = True
        self._wake_readers()

    def next_change(self) -> asyncio.Event:
        return self._changed

    def status(self, **replaced: Any) -> Status:
        """The latest status, with its age as of now."""
        age = uptime() - (self._began if self._sampled is None else self._sampled)
        return structs.replace(
            self._status,
            time=time.time(),
            sample_age=None if self._sampled is None else round(age, 3),
            stale=age > max(SHORTEST_STALL, MISSED_SAMPLES_IN_A_STALL * self.sample_interval),
            **replaced,
        )

    def status_json(self) -> bytes:
        """The large parts are encoded once after each change, and only if someone asks."""
        if self._encoded is None:
            self._encoded = {part: Raw(json.encode(getattr(self._status, part))) for part in ("gpus", "models")}
        return json.encode(self.status(**self._encoded))

    def _wake_readers(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
