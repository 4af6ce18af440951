"""Earlier probe results, keyed by everything that they depend on. `exec` imports this."""

import os
import time
from contextlib import suppress
from typing import TypeVar

from msgspec import json

from sidecar.core.launches import Launch
from sidecar.core.probes import ProbeResult, Tuning
from sidecar.core.readings import Snapshot
from sidecar.core.text import storable
from sidecar.probe.layout import image_of, layout_of, obstacle_to_probing
from sidecar.state.store import Store, unless_broken

RETRY_SECONDS = 3600.0  # a probe that hangs then delays at most one launch an hour

_AHEAD = ":ahead"
_Result = TypeVar("_Result", ProbeResult, Tuning)


def cached_probe(launch: Launch, snapshot: Snapshot, store: Store) -> ProbeResult | None:
    """None if it is missing or stale. A recent failure is a result too."""
    result = _cached(ProbeResult, launch, snapshot, store)
    return None if result and result.error and not _is_recent(result) else result


def failed_ahead(launch: Launch, snapshot: Snapshot, store: Store) -> bool:
    """Whether a probe ahead of this launch has failed recently."""
    result = unless_broken(lambda: store.cached(_key(ProbeResult, launch, snapshot) + _AHEAD, ProbeResult))
    return result is not None and _is_recent(result)


def cached_tuning(launch: Launch, snapshot: Snapshot, store: Store) -> Tuning | None:
    return _cached(Tuning, launch, snapshot, store)


def remember(
    result: ProbeResult | Tuning, launch: Launch, snapshot: Snapshot, store: Store, *, ahead: bool = False
) -> None:
    """A failure never replaces figures that still apply. Where the state cannot be written, nothing is kept.

    A failure `ahead` is kept where no launch sees it: the daemon's sandbox may bar what the wrapper is allowed.
    """
    key = _key(type(result), launch, snapshot)
    if isinstance(result, ProbeResult) and result.error:
        key += _AHEAD if ahead else ""
        known = cached_probe(launch, snapshot, store)
        if known and not known.error:
            return
    unless_broken(lambda: store.remember(key, result))


def _is_recent(result: ProbeResult) -> bool:
    return abs(time.time() - result.time) <= RETRY_SECONDS


def _cached(kind: type[_Result], launch: Launch, snapshot: Snapshot, store: Store) -> _Result | None:
    if obstacle_to_probing(launch, snapshot):
        return None
    return unless_broken(lambda: store.cached(_key(kind, launch, snapshot), kind))


def _key(kind: type, launch: Launch, snapshot: Snapshot) -> str:
    layout = layout_of(launch, snapshot)
    parts = [snapshot.driver, *layout.gpus, *layout.uuids, layout.communicators]
    parts += [f"{name}={value}" for name, value in layout.settings.items()]
    if layout.container:
        parts += [image_of(layout.container), *layout.container.gpu_options]
    if layout.communicators:
        parts += [layout.nccl_library, launch.installation.nccl if launch.installation else None]
        if not layout.container and os.path.isabs(layout.nccl_library):
            with suppress(OSError, ValueError):
                file = os.stat(layout.nccl_library)
                parts += [file.st_size, file.st_mtime_ns]
    return f"probe:{kind.__name__}:{json.encode([storable(str(part)) for part in parts]).decode()}"
