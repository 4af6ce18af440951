"""NVML in a child process, so that a driver that hangs or crashes costs only the child.

Both ends of the exchange are here. Each message is a typed record in MessagePack, after four bytes that give its size.
The child ends when its stdin closes, and is killed when the thread that started it ends.
"""

import os
import select
import subprocess
import sys
import time
from contextlib import suppress
from typing import IO, TypeVar, cast

import msgspec

from sidecar.core.clock import uptime
from sidecar.core.readings import Reading
from sidecar.host.gpus import describe_links, is_wsl, read_host

Answer = TypeVar("Answer")

_HEADER_SIZE = 4
_LARGEST_BODY = 2**24
_CHUNK = 65536
_REAPING_SECONDS = 0.5
_PR_SET_PDEATHSIG = 1
_START = "import sys; sys.path[:] = sys.argv[1:]; from sidecar.host.isolated import serve; serve()"


class ReadingRequest(msgspec.Struct, tag=True):
    """Answered with a `Reading`."""


class LinksRequest(msgspec.Struct, tag=True):
    """Answered with `Links`."""


class Links(msgspec.Struct):
    table: str


class NvmlChild:
    """Its methods raise OSError with the cause: ChildProcessError after a crash, TimeoutError after a hang."""

    def __init__(self) -> None:
        # The child imports from where this process does, and never from its working folder.
        project = os.path.abspath(os.path.join(__file__, "../../.."))
        folders = [folder for folder in sys.path if os.path.isabs(folder) and folder != project]
        command = [sys.executable, "-I", "-S", "-c", _START, *folders, project]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        self._requests, self.answers = cast(tuple[IO[bytes], IO[bytes]], (self.process.stdin, self.process.stdout))
        self._received = b""

    def send(self, request: ReadingRequest | LinksRequest) -> None:
        """Its answer must be taken before the next request is sent."""
        with suppress(BrokenPipeError):  # the missing answer reports the crash
            self._requests.write(_encode(request))

    def receive(self, kind: type[Answer], timeout: float) -> Answer:
        deadline = time.monotonic() + timeout
        poller = select.poll()
        poller.register(self.answers, select.POLLIN)
        while poller.poll(max(0.0, deadline - time.monotonic()) * 1000):
            if (answer := self.read_available(kind)) is not None:
                return answer
        raise TimeoutError(f"NVML did not answer within {timeout:g} s")

    def read_available(self, kind: type[Answer]) -> Answer | None:
        """The answer, or None while part of it is missing. It does not wait for NVML if `answers` is readable."""
        if not (chunk := os.read(self.answers.fileno(), _CHUNK)):
            self.close()
            code = self.process.returncode or 0
            raise ChildProcessError(f"NVML crashed ({f'signal {-code}' if code < 0 else f'exit status {code}'})")
        self._received += chunk
        size, body = int.from_bytes(self._received[:_HEADER_SIZE], "big"), self._received[_HEADER_SIZE:]
        if len(self._received) < _HEADER_SIZE + size and size <= _LARGEST_BODY:
            return None
        self._received = b""
        try:
            return msgspec.msgpack.decode(body, type=kind)
        except msgspec.DecodeError as error:
            raise OSError(f"the answer from NVML's process is garbled: {error}") from error

    def close(self, timeout: float = _REAPING_SECONDS) -> None:
        """Kills the child. One that is stuck in the driver outlives SIGKILL, so the wait is limited."""
        self.process.kill()
        self._requests.close()
        self.answers.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout)


def read_host_safely(timeout: float = 5.0) -> Reading:
    """Never raises, hangs or crashes: the cause is then in `Reading.error`."""
    try:
        return _ask_once(ReadingRequest(), Reading, timeout)
    except OSError as error:
        return Reading(time=time.time(), uptime=uptime(), wsl=is_wsl(), error=str(error))


def read_topology(timeout: float = 5.0) -> str | None:
    """A table of the links between GPUs; None with fewer than two, or where NVML does not answer."""
    try:
        return _ask_once(LinksRequest(), Links, timeout).table or None
    except OSError:
        return None


def _ask_once(request: ReadingRequest | LinksRequest, kind: type[Answer], timeout: float) -> Answer:
    child = NvmlChild()
    try:
        child.send(request)
        return child.receive(kind, timeout)
    finally:
        child.close()


def _encode(message: msgspec.Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(_HEADER_SIZE, "big") + body


def serve() -> None:
    """The child's main function."""
    _end_with_parent()
    decoder = msgspec.msgpack.Decoder(ReadingRequest | LinksRequest)
    with open(os.dup(1), "wb") as answers:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # some NVML builds print warnings there
        while header := sys.stdin.buffer.read(_HEADER_SIZE):
            request = decoder.decode(sys.stdin.buffer.read(int.from_bytes(header, "big")))
            answers.write(_encode(Links(describe_links()) if isinstance(request, LinksRequest) else read_host()))
            answers.flush()


def _end_with_parent() -> None:
    """Leaves that to the kernel, since a child that is stuck inside the driver can notice nothing itself."""
    import ctypes
    import resource
    import signal

    parent = os.getppid()
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:
        sys.exit()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a driver that crashes at every reading must not fill the disk
