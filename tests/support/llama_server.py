"""The real llama-server, on stand-in GPUs, and what its log says that it took."""

import os
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.processes import free_port, started


def build_devices(folder):
    """Returns the program, and the library that gives it GPUs."""
    program, gcc = shutil.which("llama-server"), shutil.which("gcc")
    prefix = program and Path(program).resolve().parents[1]
    if not (gcc and prefix and any(prefix.glob("conda-meta/llama.cpp-9222-cpu*"))):
        pytest.skip("needs gcc, and the CPU build of llama.cpp 9222 from conda-forge")
    source, library = Path(__file__).with_name("standins") / "ggml_devices.c", folder / "devices.so"
    linking = [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lggml", "-lggml-base"]
    subprocess.run([gcc, "-shared", "-fPIC", f"-I{prefix}/include", "-o", library, source, *linking], check=True)
    return program, library


def loaded(server, arguments, free_mib, env=None):
    """Starts it and ends it. `cards` has the MiB of `model`, `KV`, `RS` and `compute` on each device."""
    program, library = server
    env = os.environ | (env or {}) | {"LD_PRELOAD": str(library), "STANDIN_FREE_MIB": ",".join(map(str, free_mib))}
    command = [
        program,
        *arguments,
        "-lv",
        "4",
        "--no-warmup",
        "--offline",
        "--host",
        "127.0.0.1",
        "--port",
        str(free_port()),
    ]
    log = ""
    with started(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        for line in process.stdout:
            log += line.decode(errors="replace")
            if line.rstrip().endswith(b": model loaded"):
                break
        else:
            return SimpleNamespace(is_up=False, log=log)
    # Its dry runs print the same lines first.
    log = re.sub(r"(?s)fitting params to device memory.*?fitting params to free memory took", "", log)
    cards = [Counter() for _ in free_mib]
    for device, part, size in re.findall(r"CUDA(\d) +(model|KV|RS|compute) buffer size = +([\d.]+) MiB", log):
        cards[int(device)][part] += float(size)
    on_gpus, layers = map(int, re.search(r"offloaded (\d+)/(\d+) layers", log).groups())
    context = int(re.search(r"new slot, n_ctx = (\d+)", log)[1])
    return SimpleNamespace(is_up=True, log=log, cards=cards, context=context, spilled_layers=layers - on_gpus)
