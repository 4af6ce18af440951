"""The demo's simulated host and the processes on it. All are removed when `demo_host` exits."""

import http.client
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import IO, TypeVar

from sidecar.core.settings import GuardSetting
from sidecar.core.status import Status
from sidecar.daemon.access import parse_address
from sidecar.diagnosis.status import NoDaemon, fetch_status
from sidecar.host.processes import group_is_alive
from sidecar.sim.host import RTX_3090, SimHost

T = TypeVar("T")

MODEL = "big-model"
CARDS = 8
VALUE = 0.9
WEIGHTS_MIB_A_RANK = 15626
CONTEXT = 65536
COMPANIONS = {  # for the host with one card
    "chat": "vllm serve models/chat",
    "coder": "vllm serve models/coder",
    "small": "llama-server -m models/small.gguf",
}
WARM_UP_MIB = 100  # small, so that the leak has room to show its pace

POLL_SECONDS = 0.1
TIMEOUT_SECONDS = 120.0
STOPPING_SECONDS = 10.0
LOG_LINES_SHOWN = 12

# Variables that would lead a process to the user's own settings, state, GPUs or service manager.
_USERS_OWN = ("SIDECAR_", "SIM_", "CUDA_", "NCCL_", "VLLM_", "NOTIFY_SOCKET", "WATCHDOG_")


class Interrupted(Exception):
    """A signal asked the demo to end."""

    def __init__(self, number: int) -> None:
        self.number = number


class DemoFailed(Exception):
    """A step of the demo did not end as it should."""


class DemoHost:
    """Signals are only acted on in `pause`, so none can come between starting a process and noting it."""

    def __init__(self, sim: SimHost, signals: list[int], token: str | None) -> None:
        self.sim, self.url, self.token = sim, "", token
        self.engine_log = sim.folder / "engine.log"
        self._daemon_log = sim.folder / "daemon.log"
        self._signals = signals
        self._processes: list[subprocess.Popen[bytes]] = []
        self._daemon: subprocess.Popen[bytes] | None = None
        self._engines: dict[str, subprocess.Popen[bytes]] = {}
        self.commands: dict[str, str] = {}
        self._ports: dict[str, int] = {}
        self._env = {name: value for name, value in os.environ.items() if not name.startswith(_USERS_OWN)} | {
            **sim.seams,
            "PATH": f"{sim.vllm.parent}:{os.environ.get('PATH', os.defpath)}",
            "SIDECAR_STATE_DIR": str(sim.folder / "state"),
            "SIDECAR_CONFIG": str(sim.folder / "settings.yaml"),
            "SIDECAR_SWAP_CONFIG": str(sim.folder / "llama-swap.yaml"),
            "SIDECAR_TOKEN": token or "",
            "SIM_LOAD_MIB": str(WARM_UP_MIB),
        }

    def add_big_model(self) -> None:
        self.sim.plugin("patcher")
        self.sim.model(MODEL, CARDS * WEIGHTS_MIB_A_RANK, context=CONTEXT)
        self._write_config({MODEL: f"vllm serve models/{MODEL} -tp {CARDS} --gpu-memory-utilization {VALUE}"})
        self.set_guard("off")

    def add_companions(self) -> None:
        self.sim.model("chat", 6000)
        self.sim.model("coder", 3000)
        self.sim.gguf("small", 1500)
        self._write_config(COMPANIONS, f"groups:\n  all: {{swap: false, members: [{', '.join(COMPANIONS)}]}}\n")
        self.set_guard("auto")

    def _write_config(self, commands: dict[str, str], routing: str = "") -> None:
        entries = ""
        for model, command in commands.items():
            port = self._ports[model] = _free_port()
            self.commands[model] = f"{command} --port {port}"
            entries += f"  {model}:\n    cmd: {self.commands[model]}\n    proxy: http://127.0.0.1:{port}\n"
        (self.sim.folder / "llama-swap.yaml").write_text(f"models:\n{entries}{routing}")

    def set_guard(self, guard: GuardSetting) -> None:
        (self.sim.folder / "settings.yaml").write_text(f'guard: "{guard}"\nsample_interval: 0.5\n')

    def pause(self, seconds: float = POLL_SECONDS) -> None:
        ends = time.monotonic() + seconds
        while not self._signals:
            if self._daemon and self._daemon.poll() is not None:
                raise DemoFailed(f"the daemon ended\n{_tail(self._daemon_log)}")
            if (left := ends - time.monotonic()) <= 0:
                return
            time.sleep(min(left, POLL_SECONDS))
        raise Interrupted(self._signals[0])

    def until(self, condition: Callable[[], T | None], what: str) -> T:
        ends = time.monotonic() + TIMEOUT_SECONDS
        while not (found := condition()):
            if time.monotonic() > ends:
                raise DemoFailed(f"gave up waiting for {what}")
            self.pause()
        return found

    def status_when(self, condition: Callable[[Status], object], what: str) -> Status:
        def matching() -> Status | None:
            with suppress(NoDaemon):
                status = fetch_status(self.url, self.token)
                return status if condition(status) else None
            return None

        return self.until(matching, what)

    def start_daemon(self, listen: str) -> None:
        with self._daemon_log.open("wb") as log:
            self._daemon = self._start(["serve", "--listen", listen], log)
        found = self.until(
            lambda: re.search(rb"Listening on http://(\S+)\n", self._daemon_log.read_bytes()), "the daemon"
        )
        self.url = parse_address(found[1].decode()).local_url
        self.status_when(lambda status: status.gpus, "the daemon's first sample")

    def show_plan(self, *models: str) -> None:
        """Runs `sidecar plan`, which writes where the demo does."""
        process = self._start(["plan", *models], None)
        self.until(lambda: process.poll() is not None, "the plan")
        if process.returncode:
            raise DemoFailed(f"`sidecar plan` ended with status {process.returncode}")

    def launch(self, model: str, step_seconds: float, *options: str) -> int:
        """Starts the model as llama-swap would, and gives its PID. The daemon reads a log that is a file."""
        self._env["SIM_STEP_SECONDS"] = str(step_seconds)
        self.engine_log.unlink(missing_ok=True)
        with self.engine_log.open("wb") as log:
            arguments = ["exec", "--model", model, *options, "--", *self.commands[model].split()]
            self._engines[model] = self._start(arguments, log)
        return self._engines[model].pid

    def comes_up(self, model: str) -> bool:
        """Waits until the model answers, or has ended."""

        def answers() -> bool:
            with suppress(DemoFailed):
                self.ask_engine(model, "/health")
                return True
            return False

        self.until(lambda: self._engines[model].poll() is not None or answers(), f"the start of {model}")
        return self._engines[model].poll() is None

    def log_lines(self, part: str) -> list[str]:
        """Those of the latest launch that hold `part`."""
        return [line for line in self.engine_log.read_text(errors="replace").splitlines() if part in line]

    def ask_engine(self, model: str, path: str, body: bytes | None = None) -> None:
        address = ("127.0.0.1", self._ports[model])
        try:
            with closing(http.client.HTTPConnection(*address, timeout=STOPPING_SECONDS)) as connection:
                connection.request("POST" if body else "GET", path, body)
                if (status := connection.getresponse().status) != 200:
                    raise self.engine_fault(f"the engine answered {path} with {status}")
        except (OSError, http.client.HTTPException) as error:
            raise self.engine_fault(f"the engine did not answer {path}: {error}") from None

    def engine_fault(self, problem: str) -> DemoFailed:
        return DemoFailed(f"{problem}\n{_tail(self.engine_log)}")

    def stop_engines(self) -> None:
        while self._engines:
            self._end(self._engines.popitem()[1])

    def close(self) -> None:
        for process in self._processes[::-1]:
            self._end(process)

    def _start(self, arguments: list[str], output: IO[bytes] | None) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            [sys.executable, "-m", "sidecar", *arguments],
            cwd=self.sim.folder,
            env=self._env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        self._processes.append(process)
        return process

    def _end(self, process: subprocess.Popen[bytes]) -> None:
        self._processes.remove(process)
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOPPING_SECONDS)
        ends = time.monotonic() + STOPPING_SECONDS
        while group_is_alive(process.pid) and time.monotonic() < ends:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            time.sleep(0.01)
        process.poll()


@contextmanager
def demo_host(cards: int, token: str | None = None) -> Iterator[DemoHost]:
    signals: list[int] = []
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            stack.callback(signal.signal, number, signal.signal(number, lambda caught, _: signals.append(caught)))
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="sidecar-demo-"))
        sim = stack.enter_context(SimHost(folder, [RTX_3090] * cards))
        yield stack.enter_context(closing(DemoHost(sim, signals, token)))


def _free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port: int = listener.getsockname()[1]
        return port


def _tail(log: Path) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-LOG_LINES_SHOWN:])
