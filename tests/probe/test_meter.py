"""From NVML's readings to each rank's cost."""

import pytest

from sidecar.core.readings import GpuReading, GpuUse, Process, ProcessId, Reading
from sidecar.core.units import MIB
from sidecar.probe.run import usage_by_rank
from sidecar.probe.safety import ProbeError

RANK, OTHER_RANK, NEIGHBOUR = 5_000_001, 5_000_002, 5_000_003  # above any real PID
NAMES = {RANK: "sidecar-probe", OTHER_RANK: "sidecar-probe", NEIGHBOUR: "Xorg"}


def reading(used, uses, visible=True):
    listed = [GpuUse(pid, size * MIB) for pid, size in uses.items()]
    card = GpuReading(index=0, uuid="GPU-0", name="", total=9000 * MIB, free=(9000 - used) * MIB, uses=listed)
    processes = {pid: Process(ProcessId(pid, 0), NAMES[pid]) for pid in uses if visible}
    return Reading(time=0, uptime=0, gpus=[card], processes=processes)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (reading(0, {}), reading(1134, {RANK: 518, OTHER_RANK: 600}), [526, 608]),
        (reading(0, {}), reading(3000, {RANK: 518, OTHER_RANK: 600}), [518, 600]),
        (reading(900, {NEIGHBOUR: 900}), reading(1052, {RANK: 518, OTHER_RANK: 518}), [526, 526]),
        (reading(90, {NEIGHBOUR: 90}, False), reading(1252, {NEIGHBOUR: 200, 7: 518, 8: 518}, False), [526, 526]),
        (reading(90, {1: 90}, False), reading(1142, {1: 1126}, False), [526, 526]),
    ],
    ids=["unlisted-share", "hidden-neighbour", "neighbour-leaves", "foreign-pids", "one-pid-for-all"],
)
def test_a_rank_costs_what_its_card_loses_for_it(before, after, expected):
    assert [usage.own // MIB for usage in usage_by_rank([0, 0], [RANK, OTHER_RANK], before, after)] == expected


def test_no_visible_change_is_an_error_and_not_a_free_context():
    with pytest.raises(ProbeError, match="shows no memory"):
        usage_by_rank([0], [RANK], reading(500, {}), reading(100, {}))
