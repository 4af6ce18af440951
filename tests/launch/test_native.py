import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidecar.core.launches import Changes, Command, Launch
from sidecar.core.settings import ModelSettings
from sidecar.launch.guard import guard_env
from sidecar.launch.programs import find_program
from sidecar.launch.shapes import describe, rewrite
from tests.support import container_client
from tests.support.processes import free_port, read_log, started, wait_for
from tests.support.recording_engine import (
    EVERYTHING,
    GUARD,
    RECORDER,
    command,
    fractions,
    received,
    resolved,
    rewritten,
    write_model,
    write_program,
)

SERVE = "vllm serve m --gpu-memory-utilization 0.9"


@pytest.mark.parametrize(
    ("line", "own_path"),
    [
        (SERVE, ""),
        ("vllm serve m", ""),
        ("python -u -m vllm.entrypoints.openai.api_server --model m --gpu_memory_utilization=0.9", ""),
        (f"env A=1 {SERVE}", ""),
        (f"env PYTHONPATH=/mine {SERVE}", ":/mine"),
        (f"env -u NCCL_BUFFSIZE --unset=PYTHONPATH -- {SERVE}", ""),
        ("env -i {bin}/" + SERVE, ""),
        ("env - PYTHONPATH=/mine {bin}/" + SERVE, ":/mine"),
        ("env -C {bin} ./" + SERVE, ""),
        (f"env -S 'PYTHONPATH=\"/my path\" {SERVE}'", ":/my path"),
        ("env -iS'A=1 {bin}/vllm serve m' --port 1", ""),
        (f"env PYTHONPATH=/mine nice -n 5 env B=2 {SERVE}", ":/mine"),
        (f"nice -5 stdbuf -oL timeout -k 1 80 {SERVE}", ""),
        (f"taskset -c 0-1023 {SERVE}", ""),
    ],
)
def test_every_change_reaches_the_engine(prefix, line, own_path):
    launch = command(line.format(bin=prefix / "bin"), path=[prefix / "bin"])
    assert resolved(launch).installation.version == "0.20.2"
    argv, env = received(launch)
    assert fractions([word.replace("_", "-") for word in argv]) == [0.8]
    assert (env["NCCL_BUFFSIZE"], env["SIDECAR_GUARD"]) == ("1024", "full")
    assert env["PYTHONPATH"] == GUARD.folder + own_path


@pytest.mark.parametrize("options", ["-N 0 -m 0", "--cpunodebind=0 --membind 0", "-l -C0-3 --", "--interleave=all"])
def test_numactl_is_seen_through(options):
    launch = command(f"numactl {options} {SERVE}")
    assert rewritten(launch, Changes(utilization=0.8)).argv == [*launch.argv[:-1], "0.8"]


def test_variables_go_into_the_command_only_where_a_prefix_would_undo_them():
    new = rewritten(command(f"env PYTHONPATH=/mine {SERVE}"), Changes(guard="pin"))
    assert new.argv[:4] == ["env", "PYTHONPATH=/mine", f"PYTHONPATH={GUARD.folder}:/mine", "vllm"]
    assert new.env == {"SIDECAR_GUARD": "pin"}


@pytest.mark.parametrize("line", [SERVE, f"env -S '{SERVE}'", f"env NCCL_BUFFSIZE=7 {SERVE}", "llama-server -m x"])
def test_a_launch_with_nothing_to_deliver_stays_exactly_as_it_is(line):
    launch = command(line, NCCL_BUFFSIZE="7")
    for changes in (Changes(), Changes(env={"NCCL_BUFFSIZE": "1024"})):
        new = rewritten(launch, changes)
        assert (new.argv, new.env) == (launch.argv, {})


def test_sglang_gets_its_own_flag_and_no_guard(prefix):
    launch = command("python -m sglang.launch_server --model-path m --tp 2", path=[prefix / "bin"])
    argv, env = received(launch)
    assert (fractions(argv, "--mem-fraction-static"), fractions(argv)) == ([0.8], [])
    assert "NCCL_BUFFSIZE" in env and "SIDECAR_GUARD" not in env
    found = resolved(launch)
    assert (found.gpus, found.url, found.installation.version) == ([0, 1], "http://127.0.0.1:30000", "0.5.10")


def test_llama_cpp_keeps_its_arguments(prefix):
    argv, env = received(command("llama-server -m x --port 9", path=[prefix / "bin"]))
    assert argv == ["-m", "x", "--port", "9"]
    assert (env["NCCL_BUFFSIZE"], "SIDECAR_GUARD" in env) == ("1024", False)


@pytest.mark.parametrize(
    "line",
    [
        "python -I -m vllm.entrypoints.openai.api_server",
        "python -uEm vllm.entrypoints.openai.api_server",
        "./vllm serve m",
    ],
)
def test_python_that_ignores_pythonpath_gets_the_value_but_no_guard(prefix, tmp_path, line):
    write_program(tmp_path / "vllm", f"#!{prefix}/bin/python -E\n{RECORDER}")
    launch = command(line, tmp_path, path=[prefix / "bin"])
    argv, env = received(launch)
    assert fractions(argv) == [0.8] and "PYTHONPATH" not in env
    assert "-I or -E" in resolved(launch).obstacle


def test_behind_sudo_variables_are_sent_only_through_env(prefix, tmp_path):
    container_client.install(tmp_path)
    bare = command(f"sudo {SERVE}", path=[tmp_path, prefix / "bin"], CUDA_VISIBLE_DEVICES="1")
    found = resolved(bare)
    assert (found.takes_value, found.takes_env, found.takes_guard, found.gpus) == (True, False, False, [0])
    assert fractions(received(bare)[0]) == [0.8]
    assert received(command(f"sudo env {SERVE}", path=[tmp_path, prefix / "bin"]))[1]["SIDECAR_GUARD"] == "full"


@pytest.mark.parametrize("text", ["vllm serve ${MODEL}", "vllm serve m # note", r"vllm\_serve m", "vllm serve 'm"])
def test_a_string_that_env_would_evaluate_is_left_alone(text):
    launch = command(["env", "-S", text])
    assert not resolved(launch).takes_value and rewritten(launch).argv == launch.argv


def test_files_are_read_from_the_folder_that_env_changes_to(tmp_path):
    write_model(tmp_path / "work" / "model")
    (tmp_path / "work" / "serve.yaml").write_text("tensor-parallel-size: 2\ngpu-memory-utilization: 0.7\n")
    found = resolved(command("env -C work vllm serve ./model --config serve.yaml", tmp_path))
    assert (found.gpus, found.args.utilization, found.size.own_length) == ([0, 1], 0.7, 4096)


def test_a_bare_name_is_found_on_llama_swaps_path_first(tmp_path):
    for folder in ("swap", "entry"):
        write_program(tmp_path / folder / "vllm", "")
    write_program(tmp_path / "entry" / "only", "")
    launch = Command(argv=[], env={"PATH": f"{tmp_path}/entry"}, cwd=str(tmp_path), swap_path=f"{tmp_path}/swap")
    found = [find_program(name, launch) for name in ("vllm", "only", "entry/vllm", "missing", "swap")]
    assert found == [f"{tmp_path}/swap/vllm", f"{tmp_path}/entry/only", f"{tmp_path}/entry/vllm", None, None]


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, {"PYTHONPATH": "/g", "SIDECAR_GUARD": "pin"}),
        ({"PYTHONPATH": ""}, {"PYTHONPATH": "/g", "SIDECAR_GUARD": "pin"}),  # an empty entry would add the cwd
        ({"PYTHONPATH": "/g:/a", "VLLM_PLUGINS": ""}, {"VLLM_PLUGINS": "sidecar_guard", "SIDECAR_GUARD": "pin"}),
        (
            {"PYTHONPATH": "/a", "VLLM_PLUGINS": "x", "SIDECAR_GUARD": "full"},
            {"PYTHONPATH": "/g:/a", "VLLM_PLUGINS": "x,sidecar_guard"},
        ),
    ],
)
def test_the_guard_extends_lists_and_replaces_nothing(env, expected):
    launch = Launch(engine="vllm", launcher="native", env=env)
    assert guard_env(launch, Changes(guard="pin"), "/g") == expected
    assert guard_env(launch, Changes(), "/g") == {}


@pytest.mark.parametrize(
    ("flags", "url"),
    [
        ("", "127.0.0.1:8000"),
        ("--host 0.0.0.0 --port 9", "127.0.0.1:9"),
        ("--host ::", "[::1]:8000"),
        ("--host box", "box:8000"),
    ],
)
def test_the_url_is_where_this_host_reaches_the_engine(flags, url):
    assert describe(command(f"vllm serve m {flags}"), ModelSettings()).url == f"http://{url}"


def test_vllm_wrapper_hands_the_changes_to_the_engine_that_it_starts(prefix, tmp_path):
    wrapper = shutil.which("vllm-wrapper") or pytest.skip("needs vllm-wrapper on PATH")
    url = f"http://127.0.0.1:{free_port()}"
    launch = command(
        f"{wrapper} serve --vllm-url {url}/ -listen=127.0.0.1:{free_port()} -- env A=1 {SERVE}", path=[prefix / "bin"]
    )
    found = resolved(launch)
    assert (found.engine, found.launcher, found.wakes, found.url) == ("vllm", "other", True, url)
    new, log = rewritten(launch), tmp_path / "log"
    with log.open("w") as output, started(new.argv, env=launch.env | new.env, stdout=output, stderr=output):
        wait_for(lambda: '"SIDECAR_GUARD": "full"' in read_log(log), "the engine's start")
    assert '"--gpu-memory-utilization", "0.8"]' in read_log(log)


def test_the_older_vllm_wrapper_has_a_string_that_is_only_read():
    launch = command(f"vllm-wrapper serve --vllm-url http://127.0.0.1:8 --start-cmd '{SERVE} -tp 2' --listen :9")
    found = resolved(launch)
    assert (found.engine, found.args.tp, found.wakes, found.takes_value) == ("vllm", 2, True, False)


PREFIXES = ["env", "env A=1", "env -i", "env -u PYTHONPATH", "env PYTHONPATH=/p VLLM_PLUGINS=x", "nice -n 1", "nice"]
PREFIXES += ["taskset 3", "numactl -m 0", "env -S 'B=2 nice'", "uv run --no-sync", "sudo -u me env"]


@given(st.lists(st.sampled_from(PREFIXES), max_size=5), st.sampled_from([SERVE, "vllm serve m"]), st.integers(1, 1000))
def test_reading_back_a_rewritten_command_gives_the_changes(prefixes, line, thousandths):
    launch, settings = command(" ".join([*prefixes, line])), ModelSettings()
    before = describe(launch, settings)
    new = rewrite(
        launch, settings, before, Changes(utilization=thousandths / 1000, env=EVERYTHING.env, guard="pin"), GUARD
    )
    after = describe(Command(argv=new.argv, env=launch.env | new.env, cwd="/"), settings)
    assert after.args.utilization == thousandths / 1000
    assert after.env == before.env | EVERYTHING.env | guard_env(before, Changes(guard="pin"), GUARD.folder)


def test_a_native_launch_imports_nothing_slow(prefix):
    program = f"""
import sys, msgspec
sys.modules.pop("subprocess", None)  # on Python 3.10, msgspec brings it in
from sidecar.core.launches import Changes, Command
from sidecar.core.settings import ModelSettings
from sidecar.launch.shapes import resolve
from sidecar.launch.shapes import rewrite
before = {{name for name in sys.modules if name.startswith("sidecar.launch.container")}}
launch = Command(argv=["env", "A=1", "{prefix}/bin/vllm", "serve", "m"], env={{}}, cwd="/")
rewrite(launch, ModelSettings(), resolve(launch, ModelSettings(), [], None), Changes(utilization=0.5), None)
print(sorted(before | sys.modules.keys() & {{"subprocess", "shlex", "csv", "yaml", "sidecar.launch.container"}}))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
