"""The real ctypes layer, against C stand-ins for libcuda and libnccl."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from sidecar.core.launches import Container, EngineArgs, Installation
from sidecar.core.units import MIB
from sidecar.host.processes import is_alive
from sidecar.probe.turn import cancel_probes
from tests.support.probes import launch_on, probe_command, probe_processes, run_probe, state
from tests.support.processes import started, wait_for

SOURCES = Path(__file__).parent / "standins"

# Like Docker's, this client hands on only the `-e` variables and its stdin.
CLIENT = """
import json, os, sys
log, isolation, words = sys.argv[1], sys.argv[2].split(), sys.argv[3:]
json.dump(words, open(log, "w"))
at = words.index("--entrypoint")
if words[at + 2] == "absent":
    sys.exit("docker: Error response from daemon: No such image: absent\\n\\nRun 'docker run --help' for more")
env = dict(words[i + 1].split("=", 1) for i in range(at) if words[i] == "-e")
command = [*isolation, words[at + 1], *words[at + 3:]]
os.execve(command[0], command, env | {"SIM_HOST": os.environ["SIM_HOST"]})
"""


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    folder = tmp_path_factory.mktemp("libraries")
    build = ["gcc", "-O2", "-w", "-shared", "-fPIC", "-o"]
    subprocess.run([*build, folder / "libcuda.so.1", SOURCES / "cuda.c", "-Wl,-soname,libcuda.so.1"], check=True)
    subprocess.run([*build, folder / "own-nccl.so", SOURCES / "nccl.c", folder / "libcuda.so.1"], check=True)
    return folder


@pytest.fixture
def native(host, libraries, monkeypatch):
    monkeypatch.delenv("SIDECAR_PROBE_MODULE")

    def make(gpus, env=None, **fields):
        installed = Installation(interpreter=sys.executable, nccl_library=str(libraries / "own-nccl.so"))
        env = {"LD_LIBRARY_PATH": str(libraries), "SIM_HOST": str(host.folder)} | (env or {})
        return launch_on(gpus, env, installation=installed, **fields)

    return make


@pytest.fixture
def in_container(native, tmp_path):
    def make(image="sha256:abc", isolation="", env=None):
        client = [sys.executable, "-c", CLIENT, str(tmp_path / "client.json"), isolation]
        container = Container(client=client, image="vllm:latest", image_id=image, gpu_options=["--gpus", "all"])
        return native([0, 1], env, launcher="container", container=container)

    return make


def steps(result):
    sizes = [(rank.context, rank.after_init, rank.after_all_reduce, rank.total) for rank in result.ranks]
    return [[size and size // MIB for size in rank] for rank in sizes]


def nothing_is_left(host):
    return not probe_processes() and not any(host.gpus.holdings(gpu) for gpu in range(4))


def test_two_ranks_report_each_step_without_the_test_buffers(host, native):
    result = run_probe(native([2, 1]))
    assert result.error is None
    assert [rank.gpu for rank in result.ranks] == [2, 1]
    assert steps(result) == [[518, 732, 918, 918]] * 2
    assert (result.nccl, result.transport, result.p2p_broken) == ("2.28.9", "P2P", False)
    assert result.latency > 0
    assert result.bandwidth > 0
    assert nothing_is_left(host)


def test_it_makes_as_many_communicators_as_the_engine(native):
    assert steps(run_probe(native([0, 1, 2, 3], args=EngineArgs(tp=2, pp=2)))) == [[518, 732, 918, 934]] * 4


def test_one_rank_needs_no_nccl(native):
    assert steps(run_probe(native([3], {"VLLM_NCCL_SO_PATH": "/absent"}))) == [[518, None, None, 518]]


def test_ranks_can_share_a_card(native):
    result = run_probe(native([0, 0, 0]))
    assert steps(result) == [[518, 732, 918, 918]] * 3
    assert result.transport == "NET/Socket"


def test_the_models_python_settings_do_not_reach_the_ranks_python(native):
    assert run_probe(native([0], {"PYTHONHOME": "/absent", "CUDA_VISIBLE_DEVICES": "7"})).error is None


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"STANDIN_NO_DEVICE": "1"}, "cuInit failed with error 100: no CUDA-capable device is detected"),
        ({"VLLM_NCCL_SO_PATH": "/absent/libnccl.so.2"}, "loading NCCL: /absent/libnccl.so.2"),
        ({"STANDIN_FAULT": "refuse"}, "ncclCommInitRank failed with error 5: invalid usage; no socket interface"),
        ({"STANDIN_FAULT": "crash"}, "rank 1 failed while running an all-reduce: it ended with signal 11"),
        ({"STANDIN_FAULT": "wrong"}, "wrong result; and with NCCL_P2P_DISABLE=1, the all-reduce gave a wrong result"),
    ],
)
def test_a_failure_names_its_cause_and_leaves_nothing(host, native, env, cause):
    result = run_probe(native([0, 1], env))
    assert cause in result.error
    assert not result.ranks
    assert nothing_is_left(host)


@pytest.mark.parametrize("victim", ["parent", "leader"])
def test_ranks_stuck_in_nccl_end_after_a_sigkill(host, native, victim):
    with started(probe_command(native([0, 1], {"STANDIN_FAULT": "hang"}))) as parent:
        wait_for(lambda: [each.bytes > 900 * MIB for gpu in (0, 1) for each in host.gpus.holdings(gpu)] == [True] * 2)
        processes = probe_processes(parent.pid)
        assert len(processes) == 3
        leader = next(process for process in processes if process.ancestors[0].pid == parent.pid)
        os.kill(parent.pid if victim == "parent" else leader.id.pid, signal.SIGKILL)
        cancel_probes(state().folder, 60)
        assert nothing_is_left(host)
        wait_for(lambda: not any(is_alive(process.id) for process in processes), "the probe to end")


def test_a_container_gets_the_program_on_stdin_and_no_secret(host, in_container, tmp_path):
    result = run_probe(in_container(env={"HF_TOKEN": "hunter22", "NCCL_BUFFSIZE": "1048576"}))
    assert steps(result) == [[518, 732, 918, 918]] * 2
    words = json.loads((tmp_path / "client.json").read_text())
    options = words[: words.index("sha256:abc")]
    assert {"run", "--rm", "-i", "--pull=never", "--gpus", "all", "NCCL_BUFFSIZE=1048576"} <= set(options)
    assert not {"-v", "--volume", "--mount"} & set(options)
    assert "hunter22" not in " ".join(words)
    assert nothing_is_left(host)


def test_ranks_in_a_pid_namespace_are_measured(in_container):
    isolation = f"{shutil.which('unshare')} --user --map-root-user --pid --fork"
    if not shutil.which("unshare") or subprocess.run([*isolation.split(), "true"], capture_output=True).returncode:
        pytest.skip("needs PID namespaces")
    assert steps(run_probe(in_container(isolation=isolation))) == [[518, 732, 918, 918]] * 2


def test_a_missing_image_gives_the_clients_message(in_container):
    assert "No such image: absent" in run_probe(in_container("absent")).error


@pytest.mark.parametrize("rubbish", [r"b'\xff\x1b[2J\n'", "b'x' * 3000000", r"b'[7]\n'"])
def test_rubbish_from_the_client_is_an_error(native, rubbish):
    client = [sys.executable, "-c", f"import sys; sys.stdout.buffer.write({rubbish})"]
    error = run_probe(native([0], launcher="container", container=Container(client=client, image="vllm"))).error
    assert "printed something unexpected" in error
    assert error.isprintable()
    assert len(error) < 500


def test_a_container_that_outlasts_its_stdin_is_removed(native, tmp_path):
    script = f'echo "$@" >> {tmp_path}/calls; test "$1" = rm || exec sleep 600'
    container = Container(client=["sh", "-c", script, "docker"], image="vllm")
    assert "time limit" in run_probe(native([0], launcher="container", container=container), timeout=1).error
    run, removal = (line.split() for line in (tmp_path / "calls").read_text().splitlines())
    assert removal == ["rm", "-f", run[run.index("--name") + 1]]
