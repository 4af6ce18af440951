"""Starting a probe's processes, sending them requests, and ending them."""

import os
import re
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.resources import files
from typing import IO, NamedTuple, cast

import msgspec

from sidecar.core.launches import Container
from sidecar.core.probes import PROBE_NAME
from sidecar.core.secrets import is_secret_name
from sidecar.probe.layout import Layout, image_of
from sidecar.probe.program import Answer, Job
from sidecar.probe.safety import AllReduceError, ProbeError, TimeLimit

POLL_SECONDS = 0.02
ENDING_SECONDS = 5.0
LONGEST_LINE = 65536

# The program arrives on stdin, so an image needs no mount.
_BOOTSTRAP = (
    "import json, sys; job = json.loads(sys.stdin.buffer.readline()); scope = {'__name__': 'program'}; "
    "exec(job[0], scope); scope['lead'](scope['Job'](*job))"
)
# These would send NCCL's log elsewhere, point it at an engine's own rendezvous, or make its calls return early.
_UNWANTED = ("NCCL_DEBUG_FILE", "NCCL_COMM_ID", "NCCL_COMM_BLOCKING")
_TRANSPORT = re.compile(rb" via (P2P|SHM|NET/[A-Za-z]{1,20})| (NVLS) comm ")


class RankProcesses:
    """The leader and its ranks. `close` must follow."""

    def __init__(self, layout: Layout, limit: TimeLimit, lock: int | None) -> None:
        self._layout, self._limit = layout, limit
        self._container_name = f"{PROBE_NAME}-{os.urandom(6).hex()}"
        self._transports: set[str] = set()
        self._last_logged = b""
        self._last_output = time.monotonic()
        if layout.container:
            command, env = _container_command(layout, layout.container, self._container_name)
        else:
            command, env = _native_command(layout)
        job = _job(layout, limit, lock)
        try:
            # In its own session, a signal to the caller's group does not stop the leader from cleaning up.
            self._process = subprocess.Popen(
                command,
                env=env,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
                pass_fds=[] if lock is None else [lock],
            )
        except (OSError, ValueError) as error:
            raise ProbeError(f"cannot start {command[0]}: {error}") from error
        pipes = (self._process.stdin, self._process.stdout, self._process.stderr)
        self._requests, self._answers, self._log = cast(tuple[IO[bytes], IO[bytes], IO[bytes]], pipes)
        os.set_blocking(self._requests.fileno(), False)
        self._selector = selectors.PollSelector()
        for stream in (self._answers, self._log):
            self._selector.register(stream, selectors.EVENT_READ, bytearray())
        self._unsent = msgspec.json.encode(job) + b"\n"

    @property
    def transport(self) -> str | None:
        """As NCCL's log names it."""
        return ", ".join(sorted(self._transports)) or None

    def ask(self, doing: str, request: NamedTuple, hang_seconds: float | None = None) -> list[Answer]:
        self._unsent += msgspec.json.encode([type(request).__name__, request]) + b"\n"
        return self.collect(doing, hang_seconds)

    def collect(self, doing: str, hang_seconds: float | None = None) -> list[Answer]:
        """One answer from each rank, in rank order.

        An all-reduce counts as hung after `hang_seconds` of silence. NCCL logs while it connects, however slowly.
        """
        answers: dict[int, Answer] = {}
        self._last_output = time.monotonic()
        while len(answers) < len(self._layout.gpus):
            self._limit.check(doing)
            if hang_seconds and time.monotonic() - self._last_output > hang_seconds:
                raise AllReduceError(f"the all-reduce hung for {hang_seconds:.0f} s")
            if not self._selector.get_map():
                last_line = self._last_logged.decode(errors="replace")[-300:]
                raise ProbeError(f"the probe ended while {doing}" + (f": {last_line}" if last_line else ""))
            self._send()
            for line in self._read():
                answer = self._decode_answer(line, doing)
                answers[answer.rank] = answer
        return [answers[rank] for rank in sorted(answers)]

    def close(self) -> None:
        self._requests.close()
        deadline = time.monotonic() + ENDING_SECONDS
        while self._selector.get_map() and time.monotonic() < deadline:
            list(self._read())
        try:
            self._process.wait(max(0.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            self._force_end()
        self._selector.close()
        self._answers.close()
        self._log.close()

    def _force_end(self) -> None:
        if container := self._layout.container:
            with suppress(OSError, subprocess.TimeoutExpired):
                command = [*container.client, "rm", "-f", self._container_name]
                subprocess.run(command, input=b"", capture_output=True, timeout=ENDING_SECONDS, start_new_session=True)
        with suppress(OSError, subprocess.TimeoutExpired):
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait(1.0)

    def _send(self) -> None:
        if self._unsent:
            with suppress(BlockingIOError, BrokenPipeError):  # if it has ended, its output says why
                self._unsent = self._unsent[os.write(self._requests.fileno(), self._unsent) :]

    def _read(self) -> Iterator[bytes]:
        """The lines of answers that have arrived. The log is read along the way, or it would block the ranks."""
        for key, _ in self._selector.select(POLL_SECONDS):
            chunk = os.read(key.fd, LONGEST_LINE)
            self._last_output = time.monotonic()
            *lines, rest = (bytes(key.data) + chunk).split(b"\n")
            if not chunk:
                self._selector.unregister(key.fileobj)
            if not chunk or len(rest) > LONGEST_LINE:
                lines, rest = [*lines, rest], b""
            key.data[:] = rest
            for line in filter(bytes.strip, lines):
                if key.fileobj is self._answers:
                    yield line
                else:
                    self._note_logged(line)

    def _note_logged(self, line: bytes) -> None:
        if found := _TRANSPORT.search(line):
            self._transports.add((found[1] or found[2]).decode())
        elif b"NCCL INFO" not in line and b"--help" not in line:  # Docker ends its errors with a pointer to its help
            self._last_logged = line.strip()

    def _decode_answer(self, line: bytes, doing: str) -> Answer:
        answer = None
        with suppress(msgspec.DecodeError, ValueError):
            answer = msgspec.json.decode(line, type=Answer)
        if answer is None or not 0 <= answer.rank < len(self._layout.gpus):
            raise ProbeError(f"the probe printed something unexpected while {doing}: {line[:80]!r}")
        if answer.error is not None:
            raise ProbeError(f"rank {answer.rank} failed while {doing}: {answer.error}")
        return answer


def _job(layout: Layout, limit: TimeLimit, lock: int | None) -> Job:
    env = {
        "CUDA_VISIBLE_DEVICES": ",".join(dict.fromkeys(layout.uuids)),
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_SUBSYS": "INIT",
    }
    if layout.container or layout.shares_cards:
        env["NCCL_SOCKET_IFNAME"] = "lo"
    envs = []
    for rank in range(len(layout.uuids)):
        # NCCL refuses two ranks on one card unless it believes them to be on different hosts.
        apart = {"NCCL_HOSTID": f"{PROBE_NAME}-{rank}", "NCCL_IB_DISABLE": "1"} if layout.shares_cards else {}
        envs.append(env | apart)
    module = _driver_module()
    return Job(
        program=files("sidecar.probe").joinpath("program.py").read_text("utf-8"),
        name=PROBE_NAME,
        driver_source=files("sidecar.probe").joinpath("native.py").read_text("utf-8"),
        driver_module=module,
        module_path=sys.path if module else [],
        envs=envs,
        lock=None if layout.container else lock,
        seconds=limit.left() + ENDING_SECONDS,
    )


def _driver_module() -> str | None:
    return os.environ.get("SIDECAR_PROBE_MODULE") or None


def _python_arguments() -> list[str]:
    """Isolated from the model's Python settings and packages; unbuffered, so that NCCL's log arrives in time."""
    return ["-I", "-u", *([] if _driver_module() else ["-S"]), "-c", _BOOTSTRAP]


def _native_command(layout: Layout) -> tuple[list[str], dict[str, str]]:
    # A stand-in driver finds its own settings in our environment. Real ranks get the model's alone.
    ours = os.environ if _driver_module() else {}
    env = {name: value for name, value in ours.items() if not name.startswith(("NCCL_", "CUDA_"))} | layout.env
    env = {name: value for name, value in env.items() if name not in _UNWANTED}
    if "LD_LIBRARY_PATH" in env:  # a relative entry would mean this process's folder, which is not the engine's
        env["LD_LIBRARY_PATH"] = ":".join(filter(os.path.isabs, env["LD_LIBRARY_PATH"].split(":")))
    return [sys.executable, *_python_arguments()], env


def _container_command(layout: Layout, container: Container, name: str) -> tuple[list[str], dict[str, str]]:
    """All ranks share one container, as the engine's do, so that they can share memory."""
    command = [*container.client, "run", "--rm", "-i", "--pull=never", "--network=none", "--name", name]
    command += container.gpu_options
    for variable, value in layout.settings.items():
        if variable not in _UNWANTED and not is_secret_name(variable):
            command += ["-e", f"{variable}={value}"]
    command += ["--entrypoint", layout.interpreter or "python3", image_of(container), *_python_arguments()]
    return command, dict(os.environ)
