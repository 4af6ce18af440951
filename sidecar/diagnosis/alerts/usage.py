"""Alerts about a serving model's own memory: steady growth, uneven ranks, too little free, and a spill to the CPU."""

from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from statistics import median

from sidecar.core.plans import GpuPlan, Plan
from sidecar.core.readings import HeldGpu, ProcessId, size_of
from sidecar.core.records import LaunchRecord
from sidecar.core.status import Alert
from sidecar.core.units import GIB, MIB, size_text
from sidecar.diagnosis.alerts.detector import DetectorInput, key_of, launch_alert, process_text
from sidecar.engines.roles import is_stage_or_replica
from sidecar.planner.explain import holders_text
from sidecar.watch.tracker import LaunchTracker

SPANS = 6  # a leak raises the minimum in each of these spans; a warm-up raises it only once or twice
QUICK_SPAN = 2  # minutes
SLOW_SPAN = 20
QUICK_RISE = 10 * MIB  # the least that counts, per span
SLOW_RISE = 20 * MIB
FADING = 0.6  # growth is levelling off when the latest rises are below this share of the median rise

# A leak that would fill the card before the quick spans show it is judged on shorter spans. The shortest need a rise
# larger than any gradual warm-up.
TICK_SECONDS = 10
URGENT_SPANS = ((1, GIB), (2, GIB), (3, GIB), (4, 128 * MIB))  # ticks, and the least rise over all spans
URGENT_MINUTES = SPANS * QUICK_SPAN
URGENT_FADING = 0.8
PAUSE_TICKS = 2

IMBALANCE = 512 * MIB

ROOM_TO_WARM_UP = 768 * MIB  # about what vLLM adds under its first real traffic
LEAST_FREE = 384 * MIB
LEAST_FREE_IF_PROVEN = 128 * MIB  # less than the headroom that a plan leaves above a known peak
RECOVERY = 64 * MIB  # this much above the limit closes an alert, so that noise cannot reopen it

LEAST_MISSING = 128 * MIB
LEAST_SHARE_MISSING = 0.1
FULL_BELOW = 2 * GIB  # an engine that spills fills its cards to within its margin and a layer


class _Minima:
    """Each period's lowest value. Unlike the mean, it ignores the peaks of single requests."""

    def __init__(self, seconds: int, kept: int) -> None:
        self.values: deque[int] = deque(maxlen=kept)
        self._seconds = seconds
        self._began: float | None = None
        self._minimum = 0

    def add(self, now: float, size: int) -> bool:
        """True if the values have changed."""
        is_due = self._began is None or now - self._began >= self._seconds
        if self._began is None or now - self._began >= 3 * self._seconds:  # the first value, or the first after a gap
            self.values.clear()
            self._began, self._minimum = now, size
        while now - self._began >= self._seconds:
            self.values.append(self._minimum)
            self._began, self._minimum = self._began + self._seconds, size
        self._minimum = min(self._minimum, size)
        return is_due


class Trend:
    def __init__(self) -> None:
        self._minutes = _Minima(60, SPANS * SLOW_SPAN)
        self._ticks = _Minima(TICK_SECONDS, SPANS * URGENT_SPANS[-1][0])
        self._usual_rate: float | None = None
        self._urgent_rate: float | None = None
        self._is_flat = self._was_just_urgent = False
        self._urgent_at = float("-inf")

    @property
    def rate(self) -> float | None:
        """Bytes a minute while the rise is steady."""
        return self._urgent_rate or self._usual_rate

    @property
    def is_known(self) -> bool:
        """False for a while after the daemon has started."""
        return len(self._ticks.values) > PAUSE_TICKS

    @property
    def has_paused(self) -> bool:
        ticks = self._ticks.values
        return self.is_known and ticks[-1] - ticks[-1 - PAUSE_TICKS] < QUICK_RISE / 2

    @property
    def is_level(self) -> bool:
        """True once memory has been flat for long enough to close the alert."""
        return self._is_flat and not self._was_just_urgent

    def add(self, now: float, size: int, free: int) -> None:
        if self._minutes.add(now, size):
            self._judge_minutes()
        if self._ticks.add(now, size):
            self._urgent_rate = _urgent_rate(list(self._ticks.values), free)
            self._urgent_at = now if self._urgent_rate else self._urgent_at
            self._was_just_urgent = now - self._urgent_at < URGENT_MINUTES * 60

    def _judge_minutes(self) -> None:
        minima = list(self._minutes.values)
        quick, slow = _rises(minima, QUICK_SPAN), _rises(minima, SLOW_SPAN)
        if _is_steady(quick, QUICK_RISE, exceptions=1) and not _is_noise(minima[-SPANS * QUICK_SPAN :], median(quick)):
            self._usual_rate = median(quick) / QUICK_SPAN
        elif _is_steady(slow, SLOW_RISE, exceptions=0):
            self._usual_rate = median(slow) / SLOW_SPAN
        else:
            self._usual_rate = None
        self._is_flat = bool(quick) and self._usual_rate is None and sum(quick) < QUICK_RISE


def _urgent_rate(minima: list[int], free: int) -> float | None:
    for span, least in URGENT_SPANS:
        rises = _rises(minima, span)
        keeps_its_pace = sum(rises[-2:]) >= URGENT_FADING * sum(rises[1:3])  # the first rise may be a partial one
        if keeps_its_pace and _is_steady(rises, least // (SPANS - 1), exceptions=0):
            rate = median(rises) * 60 / (span * TICK_SECONDS)
            if free < rate * URGENT_MINUTES and not _is_noise(minima[-SPANS * span :], median(rises)):
                return rate
    return None


def _rises(minima: list[int], span: int) -> list[int]:
    """From each of the last spans to the next. Empty until there are enough of them."""
    first = len(minima) - SPANS * span
    if first < 0:
        return []
    lows = [min(minima[start : start + span]) for start in range(first, len(minima), span)]
    return [later - earlier for earlier, later in pairwise(lows)]


def _is_steady(rises: list[int], least: int, exceptions: int) -> bool:
    if not rises or (usual := median(rises)) < least:
        return False
    unusual = sum(not usual / 3 <= rise <= usual * 3 for rise in rises)
    return unusual <= exceptions and min(rises) > -usual / 2 and sum(rises[-2:]) / 2 >= FADING * usual


def _is_noise(minima: list[int], usual_rise: float) -> bool:
    """Noise can raise a few minima in a row, but unlike a leak it also makes some fall."""
    return sum(min(max(earlier - later, 0), usual_rise) for earlier, later in pairwise(minima)) > usual_rise


class Growth:
    """One alert for a launch, about the card that will be full first."""

    def __init__(self) -> None:
        self._trends: dict[tuple[ProcessId, int], Trend] = {}

    def __call__(self, inputs: DetectorInput) -> Iterator[Alert]:
        before, self._trends = self._trends, {}
        for tracker in inputs.serving:
            record, frame = tracker.record, inputs.frame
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
                yield launch_alert(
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
            elif (known := inputs.open.get(key_of("growth", record))) and not all(t.is_level for t in trends.values()):
                yield _after_growth(record, known, trends, inputs)


def _after_growth(record: LaunchRecord, known: Alert, trends: dict[int, Trend], inputs: DetectorInput) -> Alert:
    """The alert stays open for a while, since a leak may pause, but its forecast no longer holds."""
    gpu = known.gpu
    if gpu is None or gpu not in trends or not trends[gpu].is_known:
        return known
    held = inputs.frame.held_by(record.id)[gpu]
    since = "has levelled off" if trends[gpu].has_paused else "now grows unevenly"
    return launch_alert(
        record,
        "growth",
        f"memory on GPU{gpu} grew steadily, and {since}; {process_text(held[0])} holds {size_text(held[0].bytes)}, and "
        f"{size_text(inputs.frame.gpus[gpu].free)} is free.",
        "Reload the model if the growth returns, or to get the memory back.",
        gpu=gpu,
        pid=held[0].pid,
        size=size_of(held),
    )


def _duration_text(minutes: float) -> str:
    if minutes < 120:
        return f"{max(minutes, 2):.0f} minutes" if minutes >= 1.5 else "a minute"
    return f"{minutes / 60:.0f} hours" if minutes < 48 * 60 else f"{minutes / 1440:.0f} days"


def imbalances(inputs: DetectorInput) -> Iterator[Alert]:
    """Compares what each card has gained since the engine was ready, so that an uneven start raises nothing."""
    for tracker in inputs.serving:
        record, gains = tracker.record, tracker.footprint.gains()
        if len(gains) < 2 or max(gains.values()) - min(gains.values()) < IMBALANCE / 2:
            continue
        held = inputs.frame.held_by(record.id)
        names = [holders[0].name for holders in held.values()]
        if tracker.engine.single_process or any(map(is_stage_or_replica, names)):
            continue  # stages and replicas do different work, so they warm up unevenly
        for gpu, gain in gains.items():
            lead = int(gain - median(other for index, other in gains.items() if index != gpu))
            limit = IMBALANCE / 2 if key_of("imbalance", record, gpu) in inputs.open else IMBALANCE
            if lead >= limit and gain >= limit:
                yield launch_alert(
                    record,
                    "imbalance",
                    f"{process_text(held[gpu][0])} on GPU{gpu} has grown by {size_text(lead)} more than the other "
                    "ranks since the model was ready.",
                    "The fullest card runs out first. Reload the model if it goes on.",
                    part=gpu,
                    gpu=gpu,
                    pid=held[gpu][0].pid,
                    size=lead,
                )


def low_headroom(inputs: DetectorInput) -> Iterator[Alert]:
    """One alert for a launch, about its tightest card."""
    for tracker in inputs.serving:
        record, frame = tracker.record, inputs.frame
        held = frame.held_by(record.id)
        cards = [frame.gpus[gpu] for gpu in held if frame.gpus[gpu].free < ROOM_TO_WARM_UP + RECOVERY]
        is_open = key_of("low_headroom", record) in inputs.open
        thin = [
            card
            for card in cards
            if (is_open or not _has_a_start_or_stop(card))
            and frame.free(card) < _needed(tracker, card.index, inputs) + (RECOVERY if is_open else 0)
        ]
        if not thin:
            continue
        card = min(thin, key=lambda card: card.free)
        own = held[card.index][0]
        others = [holder for holder in card.holders if holder.launch != record.id and holder.pid is not None]
        beside = f", and {process_text(others[0])} {size_text(others[0].bytes)}" if others else ""
        yield launch_alert(
            record,
            "low_headroom",
            f"only {size_text(card.free)} is free on GPU{card.index}, so a heavy request may run it out of memory. "
            f"{process_text(own)} holds {size_text(own.bytes)}{beside}.",
            "Move other programs off the card, or reload the model with a lower value or a smaller batch.",
            gpu=card.index,
            pid=own.pid,
            size=card.free,
        )


def _has_a_start_or_stop(card: HeldGpu) -> bool:
    return any(holder.kind in ("starting", "leaving") for holder in card.holders)


def _needed(tracker: LaunchTracker, gpu: int, inputs: DetectorInput) -> int:
    """How much should be free. An engine can grow past its fraction, so it needs more while its peak is unknown."""
    record, own = tracker.record, tracker.footprint.own.get(gpu, 0)
    if not tracker.engine.value_flag:
        return LEAST_FREE_IF_PROVEN
    peak = tracker.baseline.peak(record.setup, gpu)
    if _was_fitted_to_its_peak(tracker, gpu) or (peak is not None and abs(peak - own) <= ROOM_TO_WARM_UP):
        return LEAST_FREE_IF_PROVEN if peak is None or own <= peak + LEAST_FREE_IF_PROVEN else LEAST_FREE
    warmed_up = sum(max(each.footprint.gains().get(gpu, 0), 0) for each in inputs.serving)
    return max(ROOM_TO_WARM_UP - warmed_up, LEAST_FREE)


def _was_fitted_to_its_peak(tracker: LaunchTracker, gpu: int) -> bool:
    plan = tracker.record.plan
    if not plan or not plan.wanted_room or plan.wanted_room.source == "estimated" or plan.mode == "observe":
        return False
    return all(each.room >= plan.wanted_room.bytes - LEAST_FREE_IF_PROVEN for each in plan.gpus if each.index == gpu)


def spills(inputs: DetectorInput) -> Iterator[Alert]:
    """A model that is healthy, but holds so little on its GPUs that part of it must be on the CPU."""
    for tracker in inputs.serving:
        record, plan = tracker.record, tracker.record.plan
        if not plan or not plan.resident:
            continue
        if known := inputs.open.get(key_of("spill", record)):  # only a reload moves the layers back
            yield known
            continue
        cards = [(card, inputs.frame.gpus.get(card.index)) for card in plan.gpus]
        if not all(now and not now.unified and None not in [each.bytes for each in now.holders] for _, now in cards):
            continue
        peaks = {gpu.index: gpu.peak for gpu in record.seen.gpus}
        held = sum(peaks.values())
        sizes = [(peaks.get(card.index, 0) + _unexplained(card, now, record.id), card) for card, now in cards if now]
        loaded = sum(max(0, size - card.overhead.bytes) for size, card in sizes)
        was_full = any(card.free - size < FULL_BELOW for size, card in sizes)
        # With memory to spare it had no cause to spill, so only missing weights count: a cache may be misjudged.
        expected = plan.resident if was_full else min(plan.resident, plan.weights.bytes if plan.weights else 0)
        if (missing := expected - loaded) >= max(LEAST_MISSING, LEAST_SHARE_MISSING * expected):
            cause, cure = _spill_cause_and_cure(plan, held, was_full)
            yield launch_alert(
                record,
                "spill",
                f"it is healthy, but holds {size_text(held)} on its GPUs where its weights and cache alone take "
                f"{size_text(plan.resident)}, so {'part of it' if loaded else 'it'} runs on the CPU.{cause}",
                cure,
                gpu=plan.limiting_gpu,
                size=missing,
            )


def _unexplained(before: GpuPlan, now: HeldGpu, launch: int) -> int:
    """Memory that has come since the plan and may be the launch's, though no process of it is known to hold it."""
    earlier = {holder.pid for holder in before.holders}
    unnamed = [each for each in now.holders if each.pid is None and each.launch in (None, launch)]
    new = [each for each in now.holders if each.pid and each.launch is None and each.pid not in earlier]
    return size_of(new) + max(0, size_of(unnamed) - size_of([each for each in before.holders if each.pid is None]))


def _spill_cause_and_cure(plan: Plan, held: int, was_full: bool) -> tuple[str, str]:
    if was_full:
        others = " ".join(holders_text(card) for card in plan.gpus if card.holders)
        cause = f" Too little was free when it started. {others}".rstrip()
        return cause, "Free that memory and reload the model, or give it a shorter context or a smaller quantisation."
    if not held:
        return "", "Check that this build supports CUDA and can see the cards; its log lists the devices that it found."
    return "", "Look in its log for why layers stayed on the CPU. An older build needs to be told to offload them."
