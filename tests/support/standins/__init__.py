"""Stand-ins for llama-swap's two programs, for hosts that lack them. The same tests run against the real ones."""

import sys
from pathlib import Path

_SCRIPT = """\
#!{python} -I
import runpy
runpy.run_path({source!r}, run_name="__main__")
"""


def write_standins(folder, python=sys.executable, sources=Path(__file__).parent):
    """Writes `llama-swap` and `vllm-wrapper` into the folder. `python` must be able to import the sidecar."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("llama-swap", "vllm-wrapper"):
        source = sources / f"{name.replace('-', '_')}.py"
        (folder / name).write_text(_SCRIPT.format(python=python, source=str(source)))
        (folder / name).chmod(0o755)
    return folder
