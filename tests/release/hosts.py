"""The hosts whose files are in `tests/data/release`, and how those files are put back to work.

These tests see the product only as users do: through its commands, HTTP and files, on a simulated host.
"""

import difflib
import os
import re
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

from sidecar.sim.host import H100, RTX_3090, SimHost
from tests.support.processes import run_sidecar

DATA = Path(__file__).parent.parent / "data" / "release"
# Where the release ran. The root is as long as a temporary folder's path, so lines wrap alike in both.
RECORDED_ROOT = "/srv/llama-hosts"
RECORDED_PREFIX = "/srv/sidecar"
STORED = ("llama-swap.yaml", "settings.yaml", "state/llama-swap.yaml", "state/sidecar-launch", "state/state.db")

CARDS = {"desktop": [RTX_3090], "eight-cards": [RTX_3090] * 8, "server": [H100] * 2}
WEIGHTS_MIB = {
    "desktop": {"chat": 14_000, "small": 3_000, "huge": 30_000},
    "eight-cards": {"big": 8 * 15_626},
    "server": {"edge": 4_000, "pair": 16_000, "clean": 8_000},
}


class Host:
    """A simulated host under `root`, with its models and plugins but no holders."""

    def __init__(self, name, root, sim):
        self.name, self.root, self.sim = name, root, sim
        for model, weights in WEIGHTS_MIB[name].items():
            sim.model(model, weights)
        if name == "eight-cards":
            sim.plugin("patcher")
        self.env = sim.seams | {
            "PATH": "/usr/bin:/bin",
            "LANG": "C.UTF-8",
            "TZ": "UTC",
            "SIDECAR_STATE_DIR": str(root / "state"),
            "SIDECAR_CONFIG": str(root / "settings.yaml"),
            "SIDECAR_SWAP_CONFIG": str(root / "llama-swap.yaml"),
        }

    def add_holders(self):
        if self.name == "desktop":
            self.sim.hold(0, 1800, name="Xorg", graphics=True)
            self.sim.hold(0, 700, name="whisper")

    def run(self, *arguments, **variables):
        return run_sidecar(*arguments, env=self.env | variables, cwd=self.root)

    def stored(self, name):
        return DATA / self.name / name

    def relocated(self, text):
        text = text.replace(f"{RECORDED_PREFIX}/bin/python", sys.executable).replace(RECORDED_PREFIX, sys.prefix)
        return text.replace(RECORDED_ROOT, str(self.root))

    def as_recorded(self, text):
        return text.replace(str(self.root), RECORDED_ROOT)


@contextmanager
def restored(name):
    """The host as the release left it, with the package upgraded in place. Only the paths in its files are changed."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, SimHost(Path(folder, "host"), CARDS[name]) as sim:
        host = Host(name, Path(folder), sim)
        (host.root / "state").mkdir(mode=0o700)
        for file in STORED[:-1]:
            (host.root / file).write_text(host.relocated(host.stored(file).read_text()))
        (host.root / "state/sidecar-launch").chmod(0o700)
        with closing(sqlite3.connect(shutil.copy(host.stored(STORED[-1]), host.root / "state"))) as database, database:
            paths = (RECORDED_ROOT, folder)
            database.execute("UPDATE launches SET record = CAST(replace(CAST(record AS TEXT), ?, ?) AS BLOB)", paths)
            database.execute("UPDATE cache SET key = replace(key, ?, ?)", paths)
        yield host


def without_guard_version(text):
    """The guard's folder is named after its source."""
    return re.sub(r"/guard/[0-9a-f]{8}", "/guard/VERSION", text)


def assert_as_expected(text, file):
    """With REWRITE_EXPECTED=1 in the environment, writes the file instead."""
    assert "\\n" not in text, "a line break was printed as an escape"
    if os.environ.get("REWRITE_EXPECTED") == "1":
        file.parent.mkdir(exist_ok=True)
        file.write_text(text, encoding="utf-8")
    lines = difflib.unified_diff(file.read_text(encoding="utf-8").splitlines(), text.splitlines(), lineterm="")
    difference = "\n".join(list(lines)[2:])
    assert not difference, f"{file} differs; if that is meant, run this with REWRITE_EXPECTED=1\n{difference}"
