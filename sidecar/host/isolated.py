"""One question to NVML through a child, which is abandoned if it does not answer."""

import subprocess
import time
from contextlib import suppress

from sidecar.core.clock import uptime
from sidecar.core.readings import Reading
from sidecar.host import sampler
from sidecar.host.gpus import is_wsl

_REAPING_SECONDS = 0.5  # a process that is stuck in the driver outlives even SIGKILL


def ask_child(request: bytes, timeout: float) -> bytes:
    """The body of the answer. Raises OSError, with the cause, if there is none."""
    pipe = subprocess.PIPE
    child = subprocess.Popen(sampler.command(), stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
    try:
        answer, _ = child.communicate(request, timeout)
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"NVML did not answer within {timeout:g} s") from None
    finally:
        child.kill()
        with suppress(subprocess.TimeoutExpired):
            child.wait(_REAPING_SECONDS)
        if child.stdout:
            child.stdout.close()
    if not answer:
        code = child.returncode
        raise ChildProcessError(f"NVML crashed ({f'signal {-code}' if code < 0 else f'exit status {code}'})")
    return answer[sampler.HEADER_SIZE :]


def read_host_safely(timeout: float = 5.0) -> Reading:
    """Never raises, hangs or crashes: the cause is then in `Reading.error`."""
    try:
        return sampler.decode(ask_child(sampler.REQUEST, timeout))
    except (OSError, ValueError) as error:
        return Reading(time=time.time(), uptime=uptime(), wsl=is_wsl(), error=str(error))
