import subprocess
import sys
from contextlib import closing

import pytest

from sidecar.core.readings import Reading
from sidecar.core.units import MIB
from sidecar.host.isolated import Links, NvmlChild, ReadingRequest, read_host_safely, read_topology
from sidecar.host.processes import identify, is_alive
from tests.support.processes import started, wait_for

PARENT = """
import time
from sidecar.host.isolated import NvmlChild, ReadingRequest
child = NvmlChild()
child.send(ReadingRequest())
print(child.process.pid, flush=True)
time.sleep(120)
"""
STUCK_BINDING = "import os, time\nopen(os.environ['STUCK'], 'w').close()\ntime.sleep(120)\n"


@pytest.fixture
def host(sim, monkeypatch):
    made = sim(5)
    for name, value in made.seams.items():
        monkeypatch.setenv(name, value)
    return made


def ask(child):
    child.send(ReadingRequest())
    return child.receive(Reading, 60)


def test_the_child_answers_each_request_afresh_and_ends_with_its_input(host):
    holder = host.hold(2, 100)
    with closing(NvmlChild()) as child:
        assert ask(child).gpus[2].uses[0].bytes == 100 * MIB
        holder.grow(50)
        assert ask(child).gpus[2].uses[0].bytes == 150 * MIB
        child.process.stdin.close()
        assert child.process.wait(60) == 0


def test_a_stuck_child_dies_with_its_parent(host, tmp_path):
    (tmp_path / "stuck_binding.py").write_text(STUCK_BINDING)
    env = {"PYTHONPATH": str(tmp_path), "SIDECAR_NVML_MODULE": "stuck_binding", "STUCK": str(tmp_path / "stuck")}
    with started([sys.executable, "-c", PARENT], env=host.env | env, stdout=subprocess.PIPE) as parent:
        with parent.stdout:
            child = identify(int(parent.stdout.readline()))
        wait_for((tmp_path / "stuck").exists)
        parent.kill()
        wait_for(lambda: not is_alive(child), "the child's end")


@pytest.mark.parametrize(
    ("fault", "timeout", "cause"),
    [("hang", 1, "did not answer within 1 s"), ("hang-on-load", 1, "did not answer"), ("crash", 60, "signal 6")],
)
def test_a_hang_or_a_crash_costs_only_the_child(host, fault, timeout, cause):
    host.fault(fault)
    assert cause in read_host_safely(timeout).error
    host.fault(fault, on=False)
    assert len(read_host_safely(60).gpus) == 5


def test_what_a_driver_prints_does_not_garble_the_answer(host, tmp_path, monkeypatch):
    (tmp_path / "chatty.py").write_text("import os\nfrom sidecar.sim.nvml import *\nos.write(1, b'WARNING: stub')\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("SIDECAR_NVML_MODULE", "chatty")
    assert len(read_host_safely(60).gpus) == 5


def test_the_child_takes_no_code_from_its_working_folder_or_a_models_env(host, tmp_path, monkeypatch):
    (tmp_path / "msgspec.py").write_text("raise SystemExit(3)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTHONHOME", str(tmp_path))
    assert read_host_safely(60).error is None


def test_an_answer_of_the_wrong_kind_is_an_error(host):
    with closing(NvmlChild()) as child, pytest.raises(OSError, match="garbled"):
        child.send(ReadingRequest())
        child.receive(Links, 60)


def test_the_topology_is_a_table_or_nothing(host):
    assert read_topology(60).splitlines()[1].split() == ["GPU0", "X", "PHB", "PHB", "PHB", "SYS"]
    host.fault("no-driver")
    assert read_topology(60) is None
