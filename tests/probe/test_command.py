"""`sidecar probe`."""

import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from sidecar.core.units import MIB
from tests.support.probes import state
from tests.support.processes import run_sidecar


@pytest.fixture(autouse=True)
def config(host):
    serve = f"{host.vllm} serve {host.model('small', 1000)} --port ${{PORT}}"
    models = {
        "pair": {"cmd": f"{serve} -tp 2", "env": ["CUDA_VISIBLE_DEVICES=2,3", "NCCL_BUFFSIZE=8388608"]},
        "single": {"cmd": serve, "aliases": ["one"]},
    }
    Path(os.environ["SIDECAR_SWAP_CONFIG"]).write_text(json.dumps({"models": models}))


def test_it_shows_a_table_with_progress_on_stderr():
    done = run_sidecar("probe", "pair")
    assert done.returncode == 0, done.stderr
    assert "1 3 300 MiB 400 MiB 400 MiB 400 MiB -" in " ".join(done.stdout.split())
    assert "transport P2P" in done.stdout
    assert "making the CUDA contexts" in done.stderr


def test_ranks_share_the_models_cards_and_are_not_cached(host):
    answer = json.loads(run_sidecar("probe", "one", "--ranks", 3, "--json").stdout)
    assert answer["model"] == "single"
    assert [(rank["gpu"], rank["total"]) for rank in answer["ranks"]] == [(0, 400 * MIB)] * 3
    with closing(sqlite3.connect(f"{state().folder}/state.db")) as database:
        assert not database.execute("SELECT key FROM cache WHERE key LIKE 'probe:%'").fetchall()


def test_tuning_may_find_nothing():
    done = run_sidecar("probe", "single", "--tune")
    assert (done.returncode, "Nothing helps here" in done.stdout) == (0, True)


def test_a_setting_that_the_model_makes_itself_is_advice(host):
    host.gpus.set_fault("roomy-nccl", True)
    shown = run_sidecar("probe", "pair", "--tune").stdout
    assert "NCCL_BUFFSIZE=2097152 saves 384 MiB on each GPU. The model sets this variable itself" in shown


def test_it_exits_with_1_when_it_cannot_run(host):
    host.gpus.set_fault("probe-missing", True)
    done = run_sidecar("probe", "pair", "--json")
    assert done.returncode == 1
    assert "libcuda.so.1" in json.loads(done.stdout)["error"]
    assert "cannot probe pair" in done.stderr


@pytest.mark.parametrize(("arguments", "named"), [(["piar"], "pair"), (["pair", "--ranks", "0"], "from 1 to 64")])
def test_bad_usage_exits_with_2(arguments, named):
    done = run_sidecar("probe", *arguments)
    assert (done.returncode, named in done.stderr) == (2, True)
