"""A serving model's own memory: steady growth, a rank that drifts, and too little left."""

from collections.abc import Iterator
from statistics import median

from sidecar.core.readings import HeldGpu, ProcessId
from sidecar.core.status import Alert
from sidecar.core.units import MIB, size_text
from sidecar.watch.detectors.cures import promise_or_advice
from sidecar.watch.detectors.scene import Patience, Scene, about, key_of, process_text
from sidecar.watch.follower import Follower
from sidecar.watch.frame import size_of
from sidecar.watch.trend import Trend

IMBALANCE = 512 * MIB
IMBALANCE_SECONDS = 20.0

ROOM_TO_WARM_UP = 768 * MIB  # about what vLLM adds under its first real traffic
LEAST_FREE = 384 * MIB
LEAST_FREE_IF_PROVEN = 128 * MIB  # below the spare room that a plan leaves at a known peak
RECOVERY = 64 * MIB  # this much above the limit closes an alert, so that noise cannot reopen it
HEADROOM_SECONDS = 4.0


class Growth:
    """One alert for a launch, about the card that will be full first."""

    def __init__(self) -> None:
        self._trends: dict[tuple[ProcessId, int], Trend] = {}

    def detect(self, scene: Scene) -> Iterator[Alert]:
        before, self._trends = self._trends, {}
        for follower in scene.serving:
            record, frame = follower.record, scene.frame
            held = frame.held_by(record.id)
            trends = {gpu: before.get((record.leader, gpu)) or Trend() for gpu in held}
            for gpu, trend in trends.items():
                trend.add(frame.now, size_of(held[gpu]), frame.gpus[gpu].free)
                self._trends[record.leader, gpu] = trend
            if leaks := [
                (frame.gpus[gpu].free / each.rate, gpu, each.rate) for gpu, each in trends.items() if each.rate
            ]:
                minutes, gpu, rate = min(leaks)
                others = f" It grows on {len(leaks)} GPUs." if len(leaks) > 1 else ""
                yield about(
                    record,
                    "growth",
                    f"memory on GPU{gpu} grows by {rate / MIB:.0f} MiB a minute; {process_text(held[gpu][0])} holds "
                    f"{size_text(held[gpu][0].bytes)}. The {size_text(frame.gpus[gpu].free)} that is free will last "
                    f"about {_duration_text(minutes)}.{others}",
                    "Reload the model before then, or give it a ttl. Steady growth is usually a leak in the engine.",
                    gpu=gpu,
                    pid=held[gpu][0].pid,
                    size=size_of(held[gpu]),
                )
            elif (known := scene.open.get(key_of("growth", record))) and not all(t.is_level for t in trends.values()):
                yield known


def _duration_text(minutes: float) -> str:
    if minutes < 120:
        return f"{max(minutes, 2):.0f} minutes" if minutes >= 1.5 else "a minute"
    return f"{minutes / 60:.0f} hours" if minutes < 48 * 60 else f"{minutes / 1440:.0f} days"


class Imbalance:
    """Compares what each card has gained since the engine was ready, so that an uneven start is no drift."""

    def __init__(self) -> None:
        self._patience = Patience(IMBALANCE_SECONDS)

    def detect(self, scene: Scene) -> Iterator[Alert]:
        return self._patience.lasting((alert for each in scene.serving for alert in self._of(each, scene)), scene)

    def _of(self, follower: Follower, scene: Scene) -> Iterator[Alert]:
        record, gains = follower.record, follower.footprint.gains()
        if len(gains) < 2 or max(gains.values()) - min(gains.values()) < IMBALANCE / 2:
            return
        held = scene.frame.held_by(record.id)
        names = [holders[0].name for holders in held.values()]
        if record.engine == "llama.cpp" or any("_PP" in name or "_DP" in name for name in names):
            return  # stages and replicas do different work, so they warm up unevenly
        for gpu, gain in gains.items():
            lead = int(gain - median(other for index, other in gains.items() if index != gpu))
            limit = IMBALANCE / 2 if key_of("imbalance", record, gpu) in scene.open else IMBALANCE
            if lead >= limit and gain >= limit:
                yield about(
                    record,
                    "imbalance",
                    f"{process_text(held[gpu][0])} on GPU{gpu} has grown by {size_text(lead)} more than the other "
                    "ranks since the model was ready.",
                    "The fullest card runs out first. Reload the model if it goes on. "
                    + promise_or_advice(record, "The next plan allows for it."),
                    part=gpu,
                    gpu=gpu,
                    pid=held[gpu][0].pid,
                    size=lead,
                )


class LowHeadroom:
    """One alert for a launch, about its tightest card."""

    def __init__(self) -> None:
        self._patience = Patience(HEADROOM_SECONDS)

    def detect(self, scene: Scene) -> Iterator[Alert]:
        return self._patience.lasting((alert for each in scene.serving for alert in self._of(each, scene)), scene)

    def _of(self, follower: Follower, scene: Scene) -> Iterator[Alert]:
        record, frame = follower.record, scene.frame
        held = frame.held_by(record.id)
        cards = [frame.gpus[gpu] for gpu in held if frame.gpus[gpu].free < ROOM_TO_WARM_UP + RECOVERY]
        is_open = key_of("low_headroom", record) in scene.open
        thin = [
            card
            for card in cards
            if (is_open or not _is_changing_hands(card))
            and frame.free(card) < _needed(follower, card.index, scene) + (RECOVERY if is_open else 0)
        ]
        if not thin:
            return
        card = min(thin, key=lambda card: card.free)
        own = held[card.index][0]
        others = [holder for holder in card.holders if holder.launch != record.id and holder.pid is not None]
        beside = f", and {process_text(others[0])} {size_text(others[0].bytes)}" if others else ""
        yield about(
            record,
            "low_headroom",
            f"only {size_text(card.free)} is free on GPU{card.index}, so a heavy request may run it out of memory. "
            f"{process_text(own)} holds {size_text(own.bytes)}{beside}.",
            "Move other programs off the card, or reload the model with a lower memory fraction or a smaller batch.",
            gpu=card.index,
            pid=own.pid,
            size=card.free,
        )


def _is_changing_hands(card: HeldGpu) -> bool:
    return any(holder.kind in ("starting", "leaving") for holder in card.holders)


def _needed(follower: Follower, gpu: int, scene: Scene) -> int:
    """How much should be free. An engine's fraction is no cap: one whose peak is not known yet needs room to grow."""
    record, own = follower.record, follower.footprint.own.get(gpu, 0)
    if record.engine not in ("vllm", "sglang"):
        return LEAST_FREE_IF_PROVEN
    peak = follower.precedent.peak(record.setup, gpu)
    if _was_fitted_to_its_peak(follower, gpu) or (peak is not None and abs(peak - own) <= ROOM_TO_WARM_UP):
        return LEAST_FREE_IF_PROVEN if peak is None or own <= peak + LEAST_FREE_IF_PROVEN else LEAST_FREE
    warmed_up = sum(max(each.footprint.gains().get(gpu, 0), 0) for each in scene.serving)
    return max(ROOM_TO_WARM_UP - warmed_up, LEAST_FREE)


def _was_fitted_to_its_peak(follower: Follower, gpu: int) -> bool:
    plan = follower.record.plan
    if not plan or not plan.wanted_room or plan.wanted_room.source == "estimated" or plan.mode == "observe":
        return False
    return all(each.room >= plan.wanted_room.bytes - LEAST_FREE_IF_PROVEN for each in plan.gpus if each.index == gpu)
