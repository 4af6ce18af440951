"""Earlier results, by everything that they depend on. On the hot path."""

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

_Result = TypeVar("_Result", ProbeResult, Tuning)


def cached_probe(launch: Launch, snapshot: Snapshot, store: Store) -> ProbeResult | None:
    """None if it is missing or stale. A recent failure is a result too."""
    result = _cached(ProbeResult, launch, snapshot, store)
    if result and result.error and abs(time.time() - result.time) > RETRY_SECONDS:
        return None
    return result


def cached_tuning(launch: Launch, snapshot: Snapshot, store: Store) -> Tuning | None:
    return _cached(Tuning, launch, snapshot, store)


def remember(result: ProbeResult | Tuning, launch: Launch, snapshot: Snapshot, store: Store) -> None:
    """A failure never replaces figures that still apply. Where the state cannot be written, nothing is kept."""
    if isinstance(result, ProbeResult) and result.error:
        known = cached_probe(launch, snapshot, store)
        if known and not known.error:
            return
    unless_broken(lambda: store.remember(_key(type(result), launch, snapshot), result))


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
