import pytest
from msgspec import structs

from sidecar.core.settings import ModelSettings
from sidecar.launch.shapes import describe
from tests.support.recording_engine import cards, command, resolved, rewritten

MIXED = cards("RTX 3060", "RTX 3090", "RTX 3090")


@pytest.mark.parametrize(
    ("setting", "gpus"),
    [
        ("3,1", [3, 1]),
        (" 1 , 2", [1, 2]),
        ("0,2,-1,1", [0, 2]),
        ("0,9,1", [0]),
        ("1gpu,2", [1, 2]),
        ("1,1", []),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("GPU-cc,GPU-aaaaaaaa-0", [2, 0]),
        ("GPU-", []),
        ("GPU-bb,2", [1]),
        ("2,GPU-bb", [2]),
        ("1,²,2", [1]),
    ],
)
def test_cuda_visible_devices(setting, gpus):
    assert resolved(command("llama-server -m x", CUDA_VISIBLE_DEVICES=setting), 4).gpus == gpus


@pytest.mark.parametrize(
    ("flags", "gpus"), [("", [3]), ("-tp 2", [3, 2]), ("-pp 2 -dp 2", [3, 2, 1, 0]), ("-tp 2 --device-ids 1,3", [2, 0])]
)
def test_an_engine_takes_as_many_cards_as_it_has_ranks(flags, gpus):
    found = resolved(command(f"vllm serve m {flags}", CUDA_VISIBLE_DEVICES="3,2,1,0"), 4)
    assert (found.gpus, found.takes_value, found.obstacle) == (gpus, True, None)


@pytest.mark.parametrize(
    ("line", "gpus"),
    [
        ("env CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=1 vllm serve m", [1]),
        ("env CUDA_VISIBLE_DEVICES=GPU-cc vllm serve m", [2]),
        ("vllm serve m -pp 3", [0, 1, 2]),
    ],
)
def test_mixed_cards_are_planned_where_their_order_is_certain_or_does_not_matter(line, gpus):
    found = resolved(command(line), MIXED)
    assert (found.gpus, found.takes_value) == (gpus, True)


@pytest.mark.parametrize(
    ("line", "host", "gpus", "reason"),
    [
        ("vllm serve m", MIXED, None, "fastest first"),
        ("env CUDA_VISIBLE_DEVICES=1,2 vllm serve m -tp 2", MIXED, None, "fastest first"),
        ("env CUDA_VISIBLE_DEVICES=MIG-1234 vllm serve m", cards(1), None, "MIG"),
        ("vllm serve m", [structs.replace(cards(1)[0], mig=True)], [0], "MIG"),
        ("vllm serve m", [structs.replace(cards(1)[0], error="GPU is lost")], [0], "GPU is lost"),
        ("vllm serve m -tp 4", cards(2), [0, 1], "4 ranks"),
        ("vllm serve m -tp 4 --nnodes 2", cards(2), [0, 1], "several hosts"),
        ("env CUDA_VISIBLE_DEVICES=${env.CARD} vllm serve m", cards(2), None, "only under llama-swap"),
        ("env CUDA_VISIBLE_DEVICES=0,${env.CARD} vllm serve m", cards(2), None, "only under llama-swap"),
        ("vllm serve m", [], None, "no NVIDIA GPU"),
        ("env CUDA_VISIBLE_DEVICES=5 vllm serve m", cards(2), [], "no card"),
    ],
)
def test_what_would_be_a_guess_passes_through(line, host, gpus, reason):
    found = resolved(command(line), host)
    assert found.gpus == gpus and reason in found.obstacle
    assert not (found.takes_value or found.takes_env or found.takes_guard)


@pytest.mark.parametrize(
    "line", ["llama-server -ngl 0", "env CUDA_VISIBLE_DEVICES= ./start.sh", "ssh box", "./start.sh"]
)
def test_the_gpus_setting_outranks_the_command(line):
    assert describe(command(line), ModelSettings(gpus=[])).gpus == []
    assert describe(command(line), ModelSettings(gpus=[1])).gpus is None
    assert [resolved(command(line), set_gpus=gpus).gpus for gpus in ([], [1])] == [[], [1]]


def test_the_gpus_setting_settles_what_is_not_certain():
    assert resolved(command("vllm serve m"), MIXED, set_gpus=[1]).gpus == [1]
    assert "GPU7" in resolved(command("vllm serve m"), MIXED, set_gpus=[7]).obstacle
    assert rewritten(command("vllm serve m"), set_gpus=[7]).argv == ["vllm", "serve", "m"]


@pytest.mark.parametrize(
    ("line", "gpus"),
    [
        ("llama-server -ngl 0", []),
        ("llama-server --n-gpu-layers=0", []),
        ("llama-server --device none", []),
        ("env LLAMA_ARG_N_GPU_LAYERS=0 llama-server", []),
        ("env CUDA_VISIBLE_DEVICES= ./start.sh", []),
        ("ssh box vllm serve m", []),
        ("sleep infinity", []),
        ("llama-server -ngl 0 -ngl 99", [0, 1]),
        ("whisper-server --port 1", [0, 1]),
        ("./start.sh", None),
        ("systemctl start vllm", None),
    ],
)
def test_other_programs_have_all_visible_cards_or_none(line, gpus):
    assert resolved(command(line)).gpus == gpus
