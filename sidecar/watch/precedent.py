"""What a model's earlier launches showed, as a yardstick for this one."""

from collections.abc import Mapping, Sequence

from sidecar.core.records import LaunchRecord


class Precedent:
    def __init__(self, history: Sequence[LaunchRecord] = ()) -> None:
        """`history` is newest first."""
        slept = ({gpu.index: gpu.asleep for gpu in each.seen.gpus if gpu.asleep is not None} for each in history)
        self.residues: dict[int, int] = next(filter(None, slept), {})  # by GPU, at the last sleep
        self._peaks = [
            (each.setup, {} if each.seen.cause == "out_of_memory" else {gpu.index: gpu.peak for gpu in each.seen.gpus})
            for each in history
            if each.seen.served or each.seen.cause == "out_of_memory"
        ]

    def peak(self, setup: Mapping[str, str], gpu: int) -> int | None:
        """Of the last launch like this one that was put under load, unless that ran it out of memory."""
        return next((peaks.get(gpu) for earlier, peaks in self._peaks if earlier == setup), None)
