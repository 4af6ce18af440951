import json
import random
from pathlib import Path

import msgspec
import pytest

from sidecar.core.units import GIB, KIB, MIB
from sidecar.engines.arguments import read_arguments
from sidecar.engines.models.architecture import Architecture
from sidecar.engines.models.cache import state_page
from sidecar.engines.sizes import estimate_size

RECORDED = json.loads((Path(__file__).parents[1] / "data/launches/model-config.json").read_text())
LLAMA_8B = {**RECORDED, "num_hidden_layers": 32, "vocab_size": 128256}
HYBRID = {
    "vision_config": {"depth": 27},
    "text_config": {
        "num_hidden_layers": 48,
        "hidden_size": 3072,
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 12,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 64,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "mamba_ssm_dtype": "float32",
        "mtp_num_hidden_layers": 1,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1024,
        "vocab_size": 248320,
        "max_position_embeddings": 262144,
    },
}
LATENT = {
    "num_hidden_layers": 61,
    "hidden_size": 7168,
    "num_attention_heads": 128,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "first_k_dense_replace": 3,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "vocab_size": 129280,
    "tie_word_embeddings": False,
}
EIGHT_3090S = '-tp 8 --enable-prefix-caching --speculative-config {"method":"mtp","num_speculative_tokens":3}'


def arguments(model, flags=""):
    return read_arguments("vllm", [str(model), *flags.split()], lambda _: None)


def save(folder, config, files=None):
    folder.mkdir(parents=True, exist_ok=True)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    for name, size in (files or {}).items():
        with open(folder / name, "wb") as file:
            file.truncate(size)
    return folder


@pytest.fixture
def size_of(tmp_path):
    def estimate(config, flags="", files=None, **options):
        return estimate_size(arguments(save(tmp_path, config, files), flags), {}, "/", **options)

    return estimate


@pytest.mark.parametrize(("flags", "kv_gib", "tokens"), [("--enforce-eager", 66.11, 2_166_288), ("", 65.83, 2_157_136)])
def test_the_recorded_launches_are_predicted_with_no_history(size_of, flags, kv_gib, tokens):
    budget = 72_971 * MIB
    size, unknown_card = size_of(RECORDED, flags, card_bytes=81_079 * MIB), size_of(RECORDED, flags)
    measured = budget - kv_gib * GIB
    assert size.weights == pytest.approx(4.05 * GIB, rel=0.01)
    assert size.non_kv == pytest.approx(measured, abs=100 * MIB)
    assert unknown_card.non_kv < size.non_kv
    for each in (size, unknown_card):
        assert each.non_kv_low < 4.05 * GIB < measured < each.non_kv_high
        assert (budget - each.non_kv) / each.bytes_per_token == pytest.approx(tokens, rel=0.02)
    assert (size.bytes_per_token, size.own_length, size.from_parameters) == (32768, 131072, True)


def test_the_hybrid_model_on_eight_cards(size_of):
    size = size_of(HYBRID, EIGHT_3090S)
    assert size.bytes_per_token == 13 * KIB
    assert state_page(Architecture(HYBRID), arguments("m", EIGHT_3090S)) == 542_720
    assert size.bytes_per_request == 3 * 5 * 544 * 13 * KIB
    assert (size.own_length, size.mixture_of_experts) == (262144, True)
    assert size_of(HYBRID, "-tp 8").bytes_per_token == 12 * KIB


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        (LLAMA_8B, "", 128 * KIB),
        (LLAMA_8B, "-tp 4", 32 * KIB),
        (LLAMA_8B, "-tp 16", 16 * KIB),
        (LLAMA_8B, "-pp 2", 64 * KIB),
        (LLAMA_8B, "--kv-cache-dtype fp8_e4m3", 64 * KIB),
        (LLAMA_8B, '--hf-overrides {"num_hidden_layers":16}', 64 * KIB),
        ({**LLAMA_8B, "quantization_config": {"bits": 4}}, "", 128 * KIB),
        ({**LLAMA_8B, "sliding_window": 4096, "use_sliding_window": False}, "", 128 * KIB),
        (LATENT, "-tp 8", 61 * 576 * 2),
        (LATENT, "--kv-cache-dtype fp8_ds_mla", 61 * 656),
    ],
)
def test_bytes_per_token(size_of, config, flags, expected):
    size = size_of(config, flags)
    assert (size.bytes_per_token, size.bytes_per_request) == (expected, 0)


def test_a_sliding_window_costs_a_fixed_amount_once_the_context_is_longer(size_of):
    config = {**LLAMA_8B, "sliding_window": 1024, "layer_types": ["sliding_attention", "full_attention"] * 16}
    long, short = size_of(config), size_of(config, "--max-model-len 2048")
    assert (long.bytes_per_token, long.bytes_per_request) == (64 * KIB, 64 * KIB * (1023 + 2048 + 16))
    assert (short.bytes_per_token, short.bytes_per_request) == (128 * KIB, 0)


def test_mamba_2_state(size_of):
    mamba = {"mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8, "conv_kernel": 4}
    config = {**RECORDED, **mamba, "hybrid_override_pattern": "M-M-M-*-", "time_step_limit": [0, float("inf")]}
    page = (8192 + 2 * 8 * 128) * 3 * 2 + 8192 * 128 * 2
    size = size_of(config)
    assert size.bytes_per_token == 4 * KIB
    assert 3 * page <= size.bytes_per_request < 3 * (page + 16 * 4 * KIB)


@pytest.mark.parametrize(
    ("config", "flags", "gigabytes"),
    [
        (LLAMA_8B, "", 16.06),
        (LLAMA_8B, "-tp 2 -pp 2", 16.06 / 4),
        (LLAMA_8B, "--quantization fp8", 9.08),
        ({**LLAMA_8B, "quantization_config": {"quant_method": "awq", "bits": 4}}, "", 5.73),
        ({**LLAMA_8B, "num_local_experts": 8, "vocab_size": 32000}, "", 93.4),
        (LATENT, "", 2 * 671),
    ],
)
def test_weights_from_the_parameter_count(size_of, config, flags, gigabytes):
    size = size_of(config, flags)
    assert size.weights == pytest.approx(gigabytes * 1e9, rel=0.04)
    assert size.non_kv_low < gigabytes * 1e9 < size.non_kv_high


SHARDS = {"model-00001-of-00002.safetensors": 10 * GIB, "model-00002-of-00002.safetensors": 5 * GIB}


@pytest.mark.parametrize(
    "files",
    [
        {"model.safetensors": 15 * GIB, "pytorch_model.bin": 15 * GIB},
        {**SHARDS, "consolidated.safetensors": 15 * GIB},
        {"consolidated.safetensors": 15 * GIB},
        {"pytorch_model.bin": 15 * GIB, "optimizer.bin": 30 * GIB},
    ],
)
def test_weights_are_counted_once(size_of, files):
    size = size_of(LLAMA_8B, files=files)
    assert (size.weights, size.from_parameters) == (15 * GIB, False)
    assert 14.5 * GIB < size.non_kv_low <= 15 * GIB
    assert 16.75 * GIB <= size.non_kv_high <= 17.75 * GIB


def test_only_the_files_that_the_index_names_count(tmp_path, size_of):
    index = {"metadata": {"total_size": 14 * GIB}, "weight_map": dict(zip("ab", SHARDS, strict=True))}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert size_of(LLAMA_8B).weights == 14 * GIB
    assert size_of(LLAMA_8B, files={**SHARDS, "old.safetensors": 9 * GIB}).weights == 15 * GIB


def test_half_a_download_is_not_taken_for_the_model(size_of):
    assert size_of(LLAMA_8B, files={"model-00001-of-00002.safetensors": GIB}).from_parameters


@pytest.mark.parametrize(
    ("change", "flags", "stored", "loaded"),
    [
        ({"torch_dtype": "float32"}, "", 32.12e9, 16.06e9),
        ({}, "--quantization fp8", 16.06e9, 9.08e9),
        ({}, "--cpu-offload-gb 10", 16.06e9, 16.06e9 - 10 * GIB),
        ({"tie_word_embeddings": True}, "", 16.06e9, 15.01e9),
        ({"vision_config": {"depth": 1}}, "--language-model-only", 20e9, 16.06e9),
        ({"num_local_experts": 8, "vocab_size": 32000}, "-dp 2", 93.4e9, 48.3e9),
    ],
)
def test_the_lower_bound_holds_where_less_is_loaded_than_is_stored(size_of, change, flags, stored, loaded):
    size = size_of({**LLAMA_8B, **change}, flags, {"model.safetensors": int(stored)})
    assert 0.9 * loaded < size.non_kv_low <= loaded < size.non_kv_high


def test_a_gguf_file_in_parts(tmp_path):
    save(tmp_path, LLAMA_8B, {"q4-00001-of-00002.gguf": 3 * GIB, "q4-00002-of-00002.gguf": GIB, "q8.gguf": 8 * GIB})
    assert estimate_size(arguments("q4-00001-of-00002.gguf"), {}, str(tmp_path)).weights == 4 * GIB


@pytest.mark.parametrize(
    ("variable", "below"),
    [
        ("HF_HUB_CACHE", ""),
        ("HF_HOME", "hub"),
        ("XDG_CACHE_HOME", "huggingface/hub"),
        ("HOME", ".cache/huggingface/hub"),
    ],
)
def test_the_hugging_face_cache(tmp_path, variable, below):
    repository, env = tmp_path / below / "models--org--name", {variable: str(tmp_path)}
    save(repository / "snapshots/new", LLAMA_8B)
    save(repository / "snapshots/old", RECORDED)
    (save(repository / "refs", None) / "main").write_text("new")
    save(tmp_path / "big/models--org--name/snapshots/old", None, {"model.safetensors": GIB})
    newest = estimate_size(arguments("org/name"), env, "/")
    pinned = estimate_size(arguments("org/name", f"--revision old --download-dir {tmp_path}/big"), env, "/")
    assert (newest.bytes_per_token, pinned.bytes_per_token, pinned.weights) == (128 * KIB, 32 * KIB, GIB)
    assert newest.stamp != pinned.stamp
    assert estimate_size(arguments("org/absent"), env, "/") is None


def test_files_are_read_through_mounts(tmp_path):
    mounts = {"/models/m": str(save(tmp_path, LLAMA_8B))}
    assert estimate_size(arguments("/models/m"), {}, "/", host_path=mounts.get).bytes_per_token == 128 * KIB
    assert estimate_size(arguments(tmp_path), {}, "/", host_path=mounts.get) is None


@pytest.mark.parametrize(("kind", "length"), [("yarn", 4 * 8192), ("linear", 4 * 131072), ("llama3", 131072)])
def test_rope_scaling_stretches_the_length(size_of, kind, length):
    rope = {"rope_type": kind, "factor": 4.0, "original_max_position_embeddings": 8192}
    assert size_of({**LLAMA_8B, "rope_scaling": rope}).own_length == length


@pytest.mark.parametrize("config", [[], {}, "text", {**RECORDED, "model_type": "xlm-roberta"}])
def test_no_size_without_a_decoder(size_of, config):
    assert size_of(config) is None


def test_odd_configs_give_ordered_bounds_or_nothing(size_of):
    chance, sized = random.Random(1), 0
    odd = [None, True, 0, -1, 1, 2**25, 10**30, 1.5, "x", [], [[1]], {}, {"a": 1}]
    for _ in range(300):
        config = dict(chance.choice([LLAMA_8B, LATENT, HYBRID["text_config"]]))
        names = [*config, "sliding_window", "quantization_config", "rope_scaling", "num_kv_shared_layers"]
        config |= {name: chance.choice(odd) for name in chance.sample(names, 3)}
        if size := size_of(config, chance.choice(["", EIGHT_3090S, "-pp 3 -q fp8 --runner pooling"])):
            sized += 1
            assert 0 <= size.non_kv_low <= size.weights < size.non_kv <= size.non_kv_high
            assert msgspec.json.decode(msgspec.json.encode(size), type=type(size)) == size
    assert sized > 100
