import os
import subprocess
import sys

import pytest

from sidecar.core.readings import ProcessId
from sidecar.host import processes
from sidecar.host.processes import ProcessReader, identify, is_alive, read_process
from tests.support.processes import started, wait_for

RENAMING = """
import sys
from sidecar.sim.titles import set_title
for line in sys.stdin:
    set_title(line.strip())
    print(flush=True)
"""


@pytest.mark.parametrize(
    ("title", "name"),
    [
        ("VLLM::Worker_TP3", "VLLM::Worker_TP3"),
        ("a) S 1 (b", "a) S 1 (b"),
        ("Isolated Web Content --child 3", "Isolated Web Content"),
        ("\x1b[2Jred\n", "\\x1b[2Jred\\n"),
        ("é" * 9, "é" * 9),
    ],
)
def test_a_name_is_whole_and_printable(sim, title, name):
    assert read_process(sim().hold(0, 1, name=title).pid).name == name


def test_a_reader_notices_each_renaming():
    reader, pipe = ProcessReader(), subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", RENAMING], stdin=pipe, stdout=pipe, text=True) as child:
        for title in ("VLLM::Worker", "VLLM::Worker_TP0", "VLLM::Worker_TP0_EP0"):
            print(title, file=child.stdin, flush=True)
            child.stdout.readline()
            assert reader.read([child.pid])[child.pid].name == title


def test_a_reader_notices_that_an_ancestor_has_gone():
    reader = ProcessReader()
    with started(["sh", "-c", "sh -c 'sleep 60 & echo $!; wait' & wait"], stdout=subprocess.PIPE) as top:
        with top.stdout:
            pid = int(top.stdout.readline())
        assert reader.read([pid])[pid].ancestors[1].pid == top.pid
        top.kill()
        top.wait()
        orphan = reader.read([pid])[pid]
        assert top.pid not in [ancestor.pid for ancestor in orphan.ancestors]
        assert orphan.group == top.pid


def test_a_reused_pid_inherits_nothing(monkeypatch):
    files = {}
    monkeypatch.setattr(processes, "_read", lambda pid, name: files.get(name))
    reader, container = ProcessReader(), "ab" * 32
    files.update(stat=b"7 (a) S 0 7" + b" 1" * 16 + b" 100", cgroup=f"0::/docker-{container}.scope\n".encode())
    first = reader.read([7])[7]
    files.update(stat=b"7 (a) S 0 7" + b" 1" * 16 + b" 900", cgroup=b"0::/user.slice\n")
    second = reader.read([7])[7]
    assert (first.container, second.container) == (container, None)
    assert first.id != second.id


def test_a_zombie_is_not_alive_and_nor_is_another_start():
    with subprocess.Popen(["sleep", "60"]) as child:
        identity = identify(child.pid)
        assert is_alive(identity)
        assert not is_alive(ProcessId(child.pid, identity.start + 1))
        child.kill()
        wait_for(lambda: not is_alive(identity))
        assert os.path.exists(f"/proc/{child.pid}")
