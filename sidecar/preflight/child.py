"""The wrapper's forked child, which can be abandoned where a thread could not, and its messages.

Standard library only.
"""

import os
import pickle
import select
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

_SIZE_BYTES = 4
_REAPING_SECONDS = 2.0  # a child that is stuck in the driver outlives even SIGKILL
_SET_PARENT_DEATH_SIGNAL = 1


class Say(NamedTuple):
    """A line for llama-swap's log."""

    line: str


class Allow(NamedTuple):
    """How long the preparation may take."""

    seconds: float


class Step(NamedTuple):
    """What the child does next, and how long that may take."""

    name: str
    seconds: float = float("inf")


class Start(NamedTuple):
    """What to run. `program` is None if it is not on PATH, and `env` holds only overrides."""

    program: str | None
    argv: list[str]
    env: dict[str, str]


class Unchanged(NamedTuple):
    """After a fault: say `line`, wait for `hold` seconds, and run the command as written."""

    line: str
    program: str | None
    hold: float


class Fault(NamedTuple):
    """The child raised an exception."""

    cause: str


Message = Say | Allow | Step | Start | Unchanged | Fault
Send = Callable[[Message], None]


class Child:
    """Runs `work(send)` in a fork."""

    def __init__(self, work: Callable[[Send], None]) -> None:
        self._pipe, their_end = os.pipe()
        self._received = b""
        parent = os.getpid()
        self.pid = os.fork()
        if self.pid == 0:
            os.close(self._pipe)
            _run(work, their_end, parent)
        os.close(their_end)

    def receive(self, seconds: float) -> Message | None:
        """The next message, or None if there is none in time. Raises EOFError once the child has gone."""
        while True:
            end = _SIZE_BYTES + int.from_bytes(self._received[:_SIZE_BYTES], "big")
            if len(self._received) >= end:
                message: Message = pickle.loads(self._received[_SIZE_BYTES:end])
                self._received = self._received[end:]
                return message
            if not select.select([self._pipe], [], [], max(0.0, seconds))[0]:
                return None
            if not (chunk := os.read(self._pipe, 1 << 16)):
                raise EOFError
            self._received += chunk

    def end(self) -> None:
        """Kills and reaps it, or the engine would inherit a zombie."""
        os.close(self._pipe)
        deadline = time.monotonic() + _REAPING_SECONDS
        try:
            os.kill(self.pid, signal.SIGKILL)
            while os.waitpid(self.pid, os.WNOHANG)[0] == 0 and time.monotonic() < deadline:
                time.sleep(0.0005)
        except OSError:
            return


def _run(work: Callable[[Send], None], pipe: int, parent: int) -> None:
    def send(message: Message) -> None:
        body = pickle.dumps(message)
        with open(pipe, "wb", closefd=False) as file:
            file.write(len(body).to_bytes(_SIZE_BYTES, "big") + body)

    try:
        # llama-swap waits for its pipe to close, so a child that hangs must not hold it.
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in {0, 1, 2} - {pipe}:
            os.dup2(nothing, descriptor)
        _die_with(parent)
        work(send)
    except BaseException as error:
        send(Fault(f"{type(error).__name__}: {error}"))
    finally:
        os._exit(0)


def _die_with(parent: int) -> None:
    """If the wrapper is killed, its child must not go on waiting, probing or recording."""
    import ctypes

    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(0)
