"""Running real processes from tests."""

import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from contextlib import ExitStack, contextmanager, suppress

SIDECAR = [sys.executable, "-m", "sidecar"]
PORTS = range(10_000, 24_000)  # below those that the kernel hands out

_given_lately = deque(maxlen=100)


def free_port():
    return free_ports(1)


def free_ports(count):
    """The first of a run. A port looks free until its server starts, so parallel tests draw from separate ranges."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    size = len(PORTS) // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    while True:
        first = random.choice(PORTS[worker * size : (worker + 1) * size - count])
        ports = range(first, first + count)
        if any(port in _given_lately for port in ports):
            continue
        with ExitStack() as held, suppress(OSError):
            for port in ports:
                held.enter_context(socket.socket()).bind(("127.0.0.1", port))
            _given_lately.extend(ports)
            return first


def wait_for(condition, what="the condition", seconds=60):
    """Polls until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def read_log(path):
    """What a process has written so far, which may end in the middle of a character."""
    return path.read_text(encoding="utf-8", errors="replace")


def run_sidecar(*arguments, env=None, **options):
    command = [*SIDECAR, *map(str, arguments)]
    return subprocess.run(command, env=env, capture_output=True, text=True, errors="replace", timeout=150, **options)


@contextmanager
def started(command, **options):
    """A process in a group of its own, as llama-swap starts one. The whole group ends with the block."""
    process = subprocess.Popen([*map(str, command)], start_new_session=True, stdin=subprocess.DEVNULL, **options)
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(35)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
