"""The benchmark runs, in a tiny version. Its figures are not judged here."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")


def benchmark(*arguments, env=None):
    command = [sys.executable, "-m", "benchmarks", "--no-install", "--scale", "0.002", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[2], env=env, capture_output=True, text=True, timeout=170)


@pytest.mark.parametrize(
    ("part", "figures"),
    [
        ("exec", 3),
        ("handover", 1),
        ("daemon", 2),
        ("status", 1),
        ("swaps", 1),
        ("month", 1),
        ("scaling", 2),
        ("combinations", 2),
        ("sharing", 3),
        ("gguf", 1),
    ],
)
def test_each_part_gives_its_figures(part, figures):
    done = benchmark(part)
    assert done.returncode == 0, done.stderr
    rows = [line.strip("| ").split(" | ") for line in done.stdout.splitlines()[2:] if line.startswith("|")]
    assert len(rows) >= figures
    for _, figure, target, result, method in rows[:figures]:
        assert any(map(str.isdigit, figure)) and target and method
        assert result in ("met", "**missed**")


def test_the_daemon_on_the_hosts_own_gpus_asks_for_llama_swap(sim, tmp_path):
    done = benchmark("daemon", "--host-nvml", env=sim().env | {"PATH": str(tmp_path), "LLAMA_SWAP": ""})
    assert done.returncode == 0, done.stderr
    assert "not measured | with --host-nvml it needs llama-swap on PATH" in done.stdout


def test_an_unknown_part_is_refused():
    done = benchmark("warp")
    assert done.returncode == 2
    assert "no part 'warp'" in done.stderr
