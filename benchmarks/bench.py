"""What every part works with: the installed product, the stand-ins, and a scratch folder."""

import os
import shutil
import subprocess
import sys
import tempfile
import venv
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from benchmarks.report import Unmeasured
from sidecar.host.isolated import read_host_safely
from sidecar.sim.host import RTX_3090, SimHost

PROJECT = Path(__file__).resolve().parents[1]
STANDINS = PROJECT / "benchmarks" / "standins"
STANDIN_GPUS = 8


@dataclass
class Bench:
    """Each piece is made on first use."""

    folder: Path
    scale: float
    installs: bool
    host_nvml: bool
    torch_python: str

    def scaled(self, full: int, least: int = 1) -> int:
        return max(least, round(full * self.scale))

    def scratch(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    @cached_property
    def python(self) -> Path:
        """The interpreter that has the sidecar."""
        return self._install("product", str(PROJECT)) / "python" if self.installs else Path(sys.executable)

    @cached_property
    def sidecar(self) -> list[str]:
        script = self.python.with_name("sidecar")
        return [str(script)] if script.exists() else [str(self.python), "-m", "sidecar"]

    @cached_property
    def exporter(self) -> str:
        if self.installs:
            return str(self._install("exporter", "nvitop-exporter") / "nvitop-exporter")
        if found := shutil.which("nvitop-exporter"):
            return found
        raise Unmeasured("nvitop-exporter is not on PATH")

    @cached_property
    def engine_files(self) -> SimHost:
        """A vLLM installation and model folders, with the light engine as its `vllm`."""
        host = SimHost(self.folder / "engine", [RTX_3090])
        host.vllm.write_text(f"#!{host.python}\n{(STANDINS / 'engine.py').read_text()}")
        return host

    @cached_property
    def standin_nvml(self) -> Path:
        """The folder that has the library."""
        if not (compiler := shutil.which("gcc") or shutil.which("cc")):
            raise Unmeasured("the stand-in for NVML needs a C compiler")
        library = self.scratch() / "libnvidia-ml.so.1"
        _run([compiler, "-O2", "-shared", "-fPIC", "-o", str(library), str(STANDINS / "nvml.c")])
        return library.parent

    @cached_property
    def host_gpus(self) -> int:
        reading = read_host_safely()
        if not reading.gpus:
            raise Unmeasured(f"no GPU can be read: {reading.error or 'there is none'}")
        return len(reading.gpus)

    def _install(self, name: str, package: str) -> Path:
        """Into an environment that has nothing else, since even setuptools slows `python -c pass`."""
        venv.create(self.folder / name, symlinks=True)
        python = str(self.folder / name / "bin" / "python")
        if uv := shutil.which("uv"):
            options = ["--compile-bytecode", "--link-mode=copy", "--refresh-package=llama-swap-sidecar"]
            _run([uv, "pip", "install", "--python", python, *options, package])
        else:
            _run([sys.executable, "-m", "pip", "--python", python, "install", "--compile", package])
        return Path(python).parent


def clean_env() -> dict[str, str]:
    """This process's environment, without what would steer Python or the sidecar."""
    dropped = ("PYTHON", "SIDECAR_", "CUDA_VISIBLE_DEVICES", "NOTIFY_SOCKET")
    return {name: value for name, value in os.environ.items() if not name.startswith(dropped)}


def _run(command: list[str]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise Unmeasured(f"`{' '.join(command)}` failed: {done.stderr[-300:]}")
