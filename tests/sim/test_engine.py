import json
import re

import pytest

from sidecar.core.units import MIB
from sidecar.sim.host import RTX_3090, SimHost, card
from tests.support.http import complete, get_json, request
from tests.support.processes import wait_for
from tests.support.simulated_engine import running_engine

FRACTION = "--gpu-memory-utilization"


def test_two_ranks_fill_their_budgets_serve_and_give_everything_back(sim):
    host = sim(3)
    model = host.model("m", 16000)
    with running_engine(host, model, "-tp", 2, f"{FRACTION}=0.9", env={"CUDA_VISIBLE_DEVICES": "2,1"}) as engine:
        assert engine.serves()
        budget = int(RTX_3090.total * 0.9) // MIB
        assert [engine.held(gpu) for gpu in range(3)] == [
            {},
            {"Worker_TP1": budget + 400},
            {"Worker_TP0": budget + 400},
        ]
        answer = json.loads(complete(engine.url)[1])
        assert answer["kv_tokens"] == (budget - 8000 - 600) * 16  # 64 KiB a token on each rank
        assert (answer["gpu_memory_utilization"], answer["argv"][:2]) == (0.9, ["serve", str(model)])
        assert engine.held(2) == {"Worker_TP0": budget + 900}
        metrics = request(f"{engine.url}/metrics")[1]
        assert 'gpu_memory_utilization="0.9"' in metrics
        assert 'finished_reason="stop"} 1.0' in metrics
        assert f"GPU KV cache size: {answer['kv_tokens']:,} tokens" in engine.log
        engine.process.terminate()
        assert engine.process.wait() == 0
        assert (host.gpus.engine_pids(), host.gpus.free(2)) == ([], RTX_3090.total)


def test_with_one_gpu_the_engine_core_computes_and_the_module_form_works(sim):
    host = sim()
    program = [host.python, "-m", "vllm.entrypoints.openai.api_server"]
    with running_engine(host, "--model", host.model("m", 8000), "--served_model_name=x", program=program) as engine:
        assert engine.serves()
        assert list(engine.held(0)) == ["EngineCore"]
        assert get_json(f"{engine.url}/v1/models")["data"][0]["id"] == "x"


def test_a_folder_with_a_space_and_a_config_file_work(tmp_path):
    (tmp_path / "vllm.yaml").write_text("gpu-memory-utilization: 0.5\nmax-model-len: 1K\nenforce-eager: true\n")
    with SimHost(tmp_path / "a host", [card(16)]) as host:
        arguments = host.model("m", 4000), "--config", tmp_path / "vllm.yaml", "--gpu-mem", 0.6
        with running_engine(host, *arguments) as engine:
            assert engine.serves()
            answer = json.loads(complete(engine.url)[1])
    assert (answer["gpu_memory_utilization"], answer["max_model_len"]) == (0.6, 1024)


@pytest.mark.parametrize(
    ("weights", "arguments", "status", "line"),
    [
        (8000, [FRACTION, 0.99], 1, "cuda:0 (23.27/23.56 GiB) on startup is less than desired GPU memory utilization"),
        (21000, [], 1, "max seq len (8192), (1.0 GiB KV cache is needed"),
        (22000, [], 1, "No available memory for the cache blocks"),
        (22000, ["--max-model-len", -1], 1, "Cannot auto-fit max_model_len"),
        (30000, [], 1, "CUDA out of memory. Tried to allocate 29.30 GiB"),
        (8000, ["--no-such-flag"], 2, "unrecognized arguments: --no-such-flag"),
        (8000, [FRACTION, "much"], 2, "invalid float value: 'much'"),
        (8000, ["-tp", 2], 1, "must be less than or equal to the number of visible devices (1)"),
    ],
)
def test_a_start_fails_as_vllms_does(sim, weights, arguments, status, line):
    host = sim()
    with running_engine(host, host.model("m", weights), *arguments) as engine:
        assert engine.process.wait() == status
        assert line in engine.log
        wait_for(lambda: host.gpus.free(0) == RTX_3090.total)


def test_auto_cuts_the_context_and_a_taken_port_is_refused(sim):
    host = sim()
    model = host.model("m", 21000)
    with running_engine(host, model, "--max-model-len", "auto") as engine:
        assert engine.serves()
        assert "Auto-fit max_model_len: reduced from 8192 to 4736" in engine.log
        with running_engine(host, model, port=engine.port) as second:
            assert second.process.wait() == 1
            assert "Address already in use" in second.log


def test_memory_freed_during_the_load_trips_the_profiling_assertion(sim):
    host = sim()
    holder = host.hold(0, 10000)
    with running_engine(host, host.model("m", 1000), FRACTION, 0.5, env={"SIM_STEP_SECONDS": "1.5"}) as engine:
        wait_for(lambda: "Model loading took" in engine.log)
        holder.end()
        assert not engine.serves()
        assert "Error in memory profiling. Initial free memory 13.5 GiB" in engine.log


def test_a_load_that_does_not_fit_ends_the_engine(sim):
    host = sim(2)
    with running_engine(host, host.model("m", 8000), "-tp", 2, env={"SIM_LOAD_MIB": "1000,900"}) as engine:
        assert engine.serves()
        complete(engine.url)
        assert engine.process.wait() == 1
        assert "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 900.00 MiB" in engine.log


def test_sleep_keeps_a_residue_and_waking_takes_the_rest_back(sim):
    host = sim()
    env = {"VLLM_SERVER_DEV_MODE": "1"}
    with running_engine(host, host.model("m", 8000), "--enable-sleep-mode", env=env) as engine:
        assert engine.serves()
        awake = engine.held(0)
        request(f"{engine.url}/sleep?level=1", {})
        assert (engine.held(0), get_json(f"{engine.url}/is_sleeping")) == ({"EngineCore": 900}, {"is_sleeping": True})
        assert re.search(r'sleep_state="awake"} 0\.0', request(f"{engine.url}/metrics")[1])
        request(f"{engine.url}/wake_up", {})
        assert engine.held(0) == awake


def test_the_control_routes_grow_add_strays_and_run_out_of_memory(sim):
    host = sim(2)
    with running_engine(host, host.model("m", 8000), "-tp", 2) as engine:
        assert engine.serves()
        before = engine.held(0)["Worker_TP0"]
        for route in ("grow?rank=0&mib=64", "stray?rank=1", "stray?mib=100"):
            assert request(f"{engine.url}/sim/{route}")[0] == 200
        assert engine.held(0) == {"Worker_TP0": before + 64, "Worker_TP1": 330, "api": 100}
        request(f"{engine.url}/sim/grow?rank=1&mib=50000")
        assert engine.process.wait() == 1
        assert "CUDA out of memory" in engine.log


@pytest.mark.parametrize(("end", "env"), [("kill", {}), ("terminate", {"SIM_LINGER_SECONDS": "100"})])
def test_what_outlives_the_api_server_ends_with_the_host(sim, end, env):
    host = sim(2)
    with running_engine(host, host.model("m", 8000), "-tp", 2, env=env) as engine:
        assert engine.serves()
        getattr(engine.process, end)()
        engine.process.wait()
        assert list(engine.held(1)) == ["Worker_TP1"]
        host.close()
        assert (host.gpus.engine_pids(), engine.held(1)) == ([], {})


def test_a_flood_and_another_context_size(sim):
    host = sim([RTX_3090._replace(context=5000 * MIB)])
    with running_engine(host, host.model("m", 8000), env={"SIM_FLOOD_MIB": "2"}) as engine:
        assert not engine.serves()
        assert len(engine.log) > 2 * MIB
        assert "(18.68/23.56 GiB) on startup" in engine.log


def test_a_current_vllm_takes_what_the_fullest_card_has_free_and_refuses_nothing(sim):
    host = sim(2, vllm_version="0.35.0")
    host.hold(0, 3000)
    model, total = host.model("m", 16000), RTX_3090.total // MIB
    with running_engine(host, model, "-tp", 2) as engine:
        assert engine.serves()
        assert [host.gpus.free(gpu) // MIB for gpu in range(2)] == [1024 + 600, 1024 + 600 + 3000]
        assert json.loads(complete(engine.url)[1])["kv_tokens"] == (total - 3000 - 400 - 8000 - 600 - 1024) * 16
        assert f"Available KV cache memory: {(total - 8600) / 1024:.2f} GiB" in engine.log


def test_a_value_caps_a_current_vllm_and_is_checked_only_without_self_sizing(sim):
    host = sim(vllm_version="0.35.0")
    model = host.model("m", 8000)
    with running_engine(host, model, FRACTION, 0.5) as first:
        assert first.serves()
        assert first.held(0)["EngineCore"] == pytest.approx(RTX_3090.total / 2 / MIB + 300 - 600, abs=2)
        with running_engine(host, model, "--no-enable-extensible-kv-cache") as second:
            assert not second.serves()
            assert "less than desired GPU memory utilization (0.92," in second.log
