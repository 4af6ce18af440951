"""A GPU host made of real processes and files, for the demo and the tests.

    with SimHost(folder, [RTX_3090] * 8) as host:      # or H100, or card(gib=16)
        host.plugin("genesis")                         # leaves 330 MiB on the first GPU in each engine process
        desktop = host.hold(0, 1800, name="Xorg", graphics=True)    # .pid, .grow(mib), .end()
        model = host.model("big", weights_mib=8 * 15626)
        Popen([host.vllm, "serve", model, "-tp", "8", "--port", "8001"], env=host.env)
        Popen([host.llama_server, "-m", host.gguf("small", weights_mib=4000), "--port", "8002"], env=host.env)

Whatever runs under `host.env` sees these GPUs; for this process, set the variables in `host.seams`.
`host.python -m vllm.entrypoints.openai.api_server --model M` works too. `host.gpus` has `free(gpu)` and
`holdings(gpu)`.

The engine follows vLLM 0.20.2. Each rank takes a context (300 MiB on a 3090) and, with several ranks, NCCL's 100.
It checks that its budget (0.92 by default) is free, and fills it with weights, 600 MiB of activations and KV. The first
completion takes 500 MiB more, or ends the engine. With one GPU the engine core computes, unless
`--distributed-executor-backend mp` is given. Flags that vLLM lacks are refused. SIGKILL of the API server leaves the
rest as orphans.

With `vllm_version="0.35.0"` it sizes itself: it checks nothing, has no default value, and gives the cache what is free
after its warm-up, less its activations and a margin of 1 GiB, or what a written value allows if that is less.

    GET  /health /v1/models /metrics
    POST /v1/completions /v1/chat/completions   adds "argv", "gpu_memory_utilization", "kv_tokens", "max_model_len"
    POST /sleep /wake_up, GET /is_sleeping      as in vLLM, with VLLM_SERVER_DEV_MODE=1 and --enable-sleep-mode
    GET  /sim/grow?rank=0&mib=64                a negative size shrinks; one that does not fit ends the engine
    GET  /sim/stray?rank=1&device=0&mib=330     a late context on a visible device; without `rank`, the API server's

    SIM_STEP_SECONDS      a pause before each of five steps: contexts, the start check, weights, profiling, KV
    SIM_STOP_SECONDS      from SIGTERM to the API server's exit
    SIM_LINGER_SECONDS    how long the engine core and workers outlive it
    SIM_LOAD_MIB          the first completion's allocations on each rank ("200,200,100")
    SIM_ACTIVATION_MIB    a rank's activations (600)
    SIM_STRAY_MIB         a stray on the first GPU in each process that does not compute there; no guard removes it
    SIM_FLOOD_MIB         this much log at the start
    SIM_CRASH_WITH_GUARD  the start fails with a CUDA error if the guard is loaded
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from sidecar.core.units import GIB, MIB
from sidecar.host.nvml import MODULE_VARIABLE
from sidecar.sim.gguf import write_llama
from sidecar.sim.gpus import FOLDER_VARIABLE, Card, SimGpus

RTX_3090 = Card("NVIDIA GeForce RTX 3090", total=25_295_323_136, reserved=24 * GIB - 25_295_323_136)
H100 = Card("NVIDIA H100 80GB HBM3", 85_017_493_504, 480 * MIB, capability=(9, 0), context=588 * MIB, nccl=400 * MIB)

FAULTS = (
    *("no-driver", "mismatch", "old-driver", "hang", "hang-on-load", "crash", "lost"),
    *("unified", "no-process-memory", "mig", "foreign-pids"),
    *("probe-missing", "probe-hang", "probe-crash", "probe-rubbish", "probe-stray"),
    *("p2p-hang", "p2p-wrong", "roomy-nccl"),
)
_IDLE = "import sys; from sidecar.sim.titles import idle_as; idle_as(sys.argv[1])"
_ENTRY = 'if __name__ == "__main__":\n    from sidecar.sim.engine.server import main\n\n    main({})\n'
_LLAMA_SERVER = "from sidecar.sim.llama_server import main\n\nmain()\n"
_CLOSING_SECONDS = 10


def card(gib: float) -> Card:
    """A card whose CUDA total is `gib`. `Card` itself, or `RTX_3090._replace(...)`, sets the rest."""
    return Card("Simulated GPU", int(gib * GIB), reserved=400 * MIB)


class Holder:
    """Another program that holds GPU memory."""

    def __init__(self, host: "SimHost", gpu: int, name: str, kind: str) -> None:
        self._gpus, self._gpu, self._kind = host.gpus, gpu, kind
        self.process = subprocess.Popen(
            [host.python, "-I", "-c", _IDLE, name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self.pid = self.process.pid
        if self.process.stdout:
            self.process.stdout.readline()

    def grow(self, mib: float) -> None:
        """A negative size shrinks. Raises `OutOfMemory`."""
        self._gpus.allocate(self._gpu, int(mib * MIB), pid=self.pid, kind=self._kind)

    def end(self) -> None:
        with self.process:
            self.process.kill()


class SimHost:
    def __init__(self, folder: str | os.PathLike[str], cards: Sequence[Card], vllm_version: str = "0.20.2") -> None:
        self.folder = Path(folder).absolute()
        self.gpus = SimGpus.create(str(self.folder), cards)
        self.python = self.folder / "venv/bin/python"
        self.site = self.folder / f"venv/lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
        _write_venv(self.python, self.site)
        _write_vllm(self.site, vllm_version, self.folder)
        self.vllm = _write_program(self.python, "vllm", "import vllm\n\n" + _ENTRY.format("subcommand=True"))
        self.llama_server = _write_program(self.python, "llama-server", _LLAMA_SERVER)
        self.seams = {
            FOLDER_VARIABLE: str(self.folder),
            MODULE_VARIABLE: "sidecar.sim.nvml",
            "SIDECAR_PROBE_MODULE": "sidecar.sim.probe",
        }
        self.env = {**os.environ, **self.seams}
        self._holders: list[Holder] = []

    def __enter__(self) -> "SimHost":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def model(self, name: str, weights_mib: float, layers: int = 32, *, context: int = 8192, **config: object) -> Path:
        """A Llama's folder, by default with 128 KiB of KV a token over all ranks. `config` goes into config.json."""
        llama: dict[str, object] = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "torch_dtype": "bfloat16",
            "hidden_size": 4096,
            "intermediate_size": 14336,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "num_hidden_layers": layers,
            "max_position_embeddings": context,
            "vocab_size": 32000,
        }
        folder = self.folder / "models" / name
        _write_model(folder, int(weights_mib * MIB), llama | config)
        return folder

    def gguf(self, name: str, weights_mib: float, *, context: int = 131072) -> Path:
        """A Llama for `llama_server`, with 128 KiB of KV a token."""
        return write_llama(self.folder / "models" / f"{name}.gguf", int(weights_mib * MIB), layers=32, context=context)

    def plugin(
        self,
        name: str,
        stray: bool = True,
        *,
        on_import: bool = False,
        tensor_mib: int = 0,
        source: str | None = None,
        version: str = "1.0",
    ) -> Path:
        """Installs a third-party plugin. It makes its stream, and its tensor, when it is called or imported.

        `source` replaces its code, and must define `register`.
        """
        source = source or _plugin_source(stray=stray, on_import=on_import, tensor_bytes=tensor_mib * MIB)
        module = name.replace("-", "_")
        entry_points = _write_metadata(self.site, module, version) / "entry_points.txt"
        _write(entry_points, f"[vllm.general_plugins]\n{name} = {module}:register\n")
        return _write(self.site / f"{module}.py", source)

    def hold(self, gpu: int, mib: float, name: str = "python", graphics: bool = False, hidden: bool = False) -> Holder:
        """Starts a process that holds memory. A hidden one is in none of NVML's lists."""
        holder = Holder(self, gpu, name, "hidden" if hidden else "graphics" if graphics else "compute")
        self._holders.append(holder)
        holder.grow(mib)
        return holder

    def fault(self, name: str, on: bool = True) -> None:
        """One of `FAULTS`, in NVML or the probe: engines are not affected. `lost` takes GPU 0, and `lost-N` another."""
        if name not in FAULTS and not name.removeprefix("lost-").isdigit():
            raise ValueError(f"there is no fault {name!r}; there are {', '.join(FAULTS)}")
        self.gpus.set_fault(name, on)

    def close(self) -> None:
        """Ends this host's holders and engines, and unblocks any call that hangs in its NVML."""
        for holder in self._holders:
            holder.end()
        with suppress(FileNotFoundError):  # the folder has been removed
            self.gpus.set_fault("closed", True)
            self.fault("hang", False)
            self.fault("hang-on-load", False)
            deadline = time.monotonic() + _CLOSING_SECONDS
            while (pids := self.gpus.engine_pids()) and time.monotonic() < deadline:
                for pid in pids:
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                time.sleep(0.01)


def _write(path: Path, text: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def _write_venv(python: Path, site: Path) -> None:
    """A virtual environment in which `torch` is the simulated one."""
    base = Path(sys.executable).resolve()
    version = ".".join(map(str, sys.version_info[:3]))
    settings = f"home = {base.parent}\ninclude-system-site-packages = false\nversion = {version}\n"
    _write(python.parents[1] / "pyvenv.cfg", settings)
    python.parent.mkdir()
    python.symlink_to(base)
    python.with_name("python3").symlink_to("python")
    _write(site / "torch/__init__.py", "from sidecar.sim.engine.cuda import cuda\n")
    # The simulation's own code comes by a link, which shows the engine none of the sidecar's dependencies.
    (site / "sidecar").symlink_to(Path(__file__).resolve().parents[1])


def _write_vllm(site: Path, version: str, host_folder: Path) -> None:
    find_host = f"os.environ.setdefault({FOLDER_VARIABLE!r}, {str(host_folder)!r})"
    _write(site / "vllm/__init__.py", f"import os\n\n__version__ = {version!r}\n{find_host}\n")
    _write(site / "vllm/entrypoints/openai/api_server.py", _ENTRY.format("subcommand=False"))
    _write_metadata(site, "vllm", version)


def _write_metadata(site: Path, name: str, version: str) -> Path:
    info = site / f"{name}-{version}.dist-info"
    _write(info / "METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    return info


def _write_program(python: Path, name: str, code: str) -> Path:
    """As pip writes it: through `sh` where the kernel could not take the path."""
    shebang = f"#!{python}\n"
    if " " in str(python) or len(os.fsencode(python)) > 125:
        shebang = f"#!/bin/sh\n'''exec' \"{python}\" \"$0\" \"$@\"\n' '''\n"
    program = _write(python.with_name(name), shebang + code)
    program.chmod(0o755)
    return program


def _plugin_source(*, stray: bool, on_import: bool, tensor_bytes: int) -> str:
    """A plugin that uses CUDA without choosing a device."""
    steps = ["kept.append(torch.cuda.Stream())"] if stray else []
    if tensor_bytes:
        steps.append(f"kept.append(torch.cuda.caching_allocator_alloc({tensor_bytes}))")
    body = "".join(f"    {step}\n" for step in steps or ["pass"])
    ending = "set_up()\n\n\ndef register():\n    pass\n" if on_import else "register = set_up\n"
    return f"import torch\n\nkept = []\n\n\ndef set_up():\n{body}\n\n{ending}"


def _write_model(folder: Path, weights: int, config: dict[str, object]) -> None:
    """The weights file is sparse: it has the size, and takes no room."""
    _write(folder / "config.json", json.dumps(config, indent=2))
    tensor = {"dtype": "BF16", "shape": [weights // 2], "data_offsets": [0, weights]}
    header = json.dumps({"model.layers.0.mlp.down_proj.weight": tensor}).encode()
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + weights)
