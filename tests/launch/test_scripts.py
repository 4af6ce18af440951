import pytest

from sidecar.core.guard import GuardReport, Rescue
from sidecar.core.launches import Changes
from sidecar.core.settings import ModelSettings
from sidecar.launch.shapes import describe, resolve
from sidecar.state.store import Store
from tests.support.recording_engine import (
    GUARD,
    cards,
    command,
    fractions,
    received,
    resolved,
    rewritten,
    write_model,
    write_program,
)

SCRIPT = """#!/bin/sh
[ "$1" = --share ] && SHARE=$2
case "$1" in --share=*) SHARE=${1#*=};; esac
exec vllm serve m --gpu-memory-utilization "${SHARE:-0.9}"
"""


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("/opt/start-vllm.sh 5800", ("vllm", "script", None, None)),
        ("bash /opt/sglang/run.sh --tp 2", ("sglang", "script", 2, None)),
        ("env A=1 ./go.sh --tensor-parallel-size=4 --gpu-mem 0.7", ("unknown", "script", 4, 0.7)),
        ("bash -lc 'cd /x && exec vllm serve m -tp 2 --gpu-memory-utilization 0.6; echo'", ("vllm", "script", 2, 0.6)),
        ("sh -c 'vllm serve m --gpu-memory-utilization $U'", ("vllm", "script", None, None)),
        ("wsl.exe -d Ubuntu -- bash /mnt/vllm.sh", ("vllm", "script", None, None)),
        ("python3 serve.py", ("unknown", "script", None, None)),
        ("conda run -n x vllm serve m -tp 2", ("vllm", "other", 2, None)),
        ("docker start -a model", ("unknown", "other", None, None)),
    ],
)
def test_numbers_are_shown_but_never_rewritten(line, expected):
    launch = command(line)
    found = describe(launch, ModelSettings())
    assert (found.engine, found.launcher, found.args.tp, found.args.utilization) == expected
    assert not found.takes_value and "sidecar exec --" in found.remedy
    new = rewritten(launch, set_gpus=[0, 1])
    assert new.argv == launch.argv and new.env.keys() <= {"PYTHONPATH", "SIDECAR_GUARD"}


def test_a_shell_string_is_never_evaluated(tmp_path):
    resolved(command("sh -c 'touch ran; vllm serve $(touch ran) `touch ran`'", tmp_path))
    assert list(tmp_path.iterdir()) == []


def test_a_file_with_a_shell_in_its_first_line_is_a_script(tmp_path):
    write_program(tmp_path / "start", "#!/usr/bin/env bash\n")
    assert resolved(command("./start", tmp_path)).launcher == "script"


@pytest.mark.parametrize(
    ("line", "settings", "before"),
    [
        ("./start", {"value_env": "SHARE"}, None),
        ("env SHARE=0.95 ./start", {"value_env": "SHARE"}, 0.95),
        ("sh -c 'exec ./start'", {"value_env": "SHARE"}, None),
        ("./start", {"value_flag": "--share"}, None),
        ("sh start --share 0.95", {"value_flag": "--share"}, 0.95),
        ("./start --share=0.95", {"value_flag": "--share"}, 0.95),
    ],
)
def test_a_setting_names_the_way_in(prefix, tmp_path, line, settings, before):
    write_program(tmp_path / "start", SCRIPT)
    launch, settings = command(line, tmp_path, path=[prefix / "bin"]), {"engine": "vllm", "set_gpus": [1], **settings}
    assert resolved(launch, **settings).args.utilization == before
    argv, env = received(launch, **settings)
    assert fractions(argv) == [0.8] and env["SIDECAR_GUARD"] == "full"


@pytest.mark.parametrize(
    ("line", "settings", "remedy"),
    [
        ("bash -c ./vllm.sh", {"value_flag": "--share", "set_gpus": [0]}, "value_env"),
        ("wsl.exe bash vllm.sh", {"value_env": "SHARE", "set_gpus": [0]}, "value_flag"),
        ("sudo ./vllm.sh", {"value_env": "SHARE", "set_gpus": [0]}, "value_flag"),
        ("./start.sh", {"value_env": "SHARE", "set_gpus": [0]}, "`engine`"),
        ("./vllm.sh", {"value_env": "SHARE"}, "`gpus`"),
    ],
)
def test_a_setting_that_cannot_work_says_what_would(line, settings, remedy):
    found = resolved(command(line), **settings)
    assert not found.takes_value and remedy in found.remedy


def test_settings_describe_what_a_script_hides(tmp_path):
    model = write_model(tmp_path / "model")
    found = resolved(command("./start.sh"), 4, engine="vllm", version="0.27.0", set_gpus=[2, 3], model_path=str(model))
    assert (found.gpus, found.args.ranks, found.installation.regime, found.size.own_length) == ([2, 3], 2, "C3", 4096)


@pytest.mark.parametrize(
    ("line", "gpus"),
    [("./vllm.sh", [1]), ("sh -c 'CUDA_VISIBLE_DEVICES=0 vllm serve m'", None), ("sh -c 'docker start -a x'", None)],
)
def test_the_entrys_cards_count_unless_the_command_shows_otherwise(line, gpus):
    assert resolved(command(line, CUDA_VISIBLE_DEVICES="1")).gpus == gpus


@pytest.mark.parametrize("settings", [{}, {"value_env": "SHARE"}])
def test_a_wrapper_further_in_is_left_to_make_the_changes(settings):
    found = resolved(command("sh -c 'cd /x; exec /bin/sidecar exec -- vllm serve m'"), 1, **settings)
    assert (found.takes_value, found.remedy) == (False, None) and "sidecar exec" in found.obstacle


RESCUE = Changes(rescue=Rescue(room=2**30))


@pytest.mark.parametrize(
    "line",
    ["./start", "sh start", "env -i PATH={path} ./start", "bash -c 'vllm serve m'", "env PYTHONPATH=/own ./start"],
)
def test_the_guard_arrives_with_no_settings_even_where_the_cards_are_not_known(prefix, tmp_path, line):
    write_program(tmp_path / "start", SCRIPT)
    launch = command(line.format(path=prefix / "bin"), tmp_path, path=[prefix / "bin"])
    assert resolved(launch).gpus is None
    _, env = received(launch, RESCUE)
    assert env["PYTHONPATH"] == GUARD.folder + ":/own" * ("/own" in line)
    assert env["SIDECAR_GUARD_RESCUE_MIB"] == "1024"


@pytest.mark.parametrize(
    ("before", "text", "reason"),
    [
        ("", "exec docker run --gpus all vllm/vllm-openai", "starts a container"),
        ("", "docker compose up vllm", "starts a container"),
        ("", "systemctl --user start vllm", "starts a service"),
        ("", "export PYTHONPATH=${PYTHONPATH:-/opt/patches}; vllm serve m", "a default for PYTHONPATH"),
        ("", '[ -z "$PYTHONPATH" ] && export PYTHONPATH=/x; vllm serve m', "a default for PYTHONPATH"),
        ("", 'exec "$HOME/bin/sidecar" exec -- vllm serve m', "the `sidecar exec` inside it"),
        ("", "exec llama-server -m m.gguf", "never rewritten"),
        ("sudo", "vllm serve m", "sudo does not pass"),
    ],
)
def test_a_script_that_the_guard_could_not_reach_or_could_harm_is_left_alone(tmp_path, before, text, reason):
    write_program(tmp_path / "start.sh", f"#!/bin/sh\n{text}\n")
    launch = command(f"{before} ./start.sh", tmp_path)
    assert reason in resolved(launch).obstacle and rewritten(launch, RESCUE).env == {}


@pytest.mark.parametrize(
    ("text", "doubt"),
    [
        ("# docker run, or PYTHONPATH=/x\ndocker rm -f old", None),
        ("export PYTHONPATH=/x:${PYTHONPATH:-}", None),
        ('export PYTHONPATH="/x${PYTHONPATH:+:$PYTHONPATH}"', None),
        ("export PYTHONPATH=/x", "replaces PYTHONPATH"),
        ("unset PYTHONPATH", "clears PYTHONPATH"),
        ("export VLLM_PLUGINS=mine", "Add sidecar_guard"),
        ("export VLLM_PLUGINS=mine,sidecar_guard", None),
        ("python3 -I -m vllm", "-I or -E"),
    ],
)
def test_a_line_that_may_hide_the_guard_is_named(tmp_path, text, doubt):
    write_program(tmp_path / "start.sh", f"#!/bin/sh\n{text}\nvllm serve m\n")
    found = resolved(command("./start.sh", tmp_path))
    assert found.takes_guard and (doubt in found.guard_doubt if doubt else found.guard_doubt is None)


def test_the_stamp_follows_the_script_and_not_its_port(tmp_path):
    def stamp(line):
        return resolved(command(line, tmp_path)).command_stamp

    write_program(tmp_path / "start.sh", SCRIPT)
    first = stamp("bash start.sh 5800 small")
    assert stamp("bash start.sh 10001 small") == first != stamp("bash start.sh 5800 large")
    assert stamp("bash start.sh --max-model-len 8192") != stamp("bash start.sh --max-model-len 32768")
    write_program(tmp_path / "start.sh", SCRIPT + "# a remark\n")
    assert stamp("bash start.sh 5800 small") == first
    write_program(tmp_path / "start.sh", SCRIPT.replace("serve m", "serve other"))
    assert stamp("bash start.sh 5800 small") != first


def test_a_report_describes_a_script_as_its_flags_would(tmp_path):
    flags = ["--max-model-len=auto", "--tensor-parallel-size=2", "--no-enable-extensible-kv-cache"]
    model, env = str(write_model(tmp_path / "m")), {"CUDA_VISIBLE_DEVICES": "3,1,0"}
    report = GuardReport(stamp="1", model=model, version="0.35.0", value=0.7, flags=flags, env=env)
    launch = command("./start.sh --gpu-mem 0.5", CUDA_VISIBLE_DEVICES="2")
    found = resolve(launch, ModelSettings(), cards(4), Store(None), report=report)
    assert (found.engine, found.gpus, found.args.utilization, found.size.own_length) == ("vllm", [3, 1], 0.7, 4096)
    assert found.args.auto_length and found.args.fixed_sizing and found.installation.regime == "D"
    assert (found.takes_value, found.guard_only, found.obstacle, found.remedy) == (True, True, None, None)
