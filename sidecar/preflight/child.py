"""Work done in a forked child, which can be abandoned where a thread could not. Standard library only."""

import marshal
import os
import select
import signal
import time
from collections.abc import Callable

Send = Callable[..., None]

_SIZE_BYTES = 4
_REAPING_SECONDS = 2.0  # a child that is stuck in the driver outlives even SIGKILL
_SET_PARENT_DEATH_SIGNAL = 1


class Child:
    """Runs `work(send)`. Each call of `send` arrives as a tuple; an exception arrives as ("fault", text)."""

    def __init__(self, work: Callable[[Send], None]) -> None:
        self._pipe, their_end = os.pipe()
        self._received = b""
        parent = os.getpid()
        self.pid = os.fork()
        if self.pid == 0:
            os.close(self._pipe)
            _run(work, their_end, parent)
        os.close(their_end)

    def receive(self, seconds: float) -> tuple[object, ...] | None:
        """The next message, or None if there is none in time. Raises EOFError once the child has gone."""
        while True:
            end = _SIZE_BYTES + int.from_bytes(self._received[:_SIZE_BYTES], "big")
            if len(self._received) >= end:
                message: tuple[object, ...] = marshal.loads(self._received[_SIZE_BYTES:end])
                self._received = self._received[end:]
                return message
            if not select.select([self._pipe], [], [], max(0.0, seconds))[0]:
                return None
            if not (chunk := os.read(self._pipe, 1 << 16)):
                raise EOFError
            self._received += chunk

    def end(self) -> None:
        """Reaps it, or the engine would inherit a zombie."""
        os.close(self._pipe)
        deadline = time.monotonic() + _REAPING_SECONDS
        try:
            os.kill(self.pid, signal.SIGKILL)
            while os.waitpid(self.pid, os.WNOHANG)[0] == 0 and time.monotonic() < deadline:
                time.sleep(0.0005)
        except OSError:
            return


def _run(work: Callable[[Send], None], pipe: int, parent: int) -> None:
    def send(*message: object) -> None:
        body = marshal.dumps(message)  # type: ignore[arg-type]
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
        send("fault", f"{type(error).__name__}: {error}")
    finally:
        os._exit(0)


def _die_with(parent: int) -> None:
    """A wrapper that is killed must leave no child that waits on, probes, or records a launch that never was."""
    import ctypes

    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(0)
