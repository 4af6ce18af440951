"""The estimate beside the real llama-server, which loads generated models onto stand-in GPUs."""

import pytest

from sidecar.core.units import MIB
from sidecar.engines.llama_cpp.architectures import ENCODERS
from tests.support.ggufs import MODELS, sized, small_gguf
from tests.support.llama_server import build_devices, loaded

LONG = {"block_count": 16, "context_length": 262144}  # 8 KiB of KV a token, so 2 GiB in all


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    return build_devices(tmp_path_factory.mktemp("devices"))


def both(server, line, free_mib, env=None):
    demand = sized(line, len(free_mib), env)
    assert demand.unknown is None
    return demand.start(in_bytes(free_mib)), loaded(server, line.split(), free_mib, env)


def in_bytes(free_mib):
    return {gpu: size * MIB for gpu, size in enumerate(free_mib)}


def assert_same_sizes(usage, real):
    assert real.is_up, real.log[-1000:]
    for gpu, card in enumerate(real.cards):
        own = usage.cards.get(gpu)
        weights, cache, buffers = (own.weights / MIB, own.cache / MIB, own.buffers / MIB) if own else (0, 0, 0)
        assert (weights, cache) == pytest.approx((card["model"], card["KV"] + card["RS"]), abs=0.05)
        assert buffers == pytest.approx(card["compute"], rel=0.2, abs=48)
    assert usage.context in (None, real.context)


@pytest.mark.parametrize(
    ("architecture", "flags"),
    [
        *((architecture, "") for architecture in MODELS),
        ("llama", "-c 10000 -np 3"),
        ("llama", "-c 8192 -np 2 -kvu"),
        ("llama", "-c 8192 -ctk q8_0 -ctv q4_0"),
        ("llama", "-c 8192 -ctk f32 -ctv q5_1 -ub 2048"),
        ("llama", "-c 8k"),
        ("llama", "-c 65536 --override-kv llama.context_length=int:65536"),
        ("llama", "-fa off"),
        ("llama", "-ngl 2"),
        ("llama", "-nkvo"),
        ("llama", "--embedding --pooling last"),
        ("qwen3moe", "--cpu-moe"),
        ("qwen3moe", "-ncmoe 3"),
        ("qwen3moe", r"-ot blk\.[12]\.ffn_.*_exps=CPU -ot attn_q\.=CPU"),
        ("gemma3", "-np 1"),
        ("gemma3", "-c 32768 -np 2 -ub 1024"),
        ("gemma3", "--swa-full"),
        ("gemma3", "-b 256"),
        ("qwen35", "-c 8192 -np 1"),
        ("mamba2", "-np 2"),
        ("deepseek2", "-c 8192 -ctk q8_0 -ctv q8_0"),
        ("bert", "--embedding -c 8192 -b 8192 -ub 8192"),
    ],
)
def test_one_card(server, tmp_path, architecture, flags):
    path = small_gguf(tmp_path / "m.gguf", architecture)
    assert_same_sizes(*both(server, f"-m {path} {flags} {'--embedding' * (architecture in ENCODERS)}", [8000]))


@pytest.mark.parametrize(
    ("flags", "free_mib"),
    [
        ("", [8000, 8000]),
        ("", [9000, 3000, 6000]),
        ("-ts 1,3", [8000, 8000]),
        ("-ts 2/0/1 -ngl 7", [8000, 8000, 8000]),
        ("-sm none -mg 1", [8000, 8000]),
        ("-dev CUDA2,CUDA0 -ts 3,1", [8000, 8000, 8000]),
        (r"-ot blk\.1\.ffn=CUDA1", [8000, 8000]),
    ],
)
def test_several_cards(server, tmp_path, flags, free_mib):
    assert_same_sizes(*both(server, f"-m {small_gguf(tmp_path / 'm.gguf', 'gemma3')} {flags}", free_mib))


def test_variables_and_a_flag_that_beats_one(server, tmp_path):
    env = {"LLAMA_ARG_MODEL": str(small_gguf(tmp_path / "m.gguf")), "LLAMA_ARG_CTX_SIZE": "4096"}
    env |= {"LLAMA_ARG_CACHE_TYPE_K": "q8_0", "LLAMA_ARG_N_PARALLEL": "2", "LLAMA_ARG_N_GPU_LAYERS": "1"}
    assert_same_sizes(*both(server, "-ngl 4", [8000], env))


def test_a_large_vocabulary_and_a_draft_model(server, tmp_path):
    model, draft = (small_gguf(tmp_path / name, words=60_000, block_count=n) for name, n in (("m", 4), ("d", 2)))
    assert_same_sizes(*both(server, f"-m {model} -md {draft} --spec-type draft-simple -ctkd q8_0 -c 8192", [8000]))


@pytest.mark.parametrize(
    ("flags", "free_mib"),
    [("", [2500]), ("-ngl 99", [1400]), ("-fitt 3000", [4000]), ("", [2500, 2000]), ("-fitt 200,900", [1500, 2000])],
)
def test_the_context_that_fit_leaves(server, tmp_path, flags, free_mib):
    usage, real = both(server, f"-m {small_gguf(tmp_path / 'm.gguf', **LONG)} {flags}", free_mib)
    assert 4096 < real.context < 262144
    assert (usage.context, usage.spilled, real.spilled_layers) == (pytest.approx(real.context, rel=0.04), 0, 0)


@pytest.mark.parametrize(("flags", "free_mib"), [("-c 131072", [2000]), ("", [1085]), ("-c 262144", [2200, 1800])])
def test_what_fit_moves_to_the_cpu(server, tmp_path, flags, free_mib):
    usage, real = both(server, f"-m {small_gguf(tmp_path / 'm.gguf', **LONG)} {flags}", free_mib)
    assert real.spilled_layers > 0
    whole = usage.spilled + sum(card.weights + card.cache for card in usage.cards.values())
    assert usage.spilled / whole * 17 == pytest.approx(real.spilled_layers, abs=3)


def test_with_both_fixed_it_dies_and_the_longest_context_starts(server, tmp_path):
    line = f"-m {small_gguf(tmp_path / 'm.gguf', **LONG)} -ngl 99 -c "
    usage, real = both(server, f"{line} 262144", [1000])
    assert usage.total > 1000 * MIB
    assert not real.is_up
    longest = sized(f"{line} 262144").longest_context(in_bytes([1000]))
    assert [loaded(server, f"{line} {length}".split(), [1000]).is_up for length in (longest, longest + 4096)] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("flags", "free_mib", "limits_mib"),
    [
        ("", [6000], [1500]),
        ("-ngl 99", [6000], [800]),
        ("", [6000, 6000], [2000, 6000]),
        ("-ngl 99", [6000, 6000], [6000, 1700]),
        ("-ts 1,1", [6000, 6000], [900, 900]),
    ],
)
def test_the_fit_target_holds_it_to_its_limits(server, tmp_path, flags, free_mib, limits_mib):
    line = f"-m {small_gguf(tmp_path / 'm.gguf', block_count=64, context_length=262144)} {flags}"
    env, usage = sized(line, len(free_mib)).held_to(in_bytes(free_mib), in_bytes(limits_mib))
    real = loaded(server, line.split(), free_mib, env)
    used = [sum(card.values()) / limit for card, limit in zip(real.cards, limits_mib, strict=True)]
    assert 0.85 < max(used) <= 1.01
    assert (usage.context, real.spilled_layers) == (pytest.approx(real.context, rel=0.05), 0)


def test_a_limit_below_its_need_moves_nothing_to_the_cpu(server, tmp_path):
    line = f"-m {small_gguf(tmp_path / 'm.gguf', **LONG)}"
    env, _ = sized(line).held_to(in_bytes([6000]), {0: MIB})
    real = loaded(server, line.split(), [6000], env)
    assert (8192 <= real.context < 40_000, real.spilled_layers) == (True, 0)
