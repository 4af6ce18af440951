"""A host as a user has it: GPUs, both config files and a state folder."""

import re
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import yaml

from benchmarks.bench import STANDIN_GPUS, Bench, clean_env
from sidecar.core.records import LaunchRecord
from sidecar.state.store import Store
from tests.support.daemon import Daemon, running_daemon
from tests.support.processes import free_port, read_log

MODELS = 30
SAMPLE_INTERVAL = 2.0  # the default
_WEIGHTS_MIB_A_RANK = 12_000


class Host:
    def __init__(
        self, bench: Bench, *, models: int = MODELS, ranks: int | None = None, host_nvml: bool = False
    ) -> None:
        """By default each model takes all the GPUs."""
        self._bench = bench
        self.folder = bench.scratch()
        self.state, self.config = self.folder / "state", self.folder / "llama-swap.yaml"
        self.models = [f"model-{number}" for number in range(models)]
        self.gpus = bench.host_gpus if host_nvml else STANDIN_GPUS
        self.ranks = ranks or min(self.gpus, STANDIN_GPUS)
        self.host_nvml = host_nvml
        self._weights = bench.engine_files.model(f"tp{self.ranks}", self.ranks * _WEIGHTS_MIB_A_RANK)
        self._port = free_port()
        settings, users = self.folder / "settings.yaml", self.folder / "users"
        users.write_bytes(bytes(4096))
        settings.write_text(f"swap_config: {self.config}\nmode: fit\nmodels:\n  model-0:\n    guard: auto\n")
        entries = {model: {"cmd": shlex.join(self._command("${PORT}")), "ttl": 3600} for model in self.models}
        self.config.write_text(yaml.safe_dump({"startPort": free_port(), "models": entries}))
        self.env = clean_env() | {
            "SIDECAR_STATE_DIR": str(self.state),
            "SIDECAR_CONFIG": str(settings),
            "STANDIN_USERS": str(users),
        }
        if not host_nvml:
            self.env["LD_LIBRARY_PATH"] = str(bench.standin_nvml)

    def mix(self, routing: dict[str, object]) -> None:
        """Gives each model its own files, small enough to share a card. Every third is for llama.cpp."""
        files, entries = self._bench.engine_files, {}
        for number, model in enumerate(self.models):
            size = 1000 + 70 * (number % 50)
            if number % 3 == 2:
                command = [str(files.llama_server), "-m", str(files.gguf(model, size)), "--port", "${PORT}"]
                command += ["-c", "4096"] * (number % 2)
            else:
                command = self._command("${PORT}", files.model(model, self.ranks * size))
            entries[model] = {"cmd": shlex.join(command)}
        self._weights = files.folder / "models" / self.models[0]
        self.config.write_text(yaml.safe_dump({"startPort": free_port(), "models": entries, **routing}))

    @property
    def nvml(self) -> str:
        return "this host's NVML" if self.host_nvml else "a stand-in NVML"

    @property
    def engine(self) -> list[str]:
        return self._command(str(self._port))

    def wrapped(self, model: str) -> list[str]:
        return [*self._bench.sidecar, "exec", "--model", model, "--", *self.engine]

    def run(self, *arguments: str) -> bytes:
        """Runs a `sidecar` command."""
        done = subprocess.run([*self._bench.sidecar, *arguments], env=self.env, cwd=self.folder, capture_output=True)
        if done.returncode > 1 or not done.stdout:  # 1 only says that something does not fit
            raise RuntimeError(f"`sidecar {' '.join(arguments)}` failed: {done.stderr.decode(errors='replace')}")
        return done.stdout

    @contextmanager
    def daemon(self) -> Iterator[Daemon]:
        with running_daemon(env=self.env, command=self._bench.sidecar) as daemon:
            yield daemon

    def launches(self) -> list[LaunchRecord]:
        """Newest first."""
        with closing(Store(str(self.state))) as store:
            return store.launches(limit=10_000)

    def check_planned(self, count: int) -> None:
        """A wrapper that gives up is quick too, and must not be timed as one that works."""
        launches = self.launches()
        is_planned = all(each.plan and each.plan.gpus and each.plan.verdict != "passthrough" for each in launches)
        if not (launches and launches[0].id == count and is_planned):
            raise RuntimeError(f"not all of the {count} launches were planned and recorded")

    def _command(self, port: str, weights: Path | None = None) -> list[str]:
        flags = ["--port", port, "--tensor-parallel-size", str(self.ranks), "--gpu-memory-utilization", "0.9"]
        return [str(self._bench.engine_files.vllm), "serve", str(weights or self._weights), *flags]


def times_in(output: str | Path, event: str) -> list[float]:
    """When the engine says that it `started` or `freed` its memory, on the monotonic clock."""
    text = output if isinstance(output, str) else read_log(output)
    return [float(time) for time in re.findall(rf"^{event} at (\S+)\n", text, re.MULTILINE)]
