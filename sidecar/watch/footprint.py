"""What a launch holds on each card: at its start, at its peak, asleep, and over time."""

from collections.abc import Mapping, Sequence

from sidecar.core.readings import HeldGpu, Holder, size_of
from sidecar.core.records import GpuSeen, LaunchRecord, Role, Sample
from sidecar.core.units import GIB, MIB
from sidecar.engines.registry import SLEEPING_ENGINE, engine_for
from sidecar.occupancy.strays import SMALLEST_CONTEXT, StrayFinder
from sidecar.watch.frame import Frame

LOADING = 3 * GIB // 2  # a process this large holds more than a context and NCCL
DISTURBANCE = 96 * MIB
UNLISTED_PER_PROCESS = 16 * MIB  # the device counts a little more for a context than the process list does
UNSEEN_OVERHEAD = 256 * MIB  # what a refused rank may have added after its last reading; less than any context
LOG_PRECISION = 16 * MIB
MOST_HOLDERS = 32
INTRUSION_SECONDS = 15.0  # an engine takes a while to exit, and the program that took its memory may go first
STEADY_SECONDS = 6.0
STEADY_WITHIN = 32 * MIB
WAKING_RISE = 512 * MIB
AT_FAILURE = "at_failure"  # in `Seen.holders`
BEFORE_AN_ERROR = 3.0  # seconds; an engine takes a moment to log what it met
MOST_POINTS = 400  # of a timeline
SMALLEST_MOVE = 4 * MIB

Sizes = dict[int, tuple[int, int]]  # by GPU: the launch's own memory, and everyone's


class Footprint:
    def __init__(self, record: LaunchRecord) -> None:
        self.own: dict[int, int] = {}  # by GPU, now, strays left out
        self.strays = StrayFinder(record)
        self.gpus = {gpu.index: gpu for gpu in record.seen.gpus}
        self._record = record
        self._others: dict[int, tuple[int, int]] = {}  # by GPU, as the ranks arrived: listed, and all
        self._unsettled: set[int] = set()
        self._before_load: Frame | None = None
        self._is_loading = bool(self.gpus)
        self._has_ended = False
        self._intruded_at = 0.0
        if record.seen.ready_after is None and record.seen.outcome is None:
            record.seen.watched_start = False  # an earlier daemon saw only the first part

    def measure(
        self, frame: Frame, previous: Frame | None, roles: Mapping[int, Role], *, ending: bool, hanging: bool
    ) -> None:
        """Sizes are not recorded while the launch is `ending`. `hanging`: it ran out of memory a while ago."""
        seen, held = self._record.seen, frame.held_by(self._record.id)
        starting = seen.ready_after is None
        if held and not self.gpus and starting and not ending:
            seen.watched_start = previous is not None and not _pids(held) & previous.reading.processes.keys()
        strays_before = len(seen.strays)
        if not ending:
            self.strays.update(held, roles, late=not starting)
        if starting and len(seen.strays) != strays_before:
            for gpu in self.gpus.values():  # the peak so far may include what is now known as a stray
                gpu.peak = 0
        strays = self.strays.present
        self.own = {
            gpu: size_of(holder for holder in holders if (gpu, holder.pid) not in strays)
            for gpu, holders in held.items()
        }
        if not starting and not self._has_ended and not hanging:
            self._note_intrusion(frame)
        self._has_ended = ending
        if ending:
            return
        for index, size in self.own.items():
            self._note_peak(frame, frame.gpus[index], size)
        if starting:
            self._follow_start(frame, previous, roles)

    def mark_ready(self) -> None:
        for index, gpu in self.gpus.items():
            gpu.at_ready = gpu.at_ready or self.own.get(index) or None

    def gains(self) -> dict[int, int]:
        """By GPU, since the engine was ready."""
        gpus = self.gpus.items()
        return {index: self.own[index] - gpu.at_ready for index, gpu in gpus if gpu.at_ready and index in self.own}

    def ranks_on(self, gpu: int, holders: list[Holder]) -> int:
        return sum(
            (gpu, holder.pid) not in self.strays.present and (holder.bytes or 0) >= LOADING for holder in holders
        )

    def keep_holders(self, moment: str, frame: Frame | None) -> None:
        if frame and self.gpus and moment not in self._record.seen.holders:
            self._record.seen.holders[moment] = {
                index: gpu.holders[:MOST_HOLDERS] for index, gpu in frame.gpus.items() if index in self.gpus
            }

    def load_began(self) -> None:
        """Also called when a start ends without having loaded anything."""
        self._is_loading = True
        self.keep_holders("before_load", self._before_load)
        self._before_load = None

    def note_snapshot(self, index: int, free: int, total: int) -> None:
        """Derives the ranks' overhead from the free memory that the engine logged at its start check."""
        seen, gpu = self._record.seen, self.gpus.get(index)
        if not gpu or index not in self._others or not seen.watched_start or abs(total - gpu.total) > LOG_PRECISION:
            return
        strays = sum(stray.bytes for stray in seen.early_strays if stray.gpu == index)
        overhead = gpu.total - free - self._others[index][1] - strays
        # More than the ranks were ever seen to hold would mean a holder that no reading caught.
        most = min(gpu.peak, 2 * LOADING) + UNSEEN_OVERHEAD
        is_sure = not seen.disturbed and gpu.peak > 0 and SMALLEST_CONTEXT <= overhead <= most
        gpu.overhead = overhead if is_sure else None

    def refused(self, roles: Mapping[int, Role]) -> None:
        known = set(self._record.seen.strays)
        self.strays.refused(roles)
        for stray in self._record.seen.strays:
            if stray not in known and (gpu := self.gpus.get(stray.gpu)):
                gpu.peak = max(0, gpu.peak - stray.bytes)

    def _note_intrusion(self, frame: Frame) -> None:
        """Records what other programs gained. The first reading after the end counts, as it may be the only one."""
        record, now = self._record, frame.reading.uptime
        gains = (
            self._held_by_others(frame.gpus[gpu.index], set())[0] - size_of([each for each in gpu.holders if each.pid])
            for gpu in (record.plan.gpus if record.plan else ())
            if gpu.index in frame.gpus
        )
        gain = max((size for size in gains if size > DISTURBANCE), default=0)
        if gain >= record.seen.intruded or now - self._intruded_at > INTRUSION_SECONDS:
            record.seen.intruded, self._intruded_at = gain, now

    def _note_peak(self, frame: Frame, card: HeldGpu, size: int) -> None:
        gpu = self.gpus.get(card.index)
        if gpu is None:
            if size < SMALLEST_CONTEXT and card.index not in (self._record.gpus or ()):
                return
            gpu = self.gpus[card.index] = GpuSeen(index=card.index, total=card.total)
            self._record.seen.gpus = [self.gpus[index] for index in sorted(self.gpus)]
        if size > gpu.peak:
            gpu.peak, gpu.free_at_peak = size, frame.free(card)
        elif size == gpu.peak:
            gpu.free_at_peak = min(gpu.free_at_peak, frame.free(card)) if size else frame.free(card)

    def _follow_start(self, frame: Frame, previous: Frame | None, roles: Mapping[int, Role]) -> None:
        held = frame.held_by(self._record.id)
        if not self._is_loading:
            if any((holder.bytes or 0) >= LOADING for holders in held.values() for holder in holders):
                self.load_began()
            else:
                self._before_load = frame
        for index, holders in held.items():
            pids = {holder.pid for holder in holders}
            if index not in self._others:
                # The API server's CUDA context appears long before the start check; earlier moves do not matter.
                if all(roles.get(pid or 0) == "api_server" for pid in pids):
                    continue
                earlier = previous.gpus.get(index) if previous else None
                self._others[index] = self._held_by_others(earlier or frame.gpus[index], pids)
            if previous and size_of(holders) < size_of(previous.held_by(self._record.id).get(index, [])):
                self._unsettled.discard(index)  # what the launch lets go of shows as nobody's for a moment
            self._compare_others(frame.gpus[index], pids)

    def _compare_others(self, card: HeldGpu, pids: set[int | None]) -> None:
        listed, everything = self._held_by_others(card, pids)
        listed_before, everything_before = self._others[card.index]
        has_moved = abs(everything - everything_before) > DISTURBANCE + UNLISTED_PER_PROCESS * len(pids)
        # NVML's two calls can disagree in one reading, so unattributed memory must differ in two in a row.
        is_confirmed = has_moved and card.index in self._unsettled
        moved = max(abs(listed - listed_before), abs(everything - everything_before) * is_confirmed)
        seen = self._record.seen
        seen.disturbed |= moved > DISTURBANCE
        if moved > seen.moved.get(card.index, 0):
            seen.moved[card.index] = moved
        (self._unsettled.add if has_moved else self._unsettled.discard)(card.index)

    def _held_by_others(self, card: HeldGpu, pids: set[int | None]) -> tuple[int, int]:
        others = [holder for holder in card.holders if holder.pid not in pids and holder.launch != self._record.id]
        return size_of([holder for holder in others if holder.pid is not None]), size_of(others)


def _pids(held: Mapping[int, list[Holder]]) -> set[int | None]:
    return {holder.pid for holders in held.values() for holder in holders}


class LastReadings:
    """The launch's cards around its last error, or else its end. A failure falls between two readings."""

    def __init__(self, record: LaunchRecord) -> None:
        self._record = record
        self._recent: list[Frame] = []
        self._around_error: list[Frame] = []
        self._has_ended = self._awaits_reading = False

    def add(self, frame: Frame, *, has_gone: bool) -> None:
        if self._awaits_reading:
            self._around_error.append(frame)
        if not self._has_ended:  # the first reading after the end may be the only one that shows an intruder
            lately = [each for each in self._recent[:-1] if frame.now - each.now <= BEFORE_AN_ERROR]
            self._recent = [*lately, *self._recent[-1:], frame]
        self._has_ended, self._awaits_reading = has_gone, False

    def note_error(self) -> None:
        last = self._recent[-1].now if self._recent else 0.0
        self._around_error = [each for each in self._recent if last - each.now <= BEFORE_AN_ERROR or self._has_ended]
        self._awaits_reading = not self._has_ended

    def keep_holders(self, *, at_error: bool) -> None:
        """Each side is taken where it held the most: the launch's memory goes as it fails, and an intruder's may."""
        record, frames = self._record, (at_error and self._around_error) or self._recent
        cards = {}
        for index in record.gpus or [gpu.index for gpu in record.seen.gpus]:
            readings = [frame.gpus[index].holders for frame in reversed(frames) if index in frame.gpus]
            if not readings:
                continue
            own = [[each for each in held if each.launch == record.id] for held in readings]
            others = [[each for each in held if each not in mine] for held, mine in zip(readings, own, strict=True)]
            # Memory that no process accounts for is often the launch's own, on its way out.
            fullest = max(others, key=lambda held: (size_of([each for each in held if each.pid]), -size_of(held)))
            holders = sorted([*max(own, key=size_of), *fullest], key=lambda each: -(each.bytes or 0))
            cards[index] = holders[:MOST_HOLDERS]
        if cards:
            record.seen.holders[AT_FAILURE] = cards


class SleepState:
    """Whether the engine sleeps, by its own report or else by its memory, and what it then keeps."""

    def __init__(self, record: LaunchRecord) -> None:
        self.least_kept: dict[int, int] = {}  # by GPU, over this launch's earlier sleeps
        self.is_measured = record.seen.asleep  # `GpuSeen.asleep` is of this sleep
        self._record = record
        self._engine_tells = False
        self._level: dict[int, int] = {}
        self._level_since = 0.0

    def reported(self, asleep: bool) -> None:
        self._engine_tells = True
        self._set(asleep)

    def measure(self, now: float, own: Mapping[int, int], *, is_stopping: bool) -> None:
        record, seen = self._record, self._record.seen
        if not own:
            return
        if not seen.asleep:
            awake = sum(gpu.at_ready or 0 for gpu in seen.gpus)
            flag = engine_for(SLEEPING_ENGINE).sleep_flag
            is_asked_for = any(word.replace("_", "-") == flag for word in record.argv)
            may_sleep = record.wakes or record.sleep_mode or is_asked_for
            # An engine that is ending shrinks too, but a sleeper keeps a context on each of its cards.
            is_whole = not is_stopping and all(own.get(gpu.index) for gpu in seen.gpus if gpu.at_ready)
            self._set(may_sleep and is_whole and not self._engine_tells and sum(own.values()) < awake / 2)
        elif self._level and any(size > self._level.get(gpu, size) + WAKING_RISE for gpu, size in own.items()):
            self._set(False)
        elif any(abs(size - self._level.get(gpu, -STEADY_WITHIN)) >= STEADY_WITHIN for gpu, size in own.items()):
            self._level, self._level_since = dict(own), now
        elif now - self._level_since >= STEADY_SECONDS:
            self.is_measured = True
            for gpu in seen.gpus:
                gpu.asleep = own.get(gpu.index, gpu.asleep)

    def _set(self, asleep: bool) -> None:
        seen = self._record.seen
        if asleep == seen.asleep:
            return
        seen.asleep, self.is_measured, self._level = asleep, False, {}
        for gpu in seen.gpus:
            if gpu.asleep is not None:
                self.least_kept[gpu.index] = min(gpu.asleep, self.least_kept.get(gpu.index, gpu.asleep))


class Timeline:
    """Memory over time. Keeps a point where something moved, and the one before it, so that a step is no slope."""

    def __init__(self) -> None:
        self.gpus: list[int] = []
        self.revision = 0
        self._points: list[tuple[float, Sizes]] = []
        self._latest: tuple[float, Sizes] | None = None

    def restore(self, gpus: Sequence[int], samples: Sequence[Sample]) -> None:
        self.gpus = list(gpus)
        self._points = [
            (sample.t, dict(zip(gpus, zip(sample.own, sample.used, strict=False), strict=False))) for sample in samples
        ]

    def add(self, t: float, sizes: Sizes) -> None:
        point = (round(t, 2), sizes)
        if self._points and not self._moved(self._points[-1][1], sizes):
            self._latest = point
            return
        self._points += [self._latest, point] if self._latest else [point]
        self._latest = None
        self.revision += 1
        if len(self._points) > MOST_POINTS:
            self._thin()

    @property
    def samples(self) -> list[Sample]:
        samples = []
        for t, sizes in [*self._points, *filter(None, [self._latest])]:
            pairs = [sizes.get(gpu, (0, 0)) for gpu in self.gpus]
            samples.append(Sample(t, [own for own, _ in pairs], [used for _, used in pairs]))
        return samples

    def _moved(self, before: Sizes, after: Sizes) -> bool:
        return before != after and self._distance(before, after) >= SMALLEST_MOVE

    def _distance(self, before: Sizes, after: Sizes) -> int:
        pairs = ((before.get(gpu, (0, 0)), after.get(gpu, (0, 0))) for gpu in self.gpus or after)
        return max((max(abs(one[0] - other[0]), abs(one[1] - other[1])) for one, other in pairs), default=0)

    def _thin(self) -> None:
        """Drops a quarter of the points: those with the smallest changes, and never both of a pair."""
        points = self._points

        def weight(index: int) -> float:
            (start, before), (_, here), (end, after) = points[index - 1 : index + 2]
            move = max(self._distance(before, here), self._distance(here, after))
            return move + SMALLEST_MOVE * MOST_POINTS * (end - start) / max(points[-1][0] - points[0][0], 1)

        lesser = [min((weight(index), index), (weight(index + 1), index + 1)) for index in range(1, len(points) - 2, 2)]
        dropped = {index for _, index in sorted(lesser)[: MOST_POINTS // 4]}
        self._points = [point for index, point in enumerate(points) if index not in dropped]
