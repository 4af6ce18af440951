"""One GPU and a vLLM on it, real or simulated, behind one interface so that the same tests run on both."""

import os
import random
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import msgspec
import pytest

from sidecar.core.readings import Snapshot
from sidecar.core.units import MIB
from tests.support.http import request
from tests.support.processes import run_sidecar, started

HOLD = """
import ctypes, sys, time
cuda, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) or cuda.cuCtxSetCurrent(context))
assert not cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(int(sys.argv[1])))
print("held", flush=True)
time.sleep(3600)
"""
EARLY_STREAM = "import torch\n\ndef register():\n    global stream\n    stream = torch.cuda.Stream()\n"


class Machine:
    def gpu(self):
        return msgspec.json.decode(run_sidecar("snapshot", env=self.env).stdout, type=Snapshot).gpus[0]

    def command(self, port, *arguments):
        return [*map(str, (*self.serve, "--host", "127.0.0.1", "--port", port, "--served-model-name", "m", *arguments))]


class RealMachine(Machine):
    """`vllm` on PATH, serving SIDECAR_TEST_MODEL with SIDECAR_TEST_VLLM_ARGS on an idle first GPU."""

    tight_mib = 1500  # outside the budget: enough for the engine's context, but not for two strays as well

    def __init__(self, folder):
        vllm, model = shutil.which("vllm"), os.environ.get("SIDECAR_TEST_MODEL")
        if not (vllm and model):
            pytest.skip("needs a GPU, vllm on PATH and SIDECAR_TEST_MODEL")
        self.folder = folder
        self.env = os.environ | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        self.serve = [vllm, "serve", model, *shlex.split(os.environ.get("SIDECAR_TEST_VLLM_ARGS", ""))]

    @contextmanager
    def holding(self, mib):
        with (
            started([sys.executable, "-c", HOLD, mib * MIB], env=self.env, stdout=subprocess.PIPE) as holder,
            holder.stdout,
        ):
            assert holder.stdout.readline() == b"held\n"
            yield holder.pid

    def add_stray_plugin(self):
        """The folder in SIDECAR_TEST_PLUGIN, or else a plugin that makes a CUDA stream as it loads."""
        folder = os.environ.get("SIDECAR_TEST_PLUGIN") or self._written_plugin()
        self.env["PYTHONPATH"] = ":".join(filter(None, (str(folder), self.env.get("PYTHONPATH"))))

    def _written_plugin(self):
        info = self.folder / "plugin" / "early_stream-1.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: early-stream\nVersion: 1\n")
        (info / "entry_points.txt").write_text("[vllm.general_plugins]\nearly_stream = early_stream:register\n")
        (info.parent / "early_stream.py").write_text(EARLY_STREAM)
        return info.parent

    def load(self, url):
        """The statuses of many short prompts, a few long ones, and a few that ask for their prompt's logprobs."""
        tokens, statuses = random.Random(1), []
        for count, length, more in ((256, 200, {}), (4, 30_000, {}), (4, 8000, {"prompt_logprobs": 1})):
            bodies = [
                {"model": "m", "prompt": tokens.choices(range(1000), k=length), "max_tokens": 16, **more}
                for _ in range(count)
            ]
            with ThreadPoolExecutor(count) as pool:
                statuses += pool.map(lambda body: request(f"{url}/v1/completions", body)[0], bodies)
        return set(statuses)


class SimulatedMachine(Machine):
    tight_mib = 1000

    def __init__(self, host):
        self.host = host
        self.env = host.env | {"SIM_LOAD_MIB": "678,3840", "SIM_STEP_SECONDS": "0.3"}
        self.serve = [host.vllm, "serve", host.model("m", weights_mib=4150, layers=8, context=131072)]

    @contextmanager
    def holding(self, mib):
        holder = self.host.hold(0, mib)
        yield holder.pid
        holder.end()

    def add_stray_plugin(self):
        self.host.plugin("stray")

    def load(self, url):
        return {request(f"{url}/v1/completions", {"model": "m", "prompt": "Hello"})[0]}
