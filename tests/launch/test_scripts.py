import pytest

from sidecar.core.settings import ModelSettings
from sidecar.launch.shapes import describe
from tests.support.recording_engine import command, fractions, received, resolved, rewritten, write_model, write_program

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
    assert (new.argv, new.env) == (launch.argv, {})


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
    assert fractions(argv) == [0.8] and "SIDECAR_GUARD" not in env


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


def test_a_wrapper_further_in_is_left_to_make_the_changes():
    found = resolved(command("sh -c 'cd /x; exec /bin/sidecar exec -- vllm serve m'"), 1)
    assert (found.takes_value, found.remedy) == (False, None) and "sidecar exec" in found.obstacle
