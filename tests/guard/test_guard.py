"""The real guard file, inside the simulated vLLM."""

import ast
import json
import sys
from pathlib import Path

import pytest

from sidecar.core.guard import Lowering
from sidecar.engines.logs import LogReader
from sidecar.survey.guard_files import install_guard
from tests.support.http import complete
from tests.support.simulated_engine import running_engine


@pytest.fixture
def guard(tmp_path):
    folder = install_guard(str(tmp_path / "state"))
    return lambda level, **more: {"PYTHONPATH": folder, "SIDECAR_GUARD": level, **more}


@pytest.fixture
def host(sim):
    made = sim(2)
    made.plugin("patches")
    return made


def guard_lines(engine):
    return sorted(line.partition("sidecar guard: ")[2] for line in engine.log.splitlines() if "sidecar guard:" in line)


def strays(engine):
    return set(engine.held(0)) - {"Worker_TP0"}


def test_eight_cards_get_back_all_that_nine_strays_took(sim, guard):
    host = sim(8)
    arguments = host.model("big", 8 * 15626), "-tp", 8, "--gpu-memory-utilization", 0.9
    with running_engine(host, *arguments) as clean:
        assert clean.serves()
        tokens = json.loads(complete(clean.url)[1])["kv_tokens"]
    host.plugin("patches")
    with running_engine(host, *arguments) as unaided:
        assert not unaided.serves()
        assert "Free memory on device cuda:0 (20.27/23.56 GiB)" in unaided.log
    with running_engine(host, *arguments, env=guard("full")) as guarded:
        assert guarded.serves()
        assert json.loads(complete(guarded.url)[1])["kv_tokens"] == tokens
        assert [list(guarded.held(gpu)) for gpu in range(8)] == [[f"Worker_TP{gpu}"] for gpu in range(8)]
        assert guard_lines(guarded) == [
            "EngineCore released its empty context on device 0",
            "MainProcess released its empty context on device 0",
            *(f"VllmWorker-{rank} pinned to device {rank} before any other plugin" for rank in range(8)),
        ]


@pytest.mark.parametrize(
    ("level", "left"),
    [("", {"api", "EngineCore", "Worker_TP1"}), ("pin", {"api", "EngineCore"}), ("full", set())],
)
def test_each_level_against_a_plugin_that_acts_on_import(sim, guard, level, left):
    host = sim(2)
    host.plugin("a_first", on_import=True)
    with running_engine(host, host.model("m", 8000), "-tp", 2, env=guard(level)) as engine:
        assert engine.serves()
        assert strays(engine) == left


def test_the_pin_counts_among_the_visible_devices(sim, guard):
    host = sim(4)
    host.plugin("patches")
    program = [host.python, "-m", "vllm.entrypoints.openai.api_server"]
    env = guard("full", CUDA_VISIBLE_DEVICES="3,1")
    with running_engine(host, "--model", host.model("m", 8000), "-pp", 2, env=env, program=program) as engine:
        assert engine.serves()
        assert [list(engine.held(gpu)) for gpu in range(4)] == [[], ["Worker_PP1"], [], ["Worker_PP0"]]


def test_an_engine_core_that_computes_is_left_alone(host, guard):
    with running_engine(host, host.model("m", 8000), env=guard("full")) as engine:
        assert engine.serves()
        assert guard_lines(engine) == ["MainProcess released its empty context on device 0"]
        assert list(engine.held(0)) == ["EngineCore"]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["-tp", 2, "--nnodes", 2], "the launch spans several nodes"),
        (["-tp", 2, "--distributed-executor-backend", "ray"], "not vLLM's own multiprocessing one"),
    ],
)
def test_it_does_nothing_in_a_layout_that_it_is_not_sure_of(host, guard, arguments, reason):
    with running_engine(host, host.model("m", 8000), *arguments, "--gpu-mem=0.8", env=guard("full")) as engine:
        assert engine.serves()
        assert [reason in line for line in guard_lines(engine)] == [True] * 4
        assert strays(engine) == {"api", "EngineCore", "Worker_TP1"}


@pytest.mark.parametrize(
    ("arguments", "reason", "workers"),
    [
        (["-dp", 2, "--distributed-executor-backend", "mp"], "the launch is data parallel", "Worker_DP"),
        (["-tp", 2, "--device-ids", "0,1"], "--device-ids chooses the GPUs", "Worker_TP"),
    ],
)
def test_where_a_rank_is_no_index_it_releases_and_does_not_pin(host, guard, arguments, reason, workers):
    with running_engine(host, host.model("m", 8000), *arguments, "--gpu-mem=0.8", env=guard("full")) as engine:
        assert engine.serves()
        assert engine.log.count(f"not pinned: {reason}") == 2
        assert set(engine.held(0)) == {f"{workers}0", f"{workers}1"}


@pytest.mark.parametrize(
    ("arguments", "left", "reason"),
    [
        (["--kv-transfer-config", '{"kv_connector": "X"}'], {"api", "EngineCore"}, "a KV connector"),
        (["--mm-tensor-ipc", "torch_shm"], {"api", "EngineCore"}, "tensors on the GPU"),
        (["--mm-processor-kwargs", '{"device": "cuda"}'], {"api"}, "prepare inputs on the GPU"),
        (["--io-processor-plugin", "x"], {"api"}, "prepare inputs on the GPU"),
    ],
)
def test_a_context_that_may_be_used_later_is_kept(host, guard, arguments, left, reason):
    with running_engine(host, host.model("m", 8000), "-tp", 2, *arguments, env=guard("full")) as engine:
        assert engine.serves()
        assert strays(engine) == left
        assert reason in engine.log


def test_a_context_that_holds_a_tensor_is_kept(sim, guard):
    host = sim(2)
    host.plugin("patches", tensor_mib=2)
    with running_engine(host, host.model("m", 8000), "-tp", 2, env=guard("full")) as engine:
        assert engine.serves()
        assert (engine.held(0)["api"], engine.held(0)["EngineCore"]) == (332, 332)
        assert "EngineCore kept its context on device 0: it holds memory" in guard_lines(engine)


def test_nothing_is_released_before_a_fork(host, guard):
    env = guard("full", VLLM_WORKER_MULTIPROC_METHOD="fork")
    with running_engine(host, host.model("m", 8000), "-tp", 2, env=env) as engine:
        assert engine.serves()
        assert "api" in strays(engine)
        assert "its child is forked" in engine.log


def test_a_users_own_program_keeps_its_context(host, guard, tmp_path):
    script = tmp_path / "batch.py"
    script.write_text(host.vllm.read_text())
    program = [host.python, script, "serve"]
    with running_engine(host, host.model("m", 8000), "-tp", 2, env=guard("full"), program=program) as engine:
        assert engine.serves()
        assert strays(engine) == {"api"}


def test_a_rank_with_no_such_device_is_left_alone(sim, guard):
    host = sim(1)
    with running_engine(host, host.model("m", 8000), "-tp", 2, env=guard("pin")) as engine:
        engine.serves()
        assert guard_lines(engine) == [
            "VllmWorker-0 pinned to device 0 before any other plugin",
            "VllmWorker-1 not pinned (before any other plugin): there is no device 1 among the 1 visible",
        ]


@pytest.mark.parametrize(
    ("on_import", "place"), [(False, "after the import of early"), (True, "after a context was made on device 0")]
)
def test_the_log_tells_when_the_pin_came_late(sim, guard, on_import, place):
    host = sim(2)
    host.plugin("early", on_import=on_import)
    env = guard("pin")
    env["PYTHONPATH"] = f"{host.site}:{env['PYTHONPATH']}"
    with running_engine(host, host.model("m", 8000), "-tp", 2, env=env) as engine:
        assert engine.serves()
        assert f"VllmWorker-1 pinned to device 1 {place}" in guard_lines(engine)


def test_an_error_in_the_guard_does_not_stop_the_engine(sim, guard):
    host = sim(2)
    host.plugin("patches", source="import sidecar.sim.engine.cuda as c\nregister = c.cuda.Stream\n")
    (host.site / "torch/__init__.py").write_text("raise RuntimeError('broken')")
    with running_engine(host, host.model("m", 8000), "-tp", 2, env=guard("full")) as engine:
        assert engine.serves()
        assert [line.partition(" ")[2] for line in guard_lines(engine)] == [
            "gave up, and the engine goes on: RuntimeError('broken')"
        ] * 4


def test_the_simulations_switches_for_a_guard_that_fails(host, guard):
    model = host.model("m", 8000)
    with running_engine(host, model, "-tp", 2, env=guard("full", SIM_STRAY_MIB="100")) as engine:
        assert engine.serves()
        assert strays(engine) == {"api", "EngineCore", "Worker_TP1"}
    for env, serves in ((guard("pin"), False), (guard("pin", VLLM_PLUGINS="patches"), True)):
        with running_engine(host, model, "-tp", 2, env=env | {"SIM_CRASH_WITH_GUARD": "1"}) as engine:
            assert engine.serves() == serves


def seen_in(log):
    reader = LogReader()
    reader.feed(log.encode())
    return reader.facts.guard


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_only_the_rank_that_is_short_is_rescued_and_the_log_tells(sim, guard, method):
    host = sim(2)
    host.hold(1, 4096)
    env = guard("", SIDECAR_GUARD_RESCUE_MIB="1024", SIDECAR_GUARD_CAP="0.85", VLLM_WORKER_MULTIPROC_METHOD=method)
    model = host.model("m", 8000)
    with running_engine(host, model, "-tp", 2, "--api-key", "SECRET", env=env) as engine:
        assert engine.serves()
        assert engine.log.count("rescued the start") == 1 and "VllmWorker-1 rescued" in engine.log
        assert 1024 <= host.gpus.free(1) / 2**20 < 1024 + 32
    seen = seen_in(engine.log)
    assert (seen.capped, seen.rescued, seen.value) == (Lowering(0.92, 0.85), Lowering(0.85, 0.771), 0.771)
    assert (seen.report.model, seen.report.version, seen.report.value) == (str(model), "0.20.2", 0.92)
    assert {"--tensor-parallel-size=2", "--max-model-len=8192"} <= set(seen.report.flags)
    assert "SECRET" not in engine.log


def test_sidecar_guard_off_stops_the_rescue_too(sim, guard):
    host = sim(1)
    host.hold(0, 4096)
    with running_engine(host, host.model("m", 8000), env=guard("off", SIDECAR_GUARD_RESCUE_MIB="1024")) as engine:
        assert not engine.serves()
    assert seen_in(engine.log) is None


def test_two_engines_give_no_value_and_a_client_cannot_speak_for_the_guard():
    found = 'llm-1 | sidecar guard: MainProcess found {"stamp": "%s", "model": "m", "value": 0.5}\n'
    assert seen_in(found % "a" + found % "a").value == 0.5
    assert seen_in(found % "a" + found % "b").value is None
    assert seen_in("INFO: Application startup complete.\n" + found % "a") is None


def test_the_guard_is_python_3_9_and_imports_only_the_standard_library(guard):
    tree = ast.parse(Path(guard("pin")["PYTHONPATH"], "sidecar_guard.py").read_text(), feature_version=(3, 9))
    modules = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    modules |= {name.name for node in ast.walk(tree) if isinstance(node, ast.Import) for name in node.names}
    assert {module.partition(".")[0] for module in modules} <= sys.stdlib_module_names
