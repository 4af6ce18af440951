"""The files of a simulated host: a virtual environment with vLLM in it, plugins and models."""

import json
import os
import sys
from pathlib import Path

from sidecar.sim.engine.options import VERSION
from sidecar.sim.ledger import FOLDER_VARIABLE

_ENTRY = 'if __name__ == "__main__":\n    from sidecar.sim.engine.server import main\n\n    main({})\n'


def _write(path: Path, text: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


class Installation:
    def __init__(self, prefix: Path, host_folder: Path) -> None:
        base = Path(sys.executable).resolve()
        major, minor, micro = sys.version_info[:3]
        self.site = prefix / f"lib/python{major}.{minor}/site-packages"
        self.python = prefix / "bin/python"
        _write(
            prefix / "pyvenv.cfg",
            f"home = {base.parent}\ninclude-system-site-packages = false\nversion = {major}.{minor}.{micro}\n",
        )
        self.vllm = _write(prefix / "bin/vllm", self._shebang() + "import vllm\n\n" + _ENTRY.format("subcommand=True"))
        self.vllm.chmod(0o755)
        self.python.symlink_to(base)
        (prefix / "bin/python3").symlink_to("python")
        find_host = f"os.environ.setdefault({FOLDER_VARIABLE!r}, {str(host_folder)!r})"
        _write(self.site / "vllm/__init__.py", f"import os\n\n__version__ = {VERSION!r}\n{find_host}\n")
        _write(self.site / "vllm/entrypoints/openai/api_server.py", _ENTRY.format("subcommand=False"))
        _write(self.site / "torch/__init__.py", "from sidecar.sim.engine.cuda import cuda\n")
        self._add_metadata("vllm", VERSION)
        # The simulation's own code comes by a link, which shows the engine none of the sidecar's dependencies.
        (self.site / "sidecar").symlink_to(Path(__file__).resolve().parents[1])

    def _shebang(self) -> str:
        """As pip writes it: through `sh` where the kernel could not take the path."""
        if " " in str(self.python) or len(os.fsencode(self.python)) > 125:
            return f"#!/bin/sh\n'''exec' \"{self.python}\" \"$0\" \"$@\"\n' '''\n"
        return f"#!{self.python}\n"

    def _add_metadata(self, name: str, version: str) -> Path:
        info = self.site / f"{name}-{version}.dist-info"
        _write(info / "METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        return info

    def add_plugin(self, name: str, source: str, version: str) -> Path:
        module = name.replace("-", "_")
        entry_points = self._add_metadata(module, version) / "entry_points.txt"
        _write(entry_points, f"[vllm.general_plugins]\n{name} = {module}:register\n")
        return _write(self.site / f"{module}.py", source)


def plugin_source(*, stray: bool, on_import: bool, tensor_bytes: int) -> str:
    """A plugin that uses CUDA without choosing a device."""
    steps = ["kept.append(torch.cuda.Stream())"] * stray
    steps += [f"kept.append(torch.cuda.caching_allocator_alloc({tensor_bytes}))"] * bool(tensor_bytes)
    body = "".join(f"    {step}\n" for step in steps or ["pass"])
    ending = "set_up()\n\n\ndef register():\n    pass\n" if on_import else "register = set_up\n"
    return f"import torch\n\nkept = []\n\n\ndef set_up():\n{body}\n\n{ending}"


def write_model(folder: Path, weights: int, config: dict[str, object]) -> None:
    """The weights file is sparse: it has the size, and takes no room."""
    _write(folder / "config.json", json.dumps(config, indent=2))
    tensor = {"dtype": "BF16", "shape": [weights // 2], "data_offsets": [0, weights]}
    header = json.dumps({"model.layers.0.mlp.down_proj.weight": tensor}).encode()
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + weights)
