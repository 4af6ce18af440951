import pytest

from sidecar.engines.registry import engine_of_name, find_engine
from sidecar.engines.roles import rank_of, role_of


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("/v/bin/vllm serve m", ("vllm", 2)),
        ("python3.12 -u -X faulthandler -m vllm.entrypoints.openai.api_server --model m", ("vllm", 6)),
        ("python -um vllm.entrypoints.openai.api_server", ("vllm", 3)),
        ("python -mvllm.entrypoints.cli.main serve m", ("vllm", 3)),
        ("/v/bin/python /v/bin/vllm serve m", ("vllm", 3)),
        ("python3 -m sglang.launch_server --model m", ("sglang", 3)),
        ("sglang serve --model m", ("sglang", 2)),
        ("/app/llama-server -m a.gguf", ("llama.cpp", 1)),
        ("/app/llama serve -m a.gguf", ("llama.cpp", 2)),
        ("llama fit-params -m a.gguf", None),
        ("python -m vllm.entrypoints.launchers.api_server.entry --model m", ("vllm", 3)),
        ("vllm bench serve", None),
        ("vllm", None),
        ("vllm-wrapper serve", None),
        ("llama-server.sh", None),
        ("python -c vllm serve", None),
        ("python -m http.server", None),
        ("python -m", None),
        ("python", None),
        ("", None),
    ],
)
def test_finding_the_engine(line, expected):
    assert find_engine(line.split()) == expected


@pytest.mark.parametrize(
    ("name", "engine"),
    [
        ("vllm/vllm-openai:v0.20.2", "vllm"),
        ("lmsysorg/sglang@sha256:00", "sglang"),
        ("example.org/ggml-org/llama.cpp:server-cuda", "llama.cpp"),
        ("/srv/vllm/start_sglang.sh", "sglang"),
        ("/home/vllm/bin/start.sh", "unknown"),
        ("ollama/ollama", "unknown"),
    ],
)
def test_what_a_name_suggests(name, engine):
    assert engine_of_name(name) == engine


@pytest.mark.parametrize(
    ("name", "role", "rank"),
    [
        ("VLLM::Worker_TP3", "worker", 3),
        ("VLLM::Worker_TP", "worker", None),
        ("VLLM::Worker_TP1_EP1", "worker", 1),
        ("VLLM::Worker_PP0_TP1", "worker", 1),
        ("VLLM::Worker_PP1_TP0", "worker", None),
        ("Worker_PP2", "worker", 2),
        ("Worker", "worker", None),
        ("VllmWorker-12", "worker", 12),
        ("VllmWorker rank=2", "worker", 2),
        ("sglang::scheduler_TP1", "worker", 1),
        ("VLLM::EngineCor", "engine_core", None),
        ("EngineCore_DP1", "engine_core", None),
        ("APIServer", "api_server", None),
        ("python3", "other", None),
    ],
)
def test_roles_and_ranks(name, role, rank):
    assert (role_of(name, is_leader=False), rank_of(name)) == (role, rank)


def test_the_leader_is_the_api_server():
    assert role_of("python3", is_leader=True) == "api_server"
