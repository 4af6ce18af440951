import json
import random
from pathlib import Path

import msgspec
import pytest

from sidecar.core.launches import Installation
from sidecar.core.units import GIB, KIB, MIB
from sidecar.engines.registry import engine_for
from tests.support.planning import gpu

VLLM = engine_for("vllm")
H100 = gpu(total=81_079 * MIB, capability=(9, 0))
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
GEMMA_4 = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 60,
    "hidden_size": 5376,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 256,
    "num_global_key_value_heads": 4,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 10,
    "sliding_window": 1024,
    "max_position_embeddings": 262144,
    "vocab_size": 262144,
}
GPT_OSS = {
    "num_hidden_layers": 36,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 128,
    "experts_per_token": 4,
    "tie_word_embeddings": False,
    "vocab_size": 201088,
    "max_position_embeddings": 131072,
    "quantization_config": {"quant_method": "mxfp4"},
}
MIXTRAL = {**LLAMA_8B, "num_local_experts": 8, "vocab_size": 32000}
EIGHT_3090S = '-tp 8 --enable-prefix-caching --speculative-config {"method":"mtp","num_speculative_tokens":3}'


def estimate(model, flags="", env=None, cwd="/", version="0.20.2", flashinfer=None, **options):
    args = VLLM.read_arguments([str(model), *flags.split()], lambda _: None)
    regime = VLLM.installation_of_version(version).regime
    installation = Installation(version=version, regime=regime, flashinfer=flashinfer)
    return VLLM.estimate_size(args, env or {}, cwd, installation=installation, **options)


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
    def sized(config, flags="", files=None, **options):
        return estimate(save(tmp_path, config, files), flags, **options)

    return sized


@pytest.mark.parametrize(
    ("version", "flags", "outside_cache"),
    [
        ("0.20.2", "--enforce-eager", 72_971 * MIB - 66.11 * GIB),
        ("0.20.2", "", 72_971 * MIB - 65.83 * GIB),
        ("0.35.0", "--enforce-eager", (38.8 - 33.27) * GIB),
    ],
)
def test_the_recorded_launches_are_predicted_with_no_history(size_of, version, flags, outside_cache):
    size = size_of(RECORDED, flags, card=H100, version=version, flashinfer=False)
    assert size.weights == pytest.approx(4.05 * GIB, rel=0.01)
    assert size.non_kv == pytest.approx(outside_cache, abs=200 * MIB)
    assert size.non_kv_low < outside_cache < size.non_kv_high < size.non_kv_low + 1.5 * GIB
    assert size_of(RECORDED, flags, version=version).non_kv < size.non_kv  # a small card has a smaller batch
    assert (size.cache.per_token, size.own_length, size.from_parameters) == (32768, 131072, True)


@pytest.mark.parametrize(
    "flags", [EIGHT_3090S, "-tp 8 --enable-prefix-caching --spec-method mtp --spec-tokens 3"], ids=["json", "flags"]
)
def test_the_hybrid_model_on_eight_cards(size_of, flags):
    size = size_of(HYBRID, flags)
    assert (size.cache.per_token, size.cache.block, size.cache.state) == (13 * KIB, 544, 3 * 5 * 544 * 13 * KIB)
    assert (size.own_length, size.mixture_of_experts) == (262144, True)
    assert size_of(HYBRID, "-tp 8").cache.per_token == 12 * KIB


def test_full_graphs_need_a_state_block_for_every_sequence(size_of):
    def needed(flags="", **options):
        return size_of(HYBRID, f"{EIGHT_3090S} {flags}", **options).cache.needed_for(32768) / GIB

    assert needed() == pytest.approx(1.73, abs=0.01)
    for without in (needed("--enforce-eager"), needed("--max-num-seqs 16"), needed(version="0.19.0")):
        assert without == pytest.approx(0.51, abs=0.01)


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
        (LATENT, "-tp 8 -dcp 8", 8784),
        (LLAMA_8B, "--kv-cache-dtype turboquant_k8v4", 60_288),
        (LLAMA_8B, "--kv-cache-dtype turboquant_4bit_nc", 46_400),
        (LLAMA_8B, "--kv-cache-dtype turboquant_k3v4_nc", 42_816),
        (LLAMA_8B, "--kv-cache-dtype turboquant_3bit_nc", 39_232),
        (LATENT, "--kv-cache-dtype fp8_ds_mla", 61 * 656),
    ],
)
def test_bytes_per_token(size_of, config, flags, expected):
    assert size_of(config, flags).cache.request_bytes(1024) == 1024 * expected


def test_a_sliding_window_costs_a_fixed_amount_once_the_context_is_longer(size_of):
    config = {**LLAMA_8B, "sliding_window": 1024, "layer_types": ["sliding_attention", "full_attention"] * 16}
    cache = size_of(config).cache
    assert cache.request_bytes(65536) == 64 * KIB * (65536 + 1024 + 2048 + 16)
    assert cache.request_bytes(2048) == 64 * KIB * (2048 + 2048 + 16)
    assert cache.longest_in(cache.request_bytes(65536), 131072) == 65536


@pytest.mark.parametrize(("version", "window_gib"), [("0.25.0", 2.36), ("0.26.0", 3.92)])
def test_gemma_4_has_other_heads_in_its_full_layers(size_of, version, window_gib):
    cache = size_of(GEMMA_4, version=version).cache
    assert cache.per_token == 80 * KIB
    assert cache.request_bytes(65536) - 65536 * 80 * KIB == pytest.approx(window_gib * GIB, rel=0.005)


def test_mamba_2_state(size_of):
    mamba = {"mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8, "conv_kernel": 4}
    config = {**RECORDED, **mamba, "hybrid_override_pattern": "M-M-M-*-", "time_step_limit": [0, float("inf")]}
    page = (8192 + 2 * 8 * 128) * 3 * 2 + 8192 * 128 * 2
    size = size_of(config)
    assert size.cache.per_token == 4 * KIB
    assert 3 * page <= size.cache.state < 3 * (page + 16 * 4 * KIB)


@pytest.mark.parametrize(
    ("config", "flags", "gigabytes"),
    [
        (LLAMA_8B, "", 16.06),
        (MIXTRAL, "-dp 2 --enable-expert-parallel", 48.3),
        (LLAMA_8B, "-tp 2 -pp 2", 16.06 / 4),
        (LLAMA_8B, "--quantization fp8", 9.08),
        ({**LLAMA_8B, "quantization_config": {"quant_method": "awq", "bits": 4}}, "", 5.73),
        (MIXTRAL, "", 93.4),
        (LATENT, "", 2 * 671),
    ],
)
def test_weights_from_the_parameter_count(size_of, config, flags, gigabytes):
    size = size_of(config, flags)
    assert size.weights == pytest.approx(gigabytes * 1e9, rel=0.04)
    assert size.non_kv_low < gigabytes * 1e9 + size.non_kv - size.weights < size.non_kv_high


def about(size):
    """The files' size, and the rotary table that a rank builds."""
    return pytest.approx(size, abs=40 * MIB)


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
    assert (size.weights, size.from_parameters) == (about(15 * GIB), False)


def test_only_the_files_that_the_index_names_count(tmp_path, size_of):
    index = {"metadata": {"total_size": 14 * GIB}, "weight_map": dict(zip("ab", SHARDS, strict=True))}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert size_of(LLAMA_8B).weights == about(14 * GIB)
    assert size_of(LLAMA_8B, files={**SHARDS, "old.safetensors": 9 * GIB}).weights == about(15 * GIB)


def test_a_stale_index_does_not_outrank_the_weights(tmp_path, size_of):
    index = {"metadata": {"total_size": 15 * GIB}, "weight_map": dict(zip("ab", SHARDS, strict=True))}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    quantised = {**LLAMA_8B, "quantization_config": {"quant_method": "awq", "bits": 4}}
    assert size_of(quantised, files={"model.safetensors": 5 * GIB}).weights == about(5 * GIB)


def test_mxfp4_experts_load_larger_than_their_files(size_of):
    size = size_of(GPT_OSS, files={"model.safetensors": 65_248_815_744}, version="0.11.0")
    assert size.weights == pytest.approx(65.9 * GIB, abs=0.2 * GIB)  # padded from 2880 x 2880 to 3072 x 2944


def test_nvfp4_is_read_from_a_file_of_its_own(tmp_path, size_of):
    stored = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(stored))
    size = size_of(LLAMA_8B)
    assert (size.weights, size.cache.per_token) == (pytest.approx(6.03e9, rel=0.02), 64 * KIB)


@pytest.mark.parametrize(("version", "layers"), [("0.13.0", 16), ("0.14.0", 32), ("0.16.0", 32), ("0.17.0", 16)])
def test_some_releases_check_each_stage_against_the_whole_model(size_of, version, layers):
    assert size_of(LLAMA_8B, "-pp 2", version=version).cache.needed_for(1024) == 1024 * layers * 4 * KIB


@pytest.mark.parametrize(
    ("version", "flashinfer", "env", "logit_bytes"),
    [
        ("0.11.0", False, {}, 38),
        ("0.11.0", True, {}, 10),
        ("0.11.0", True, {"VLLM_USE_FLASHINFER_SAMPLER": "0"}, 38),
        ("0.16.0", True, {}, 38),
        ("0.19.0", True, {}, 14),
    ],
)
def test_the_sampler_sets_the_peak_for_a_large_vocabulary(size_of, version, flashinfer, env, logit_bytes):
    size = size_of(LLAMA_8B, card=H100, version=version, flashinfer=flashinfer, env=env)
    assert size.activations == 1024 * 128256 * logit_bytes + 2 * 8192 * 4096 * 2


@pytest.mark.parametrize(
    ("count", "partition", "layers"), [(3, "", [11, 11, 10]), (2, "22,10", [22, 10]), (2, "22,9", [16, 16])]
)
def test_pipeline_stages_follow_the_partition(size_of, count, partition, layers):
    size = size_of(LLAMA_8B, f"-pp {count}", env={"VLLM_PP_LAYER_PARTITION": partition})
    assert [stage.cache.per_token for stage in size.stages] == [each * 4 * KIB for each in layers]
    assert sum(stage.weights for stage in size.stages) == pytest.approx(16.06e9, rel=0.01)


def test_half_a_download_is_not_taken_for_the_model(size_of):
    assert size_of(LLAMA_8B, files={"model-00001-of-00002.safetensors": GIB}).from_parameters


@pytest.mark.parametrize(
    ("change", "flags", "stored", "loaded"),
    [
        ({"torch_dtype": "float32"}, "", 32.12e9, 16.06e9),
        ({}, "--quantization fp8", 16.06e9, 9.08e9),
        ({"tie_word_embeddings": True}, "", 16.06e9, 15.01e9),
        ({"vision_config": {"depth": 1}}, "--language-model-only", 20e9, 16.06e9),
        ({"num_local_experts": 8, "vocab_size": 32000}, "-dp 2", 93.4e9, 48.3e9),
    ],
)
def test_the_lower_bound_holds_where_less_is_loaded_than_is_stored(size_of, change, flags, stored, loaded):
    size = size_of({**LLAMA_8B, **change}, flags, {"model.safetensors": int(stored)})
    assert 0.85 * loaded < size.non_kv_low < loaded + size.non_kv - size.weights < size.non_kv_high


@pytest.mark.parametrize(
    ("flags", "loaded"),
    [
        ("--cpu-offload-gb 10", 93.4e9 - 10 * GIB),
        ("--kt-weight-path w --kt-num-gpu-experts 0", 3.2e9),
        ("--kt-weight-path w --kt-num-gpu-experts 4", 48.3e9),
    ],
)
def test_weights_that_go_to_the_cpu_are_estimated_but_have_no_lower_bound(size_of, flags, loaded):
    mixtral = {**LLAMA_8B, "num_local_experts": 8, "vocab_size": 32000}
    size = size_of(mixtral, flags, {"model.safetensors": int(93.4e9)})
    assert size.weights == pytest.approx(loaded, rel=0.05)
    assert size.non_kv_low < size.non_kv - size.weights


def test_a_gguf_file_in_parts(tmp_path):
    others = {"q4-large-00001-of-00002.gguf": GIB, "q4-large-00002-of-00002.gguf": GIB, "q8.gguf": 8 * GIB}
    save(tmp_path, LLAMA_8B, {"q4-00001-of-00002.gguf": 3 * GIB, "q4-00002-of-00002.gguf": GIB, **others})
    assert estimate("q4-00001-of-00002.gguf", cwd=str(tmp_path)).weights == about(4 * GIB)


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
    newest = estimate("org/name", env=env)
    pinned = estimate("org/name", f"--revision old --download-dir {tmp_path}/big", env)
    assert (newest.cache.per_token, pinned.cache.per_token, pinned.weights) == (128 * KIB, 32 * KIB, about(GIB))
    assert newest.stamp != pinned.stamp
    assert estimate("org/absent", env=env) is None


def test_files_are_read_through_mounts(tmp_path):
    mounts = {"/models/m": str(save(tmp_path, LLAMA_8B))}
    assert estimate("/models/m", host_path=mounts.get).cache.per_token == 128 * KIB
    assert estimate(tmp_path, host_path=mounts.get) is None


@pytest.mark.parametrize(
    ("kind", "version", "length"),
    [
        ("yarn", "0.29.0", 4 * 8192),
        ("yarn", "0.30.0", 131072),
        ("linear", "0.30.0", 4 * 131072),
        ("llama3", "0.29.0", 131072),
    ],
)
def test_rope_scaling_stretches_the_length(size_of, kind, version, length):
    rope = {"rope_type": kind, "factor": 4.0, "original_max_position_embeddings": 8192}
    assert size_of({**LLAMA_8B, "rope_scaling": rope}, version=version).own_length == length


@pytest.mark.parametrize("config", [[], {}, "text", {**RECORDED, "is_encoder_decoder": True}])
def test_no_size_for_a_model_that_is_not_understood(size_of, config):
    assert size_of(config) is None


def test_an_encoder_keeps_no_cache(size_of):
    size = size_of({**RECORDED, "model_type": "xlm-roberta", "max_position_embeddings": 512})
    assert (size.pooling, size.cache.needed_for(512)) == (True, 0)


def test_odd_configs_give_ordered_bounds_or_nothing(size_of):
    chance, sized = random.Random(1), 0
    odd = [None, True, 0, -1, 1, 2**25, 10**30, 1.5, "x", [], [[1]], {}, {"a": 1}]
    for _ in range(300):
        config = dict(chance.choice([LLAMA_8B, LATENT, HYBRID["text_config"]]))
        names = [*config, "sliding_window", "quantization_config", "rope_scaling", "num_kv_shared_layers"]
        config |= {name: chance.choice(odd) for name in chance.sample(names, 3)}
        if size := size_of(config, chance.choice(["", EIGHT_3090S, "-pp 3 -q fp8 --runner pooling"])):
            sized += 1
            assert 0 <= size.non_kv_low <= size.non_kv <= size.non_kv_high
            assert 0 <= size.weights < size.non_kv
            assert msgspec.json.decode(msgspec.json.encode(size), type=type(size)) == size
    assert sized > 100
