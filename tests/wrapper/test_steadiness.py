import pytest

from sidecar.core.units import GIB
from sidecar.preflight.settle import Steadiness


def tenths_until_steady(gibs, *, wait_ends=0, is_profiled=True):
    """One reading every tenth of a second; the last goes on for good. Counts from the end of another wait, if any."""
    steadiness = Steadiness({0: int(gibs[0] * GIB)}, 0, is_profiled=is_profiled)
    for tenth in range(1000):
        if tenth == wait_ends > 0:
            steadiness.after_a_wait(tenth / 10)
        held = {0: int(gibs[min(tenth, len(gibs) - 1)] * GIB)}
        if steadiness.is_steady(held, tenth / 10) and tenth >= wait_ends:
            return tenth - wait_ends
    raise AssertionError("it never became steady")


@pytest.mark.parametrize(
    ("gibs", "options", "tenths"),
    [
        pytest.param([0], {}, 0, id="a clean card"),
        pytest.param([8], {}, 3, id="a still neighbour gets a short look"),
        pytest.param([8], {"is_profiled": False}, 0, id="but not for llama.cpp"),
        pytest.param([8, 9, 10, 11], {}, 3, id="growth is no danger"),
        pytest.param([8, 7, 6, 5, 4, 3], {}, 20, id="a fall must have ended"),
        pytest.param([8, 7, 6, 5, 0], {}, 4, id="unless nothing is left"),
        pytest.param([8, 8, 4, 4] * 100, {}, 150, id="a training job is given up on"),
        pytest.param([3] * 9 + [20, 3], {"wait_ends": 10}, 0, id="a torn reading during a wait"),
        pytest.param([3] * 10 + [20, 3], {"wait_ends": 10}, 1, id="a torn reading at its end"),
        pytest.param([0] * 10 + [9] * 10 + [0], {"wait_ends": 10}, 10, id="a leaver's last memory"),
    ],
)
def test_how_long_a_start_is_held(gibs, options, tenths):
    assert tenths_until_steady(gibs, **options) == tenths
