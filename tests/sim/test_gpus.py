from concurrent.futures import ThreadPoolExecutor

import pytest

from sidecar.core.units import GIB, MIB
from sidecar.sim.gpus import OutOfMemory, uuid_of
from sidecar.sim.host import RTX_3090, card


def test_memory_follows_its_holder(sim):
    host = sim()
    holder = host.hold(0, 1000)
    holder.grow(-400)
    assert host.gpus.free(0) == RTX_3090.total - 600 * MIB
    holder.end()
    assert host.gpus.free(0) == RTX_3090.total


def test_a_card_is_never_overbooked(sim):
    gpus = sim([card(10)]).gpus

    def take(_):
        try:
            gpus.allocate(0, GIB)
        except OutOfMemory:
            return False
        return True

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(take, range(30))) == 10
    assert gpus.held(0) == 10 * GIB


@pytest.mark.parametrize(
    ("value", "gpus"),
    [(None, [0, 1, 2]), ("", []), ("2, 0", [2, 0]), ("0,2,-1,1", [0, 2]), ("1,1", []), (uuid_of(1)[:12], [1])],
)
def test_visible_devices(sim, value, gpus):
    assert sim(3).gpus.visible({} if value is None else {"CUDA_VISIBLE_DEVICES": value}) == gpus


def test_a_misspelt_fault_is_refused(sim):
    with pytest.raises(ValueError, match="no fault 'hung'"):
        sim().fault("hung")
