"""Builds the `core.status` records of cards and models from the trackers."""

from collections.abc import Mapping

from msgspec import structs

from sidecar.core.launches import EngineName
from sidecar.core.readings import SMALLEST_IDLE, HeldGpu, Holder, size_of
from sidecar.core.records import FAILURES, LaunchRecord
from sidecar.core.status import GpuStatus, ModelState, ModelStatus, Share, ShareKind
from sidecar.engines.registry import find_engine_among, title_of
from sidecar.occupancy.holders import STATE_OF_PHASE
from sidecar.swap.config import Entry
from sidecar.swap.wrapping import unwrap
from sidecar.watch.frame import Frame
from sidecar.watch.tracker import LaunchTracker

_ORDER: tuple[ShareKind, ...] = ("weights", "kv", "overhead", "model", "stray", "orphan", "outsider", "idle", "free")
_OF_SWAP: dict[str, ModelState] = {"starting": "starting", "ready": "ready", "stopping": "stopping"}
_PRECEDENCE = ("ready", "starting", "waiting", "asleep", "orphaned", "stopping")  # when a model has two launches


def gpu_statuses(frame: Frame, trackers: Mapping[int, LaunchTracker]) -> list[GpuStatus]:
    idle = _idle(frame, trackers)
    return [
        GpuStatus(**structs.asdict(gpu), shares=_shares(gpu, trackers, idle.get(gpu.index)))
        for gpu in frame.snapshot.gpus
    ]


def _shares(gpu: HeldGpu, trackers: Mapping[int, LaunchTracker], idle: Share | None) -> list[Share]:
    launches: dict[int, list[Holder]] = {}
    outsiders: dict[str, int] = {}
    for holder in gpu.holders:
        if holder.launch is not None and holder.launch in trackers:
            launches.setdefault(holder.launch, []).append(holder)
        else:
            outsiders[holder.name] = outsiders.get(holder.name, 0) + (holder.bytes or 0)
    shares = [share for launch, held in launches.items() for share in _parts(trackers[launch], gpu.index, held)]
    shares += [Share(kind="outsider", name=name, bytes=size) for name, size in outsiders.items()]
    shares += [idle] if idle else []
    shares.sort(key=lambda share: _ORDER.index(share.kind))
    left = gpu.total
    for share in shares:  # NVML's process list can add up to more than the card has
        share.bytes = min(share.bytes, left)
        left -= share.bytes
    return [share for share in (*shares, Share(kind="free", bytes=left)) if share.bytes > 0]


def _parts(tracker: LaunchTracker, gpu: int, holders: list[Holder]) -> list[Share]:
    seen, size = tracker.record.seen, size_of(holders)
    parts: dict[ShareKind, int]
    if holders[0].kind == "orphan":
        parts = {"orphan": size}
    else:
        stray = sum(each.bytes for each in tracker.footprint.strays.present.values() if each.gpu == gpu)
        own = max(size - stray, 0)
        if seen.weights is None or holders[0].kind not in ("model", "starting"):
            parts = {"model": own}
        else:
            ranks = max(tracker.footprint.ranks_on(gpu, holders), 1)
            weights = min(seen.weights * ranks, own)
            kv = min(max(seen.kv_bytes or 0, 0) * ranks, own - weights)
            rest: ShareKind = "overhead" if kv or seen.ready_after is None else "model"
            parts = {"weights": weights, "kv": kv, rest: own - weights - kv}
        parts["stray"] = stray
    return [Share(kind=kind, name=tracker.record.model, bytes=part) for kind, part in parts.items()]


def _idle(frame: Frame, trackers: Mapping[int, LaunchTracker]) -> dict[int, Share]:
    """All ranks get one size, so what a card has free beyond the model's tightest card is of no use to that model.

    What a rank has gained since the start did not set that size, so it makes no card the tightest.
    """
    idle: dict[int, Share] = {}
    for launch, tracker in trackers.items():
        record = tracker.record
        if frame.phases.get(launch) != "serving" or not tracker.engine.value_flag:
            continue
        cards = [gpu for gpu, own in tracker.footprint.own.items() if own and gpu in frame.gpus]
        gains = tracker.footprint.gains()
        free = {gpu: frame.gpus[gpu].free + gains.get(gpu, 0) for gpu in cards}
        tightest = min(free.values(), default=0)
        for gpu, size in free.items():
            if size - tightest >= SMALLEST_IDLE:
                idle.setdefault(gpu, Share(kind="idle", name=record.model, bytes=size - tightest))
    return idle


def model_status(
    latest: LaunchRecord | None,
    trackers: list[LaunchTracker],
    frame: Frame | None,
    swap_state: str | None,
    engine: EngineName,
) -> ModelStatus:
    """`trackers` are those of this model."""
    live: dict[ModelState, LaunchRecord] = {}
    for tracker in trackers:
        record = tracker.record
        phase = frame.phases.get(record.id, "waiting") if frame and record.seen.ended is None else "gone"
        if phase in STATE_OF_PHASE:
            live[STATE_OF_PHASE[phase]] = record
    has_failed = latest is not None and latest.seen.outcome in FAILURES
    state: ModelState = "failed" if has_failed else _OF_SWAP.get(swap_state or "", "stopped")
    if live and not (has_failed and live.keys() == {"stopping"}):
        state = min(live, key=_PRECEDENCE.index)
    running = live.get(state) if state in ("ready", "starting", "asleep") else None
    engine = latest.engine if latest and latest.engine != "unknown" else engine
    return ModelStatus(
        state=state,
        engine=engine,
        engine_title=title_of(engine),
        kv_tokens=running.seen.kv_tokens if running else None,
        launch=copy_of(latest) if latest and trackers else latest,
    )


def copy_of(record: LaunchRecord) -> LaunchRecord:
    """A copy that later steps do not change, for another thread to read."""
    seen = record.seen
    gpus = [structs.replace(gpu) for gpu in seen.gpus]
    return structs.replace(
        record, seen=structs.replace(seen, gpus=gpus, phases=dict(seen.phases), holders=dict(seen.holders))
    )


def engine_of(entry: Entry) -> EngineName:
    """Guessed from the command, for a model that has not been launched yet."""
    found = find_engine_among(unwrap(entry.argv).argv)
    return found[0] if found else "unknown"
