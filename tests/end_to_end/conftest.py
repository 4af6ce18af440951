from contextlib import ExitStack
from functools import partial

import pytest

from tests.support.deployment import Deployment


@pytest.fixture
def deploy(sim, tmp_path, request, monkeypatch):
    """`deploy(gpus)` takes what `sim` does."""
    for name in ("SIDECAR_TOKEN", "NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SIM_STEP_SECONDS", "0.3")
    find_swap = partial(request.getfixturevalue, "llama_swap_binary")  # only a test that starts it needs it
    with ExitStack() as stack:
        yield lambda gpus=1: stack.enter_context(Deployment(sim(gpus), tmp_path, find_swap))
