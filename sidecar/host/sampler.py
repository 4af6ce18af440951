"""A child that reads the host on request, so that a hung or crashed NVML costs only the child.

Start `command()` with pipes, and write `REQUEST`. Read `HEADER_SIZE` bytes, then `body_size(header)` more, and
`decode` those. The child ends when its stdin closes, and is killed when the thread that started it ends.
A loaded NVML is never reloaded: while readings carry an `error`, replace the child now and then.
"""

import os
import sys
from collections.abc import Callable

import msgspec

from sidecar.core.readings import Reading

REQUEST = b"\n"
TOPOLOGY_REQUEST = b"t"  # answered with text
HEADER_SIZE = 4
_LARGEST_BODY = 2**24
_PR_SET_PDEATHSIG = 1
_START = "import sys; sys.path[:] = sys.argv[1:]; {}from sidecar.host.sampler import main; main()"


def command(first: Callable[[], None] | None = None) -> list[str]:
    """The child imports from where this process does, and never from its working folder.

    It calls `first`, a function at the top of a module, before it imports anything else.
    """
    call = f"from {first.__module__} import {first.__name__} as first; first(); " if first else ""
    project = os.path.abspath(os.path.join(__file__, "../../.."))
    folders = [folder for folder in sys.path if os.path.isabs(folder) and folder != project]
    return [sys.executable, "-I", "-S", "-c", _START.format(call), *folders, project]


def frame(body: bytes) -> bytes:
    return len(body).to_bytes(HEADER_SIZE, "big") + body


def body_size(header: bytes) -> int:
    """Raises ValueError for anything but a header."""
    size = int.from_bytes(header, "big")
    if len(header) != HEADER_SIZE or size > _LARGEST_BODY:
        raise ValueError("the sampler's answer is garbled")
    return size


def decode(body: bytes) -> Reading:
    """Raises ValueError for anything but a reading."""
    try:
        return msgspec.msgpack.decode(body, type=Reading)
    except msgspec.DecodeError as error:
        raise ValueError(f"the sampler's answer is garbled: {error}") from error


def _bind_to_parent() -> None:
    """Asks the kernel, since a child that is stuck inside the driver can notice nothing itself."""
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


def main() -> None:
    from sidecar.host.gpus import read_host
    from sidecar.host.links import describe_links

    _bind_to_parent()
    with open(os.dup(1), "wb") as answers:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # some NVML builds print warnings there
        while request := os.read(0, 1):
            body = describe_links().encode() if request == TOPOLOGY_REQUEST else msgspec.msgpack.encode(read_host())
            answers.write(frame(body))
            answers.flush()


if __name__ == "__main__":
    main()
