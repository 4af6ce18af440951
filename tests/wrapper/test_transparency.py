"""What the engine receives, and what its parent sees, is the same with the wrapper as without."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from sidecar.state.signals import set_enabled
from tests.support.processes import SIDECAR
from tests.support.wrapped import EXEC, write_program

CAT = shutil.which("cat")


def run(site, command, env=None, **options):
    return subprocess.run(command, env=site.host.env | (env or {}), capture_output=True, timeout=120, **options)


@pytest.mark.parametrize("locale", [{}, {b"LC_ALL": b"C"}, {b"LANG": b"C.UTF-8"}])
def test_the_environment_arrives_byte_for_byte(site, locale):
    env = {name.encode(): value.encode() for name, value in site.host.env.items() if name.startswith("SI")}
    env |= locale | {b"a.b-c": b"1", b"BASH_FUNC_f%%": b"() {\n:\n}", b"\xff": b"\xfe=\xc3\xa9", b"EMPTY": b""}
    command = [CAT, "/proc/self/environ"]
    done = subprocess.run([*EXEC, "--", *command], env=env, capture_output=True)
    assert done.stdout == subprocess.run(command, env=env, capture_output=True).stdout
    assert b"fault" not in done.stderr


@pytest.mark.parametrize("locale", ["C", "C.UTF-8"])
def test_the_arguments_arrive_byte_for_byte(site, locale):
    words = [b"", b"two words", b"--", b"--model", b"\xff\xfe", "é\n".encode(), b"$HOME"]
    command = [*EXEC, "--model", b"m\xff\x1b[2J", "--", "printf", r"%s\0", *words]
    done = run(site, command, {"LC_ALL": locale})
    assert done.stdout.split(b"\0")[:-1] == words
    assert b"fault" not in done.stderr
    assert b"\x1b" not in done.stderr
    assert len(site.store.launches()) == 1


def test_the_engine_has_the_pid_the_input_and_the_exit_status(site):
    command = [*EXEC, "--", "sh", "-c", "read line; echo $$ $line; echo oops >&2; exit 42"]
    with subprocess.Popen(command, env=site.host.env, stdin=-1, stdout=-1, stderr=-1, text=True) as process:
        output, errors = process.communicate("hello\n")
    assert (output, process.returncode) == (f"{process.pid} hello\n", 42)
    assert errors.endswith("\noops\n")
    assert site.store.launches()[0].leader.pid == process.pid


def usual_signals():
    """Having this keeps Python from using `posix_spawn`, which changes two of the C library's own signals."""


def unusual_signals():
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGCHLD):
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])


@pytest.mark.parametrize("set_up", [usual_signals, unusual_signals])
@pytest.mark.parametrize("options", [[], ["--no-such-option"]])
def test_signal_dispositions_and_mask_are_kept(site, set_up, options):
    command = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]
    alone = run(site, command, preexec_fn=set_up).stdout
    assert b"SigIgn" in alone
    assert run(site, [*EXEC, *options, "--", *command], preexec_fn=set_up).stdout == alone


@pytest.mark.parametrize("closed", [(), (0,), (0, 2)])
def test_open_files_are_neither_added_nor_lost(site, closed):
    with open(os.devnull) as extra:
        options = {"pass_fds": [extra.fileno()], "preexec_fn": lambda: [*map(os.close, closed)]}
        command = ["ls", "/proc/self/fd"]
        assert run(site, [*EXEC, "--", *command], **options).stdout == run(site, command, **options).stdout
    assert site.store.launches()[0].launched


@pytest.mark.parametrize("fault", ["crash", "no-driver", "old-driver"])
def test_the_engine_inherits_no_child(site, fault):
    site.host.fault(fault)
    done = run(site, [*EXEC, "--", sys.executable, "-c", "import os; os.waitpid(-1, os.WNOHANG)"])
    assert b"ChildProcessError" in done.stderr


def test_a_reader_that_has_gone_does_not_stop_the_launch(site):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*EXEC, "--", "echo", "up"], env=site.host.env, stdout=subprocess.PIPE, stderr=writing)
    os.close(writing)
    assert done.stdout == b"up\n"


def test_a_program_that_cannot_run_gives_a_shells_status(site, tmp_path):
    (tmp_path / "plain").write_text("")
    assert run(site, [*EXEC, "--", "no-such-program"]).returncode == 127
    assert run(site, [*EXEC, "--", tmp_path / "plain"]).returncode == 126
    done = run(site, [*EXEC, "--model", "m", "--"])
    assert (done.returncode, b"usage" in done.stderr) == (2, True)


def test_a_script_with_no_interpreter_line_runs_as_in_a_shell(site, tmp_path):
    assert run(site, [*EXEC, "--", write_program(tmp_path / "bare", "echo $1"), "up"]).stdout == b"up\n"


@pytest.mark.parametrize(
    ("words", "model"),
    [
        (["exec", "--model=m", "--"], "m"),
        (["exec", "--model", "m"], "m"),
        (["exec", "--model", "my", "big", "one", "--"], "my big one"),
        (["--swap-config", os.devnull, "exec", "--model", "m", "--"], "m"),
        (["exec"], "echo"),
    ],
)
def test_each_way_to_write_the_prefix(site, words, model):
    done = run(site, [*SIDECAR, *words, "echo", "a", "--", "b"])
    assert done.stdout == b"a -- b\n"
    assert [record.model for record in site.store.launches()] == [model]


def test_when_off_the_command_runs_as_written_and_unrecorded(site):
    site.host.hold(0, 6000)
    set_enabled(str(site.state), False)
    engine = site.launch("m", site.vllm(0.9))
    assert engine.process.wait(60) == 1
    assert "less than desired GPU memory utilization (0.9" in engine.log
    assert (engine.said, site.store.launches()) == ("", [])


@pytest.mark.parametrize(
    ("options", "settings", "cause"),
    [
        (["--mood", "fit"], "", "--mood"),
        (["--mode", "fitt"], "", "--mode takes"),
        (["--mode"], "", "--mode takes"),
        (["--config", "/no/such/file"], "", "/no/such/file"),
        ([], "mode: [", "settings.yaml"),
        ([], "mdoe: fit", "mdoe"),
    ],
)
def test_a_mistake_costs_one_line(site, options, settings, cause):
    site.settings(settings)
    done = run(site, [*EXEC, "--model", "m", *options, "--", "echo", "up"], text=True)
    assert (done.stdout, done.returncode) == ("up\n", 0)
    (line,) = done.stderr.splitlines()
    assert cause in line
    assert site.record("m").plan.verdict == "passthrough"


@pytest.mark.parametrize("module", ["msgspec", "sqlite3", "yaml", "ctypes"])
def test_a_missing_dependency_costs_one_line(site, tmp_path, module):
    (tmp_path / f"{module}.py").write_text(f"raise ModuleNotFoundError('No module named {module}')")
    done = run(site, [*EXEC, "--", "echo", "up"], {"PYTHONPATH": str(tmp_path)}, text=True)
    assert (done.stdout, done.returncode) == ("up\n", 0)
    (line,) = done.stderr.splitlines()
    assert module in line


def test_secrets_reach_the_engine_and_nothing_else(site):
    site.host.hold(0, 4000)
    engine = site.launch("m", site.vllm(0.9, "--hf-token", "secret-on-the-line"), HF_TOKEN="secret-in-the-env")
    assert "secret-on-the-line" in engine.answer()["argv"]
    stored = b"".join(path.read_bytes() for path in site.state.glob("state.db*"))
    assert b"secret-" not in stored + engine.said.encode()
