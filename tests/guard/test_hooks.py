"""The rescue, the cap and the report, against each form of vLLM's seams. The card has 80 GiB.

SIDECAR_TEST_VLLM_SOURCES adds real releases: `VERSION=FOLDER` pairs, separated by colons, of unpacked wheels.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from sidecar.engines.registry import engine_for
from sidecar.survey.guard_files import install_guard

STAND_INS = [(version, None) for version in ("0.9.1", "0.11.0", "0.13.0", "0.14.0", "0.31.0", "0.32.0", "0.35.0")]
REAL = [tuple(pair.split("=")) for pair in os.environ.get("SIDECAR_TEST_VLLM_SOURCES", "").split(":") if pair]
RESCUE = {"RESCUE_MIB": 1024}
REFUSED = "Free memory on"

every_release = pytest.mark.parametrize(("version", "source"), STAND_INS + REAL)
newest = pytest.mark.parametrize("source", [None, *(folder for version, folder in REAL if version == "0.35.0")])


@pytest.fixture
def start(tmp_path):
    """Gives the worker's value or its error, and the guard's lines after the report, which is in `start.report`."""
    folder = install_guard(str(tmp_path / "state"))

    def run(settings, version="0.20.2", source=None, env=None, **case):
        usual = {"value": 0.9, "free": 79, "outside": 0, "cache": {}, "self_sizing": False, "falls_back": False}
        case = usual | {"version": version, "source": source, "before": "", "after": ""} | case
        variables = {f"SIDECAR_GUARD_{name}": str(value) for name, value in settings.items()}
        done = subprocess.run(
            [sys.executable, "-S", Path(__file__).with_name("seams.py"), json.dumps(case)],
            env={"PYTHONPATH": folder, "HF_TOKEN": "hf_SECRET", **variables, **(env or {})},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0 and "SECRET" not in done.stderr, done.stderr
        lines = [line.removeprefix("sidecar guard: MainProcess ") for line in done.stderr.splitlines()]
        run.report = next((json.loads(line[6:]) for line in lines if line.startswith("found ")), None)
        return json.loads(done.stdout), [line for line in lines if not line.startswith("found ")]

    return run


@every_release
def test_a_refused_start_is_rescued_and_one_that_passes_is_left_alone(start, version, source):
    assert start({}, version, source, free=67) == (REFUSED, [])
    assert start(RESCUE, version, source, free=67) == (
        0.825,
        ["rescued the start, lowering the value from 0.9 to 0.825: 67.00 GiB of 80.00 GiB is free"],
    )
    assert start(RESCUE, version, source, free=72) == (0.9, [])


@every_release
def test_the_cap_only_lowers(start, version, source):
    assert start({"CAP": 0.5}, version, source) == (0.5, ["capped the value from 0.9 to 0.5"])
    assert start({"CAP": 0.95}, version, source) == (0.9, ["not capped: 0.95 would not lower 0.9"])


@pytest.mark.parametrize(("free", "least"), [(1.5, 0), (20, 19 * 1024 + 1)])
def test_the_refusal_stands_where_the_model_could_not_load(start, free, least):
    value, [line] = start(RESCUE | {"LEAST_MIB": least}, free=free)
    assert value == REFUSED and line.startswith("not rescued: ")


@newest
def test_weights_that_another_process_holds_count_as_the_engines(start, source):
    assert start(RESCUE, "0.35.0", source, free=65, outside=8) == (0.9, [])
    assert start(RESCUE, "0.35.0", source, free=59, outside=8)[0] == 0.825
    assert start(RESCUE, "0.35.0", source, free=59, outside=8, value=0.05) == ("Externally held weights", [])


@newest
def test_an_unset_value_is_compared_as_vllm_resolves_it(start, source):
    unset = {"version": "0.35.0", "source": source, "value": None}
    assert start({"CAP": 0.92}, **unset, self_sizing=True) == (0.92, ["capped the value from unset to 0.92"])
    value, [line] = start({"CAP": 0.95}, **unset, self_sizing=True, falls_back=True)
    assert value is None and line.startswith("not capped: 0.95 would raise the value")
    assert start({"CAP": 0.95}, **unset) == (None, ["not capped: 0.95 would not lower 0.92"])
    assert "--no-enable-extensible-kv-cache" in start.report["flags"] and start.report["value"] is None


@newest
def test_a_vllm_that_sizes_itself_is_rescued_only_if_it_falls_back_on_the_check(start, source):
    sizing = {"version": "0.35.0", "source": source, "value": None, "self_sizing": True, "free": 67}
    assert start(RESCUE, **sizing) == (None, [])
    assert start(RESCUE, **sizing, falls_back=True)[0] == 0.825


@pytest.mark.parametrize(
    "case",
    [
        {"cache": {"kv_cache_memory_bytes": 2**30}},
        {"cache": {"num_gpu_blocks_override": 100}},
        {"env": {"VLLM_ENABLE_STARTUP_PLAN": "1"}},
    ],
)
def test_no_cap_is_claimed_where_the_cache_would_not_shrink(start, case):
    value, [line] = start({"CAP": 0.5}, **case)
    assert value == 0.9 and line.startswith("not capped: ")


def test_the_report_holds_chosen_fields_and_a_cap_is_for_that_engine_alone(start):
    start(RESCUE, env={"CUDA_VISIBLE_DEVICES": "1,2"})
    stamp = start.report.pop("stamp")
    assert start.report == {
        "version": "0.20.2",
        "model": "org/model",
        "weights": "",
        "value": 0.9,
        "flags": ["--max-model-len=4096", "--tensor-parallel-size=2", "--enforce-eager"],
        "env": {"CUDA_VISIBLE_DEVICES": "1,2"},
    }
    cap = {"CAP": 0.5, "CAP_FOR": stamp}
    assert start(cap, env={"CUDA_VISIBLE_DEVICES": "1,2"}, value=0.8)[0] == 0.5
    assert start(cap, env={"CUDA_VISIBLE_DEVICES": "0,1"}) == (
        0.9,
        ["not capped: 0.5 was planned for another model, or for other flags"],
    )


def test_the_sidecar_reads_the_reported_flags_as_it_would_a_commands(start):
    fields = {
        "speculative_config": {"model": "org/draft", "method": "eagle", "target_model_config": "hf_SECRET"},
        "limit_mm_per_prompt": {"image": 0},
        "device_ids": [2, 3],
        "enable_chunked_prefill": False,
    }
    start(RESCUE, after=f"[setattr(EngineArgs, *field) for field in {fields}.items()]")
    args = engine_for("vllm").read_arguments(start.report["flags"], lambda _: None)
    assert (args.problem, args.device_ids, args.speculative_tokens) == (None, [2, 3], 1)
    flags = args.memory_flags
    assert (flags["spec-model"], flags["enable-chunked-prefill"]) == ("org/draft", "false")
    assert json.loads(flags["limit-mm-per-prompt"]) == {"image": 0}


@pytest.mark.parametrize(
    ("before", "after", "line"),
    [
        (
            "create = EngineArgs.create_engine_config; del EngineArgs.create_engine_config",
            "EngineArgs.create_engine_config = create",
            "not capped: this vLLM has no EngineArgs.create_engine_config",
        ),
        ("del worker_base.WorkerWrapperBase", "", "not rescued: this vLLM has no WorkerWrapperBase.init_device"),
        ("del sys.modules[gpu_worker.__name__]", "", "not rescued: this vLLM has no start check that the guard knows"),
    ],
)
def test_a_missing_seam_costs_one_line(start, before, after, line):
    assert start(RESCUE, before=before, after=after) == (0.9, [line])


@pytest.mark.parametrize(
    ("settings", "free", "outcome"),
    [({"CAP": "half"}, 79, 0.9), ({"RESCUE_MIB": "1G"}, 67, REFUSED), ({"FILE": "/nowhere"}, 79, 0.9)],
)
def test_after_an_error_the_engine_goes_on_as_it_would_have(start, settings, free, outcome):
    value, [line] = start(settings, free=free)
    assert value == outcome and line.startswith("gave up, and the engine goes on: ")
