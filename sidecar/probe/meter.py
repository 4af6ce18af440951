"""How much of its card each rank of a probe takes, from NVML's readings."""

import time
from contextlib import suppress
from typing import NamedTuple

from sidecar.core.probes import PROBE_NAME
from sidecar.core.readings import GpuReading, Reading
from sidecar.core.units import MIB
from sidecar.host.isolated import NvmlChild, ReadingRequest
from sidecar.host.processes import innermost_pid
from sidecar.probe.layout import Layout
from sidecar.probe.safety import ProbeError, TimeLimit

NVML_SECONDS = 10.0
RETURN_SECONDS = 5.0
RETURN_POLL_SECONDS = 0.01
NOISE = 32 * MIB  # far below any context
# A context costs its card a little more than the process list shows (8 MiB on an H100). More is someone else's.
MOST_UNLISTED = 64 * MIB


class Usage(NamedTuple):
    own: int
    elsewhere: dict[int, int]


class Meter:
    """Starts NVML at once, so that it is ready when the ranks are. `close` must follow."""

    def __init__(self, layout: Layout, limit: TimeLimit) -> None:
        self._layout, self._limit = layout, limit
        self._baseline: Reading | None = None
        self._pids: list[int] = []
        self._broken = False
        self._nvml = NvmlChild()
        self._nvml.send(ReadingRequest())
        self._warming = True

    def begin(self, pids: list[int]) -> Reading:
        """Takes the baseline reading. `pids` are the ranks' own, so those inside a container."""
        self._pids = pids
        self._baseline = self._read()
        return self._baseline

    def usage(self) -> list[Usage]:
        assert self._baseline
        return usage_by_rank(self._layout.gpus, self._pids, self._baseline, self._read())

    def close(self) -> None:
        """Call it after the ranks have ended. It waits for their memory, which the driver frees a moment later."""
        try:
            deadline = time.monotonic() + RETURN_SECONDS
            with suppress(ProbeError):
                while not self._broken and not self._memory_is_back() and time.monotonic() < deadline:
                    time.sleep(RETURN_POLL_SECONDS)
        finally:
            self._nvml.close()

    def _memory_is_back(self) -> bool:
        if not self._baseline:
            return True
        now = self._read()
        return all(_lost(index, self._baseline, now) < NOISE for index in self._layout.gpus)

    def _read(self) -> Reading:
        self._broken = True  # until the whole answer has been read
        timeout = min(NVML_SECONDS, max(1.0, self._limit.left()))
        try:
            if self._warming:
                self._warming = False
                self._nvml.receive(Reading, timeout)
            self._nvml.send(ReadingRequest())
            reading = self._nvml.receive(Reading, timeout)
        except OSError as error:
            raise ProbeError(str(error)) from error
        if reading.error:
            raise ProbeError(f"the GPUs cannot be read: {reading.error}")
        for index, uuid in zip(self._layout.gpus, self._layout.uuids, strict=True):
            card = _card(index, reading)
            if card.error or card.uuid != uuid:
                raise ProbeError(f"GPU{index} cannot be read: {card.error or 'it is another card now'}")
        self._broken = False
        return reading


def usage_by_rank(gpus: list[int], pids: list[int], baseline: Reading, now: Reading) -> list[Usage]:
    """By process where NVML lists each rank of a card; otherwise they share the card's change equally."""
    rank_of = {pid: pids.index(inner) for pid in _probe_processes(now) if (inner := innermost_pid(pid)) in pids}
    listed: list[dict[int, int]] = [{} for _ in gpus]
    for card in now.gpus:
        for use in card.uses:
            if use.pid in rank_of and use.bytes:
                listed[rank_of[use.pid]][card.index] = use.bytes
    usages = []
    for gpu, sizes in zip(gpus, listed, strict=True):
        sharers = [other for card, other in zip(gpus, listed, strict=True) if card == gpu]
        lost = _lost(gpu, baseline, now)
        if all(gpu in other for other in sharers):
            unlisted = (lost - sum(other.get(gpu, 0) for other in listed)) // len(sharers)
            own = sizes[gpu] + (unlisted if 0 < unlisted <= MOST_UNLISTED else 0)
            usages.append(Usage(own, {index: size for index, size in sizes.items() if index != gpu}))
            continue
        if lost < NOISE:  # a sandbox may list all its processes as one, which makes the ranks look like a neighbour
            lost = _fall_in_free(gpu, baseline, now)
        if lost <= 0:
            raise ProbeError(f"NVML shows no memory for the probe on GPU{gpu}")
        usages.append(Usage(lost // len(sharers), {}))
    return usages


def _probe_processes(*readings: Reading) -> set[int]:
    return {pid for reading in readings for pid, process in reading.processes.items() if process.name == PROBE_NAME}


def _card(index: int, reading: Reading) -> GpuReading:
    for card in reading.gpus:
        if card.index == index:
            return card
    raise ProbeError(f"GPU{index} is not on this host")


def _fall_in_free(index: int, baseline: Reading, now: Reading) -> int:
    return _card(index, baseline).free - _card(index, now).free


def _lost(index: int, baseline: Reading, now: Reading) -> int:
    """How much less is free on the card, apart from what other processes are seen to have taken or given back."""
    before, after = _card(index, baseline).uses, _card(index, now).uses
    others = {*(use.pid for use in before), *now.processes} - _probe_processes(baseline, now)
    held = [sum(use.bytes or 0 for use in uses if use.pid in others) for uses in (before, after)]
    return _fall_in_free(index, baseline, now) - (held[1] - held[0])
