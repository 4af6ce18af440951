"""A launch's memory over time, in a bounded number of points."""

from collections.abc import Sequence

from sidecar.core.records import Sample
from sidecar.core.units import MIB

MOST_POINTS = 400
SMALLEST_MOVE = 4 * MIB

Sizes = dict[int, tuple[int, int]]  # by GPU: the launch's own memory, and everyone's


class Timeline:
    """Keeps a point where something moved, and the one before it, so that a step is not drawn as a slope."""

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
        pairs = ((before.get(gpu, (0, 0)), after.get(gpu, (0, 0))) for gpu in self.gpus)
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
