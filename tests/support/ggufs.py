"""Small GGUF files of each kind of model, which the real llama-server loads. All their weights are zero."""

from sidecar.sim.gguf import write_gguf
from tests.support.recording_engine import command, resolved

WIDTH, WORDS = 256, 256
_SHAPE = {
    "block_count": 4,
    "context_length": 32768,
    "embedding_length": WIDTH,
    "feed_forward_length": 512,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.layer_norm_rms_epsilon": 1e-5,
}
_EXPERTS = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 128}
_STATE = {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.time_step_rank": 8}


def _norms(*names, size=WIDTH):
    return {f"{name}_norm.weight": [size] for name in names}


def _matrices(**shapes):
    return {f"{name}.weight": list(shape) for name, shape in shapes.items()}


_ATTENTION = _matrices(attn_q=(WIDTH, 256), attn_k=(WIDTH, 128), attn_v=(WIDTH, 128), attn_output=(256, WIDTH))
_HEAD_NORMS = _norms("attn_q", "attn_k", size=64)
_DENSE = _matrices(ffn_gate=(WIDTH, 512), ffn_up=(WIDTH, 512), ffn_down=(512, WIDTH))
_ROUTED = _matrices(
    ffn_gate_inp=(WIDTH, 4), ffn_gate_exps=(WIDTH, 128, 4), ffn_up_exps=(WIDTH, 128, 4), ffn_down_exps=(128, WIDTH, 4)
)
_LLAMA = _norms("attn", "ffn") | _ATTENTION | _DENSE
_GEMMA = _LLAMA | _HEAD_NORMS | _norms("post_attention", "post_ffw")
_WIDE_HEADS = _norms("attn_q", "attn_k", size=128) | _matrices(
    attn_q=(WIDTH, 512), attn_k=(WIDTH, 256), attn_v=(WIDTH, 256), attn_output=(512, WIDTH)
)
_MAMBA = (
    _norms("attn")
    | _matrices(ssm_in=(WIDTH, 1288), ssm_conv1d=(4, 768), ssm_norm=(512, 1), ssm_out=(512, WIDTH))
    | {"ssm_conv1d.bias": [768], "ssm_dt.bias": [8], "ssm_a": [1, 8], "ssm_d": [1, 8]}
)
_QWEN35 = _norms("attn", "post_attention") | _DENSE
_GATED_ATTENTION = _QWEN35 | _ATTENTION | _HEAD_NORMS | _matrices(attn_q=(WIDTH, 512))
_DELTA_NET = (
    _QWEN35
    | _matrices(attn_qkv=(WIDTH, 1536), attn_gate=(WIDTH, 1024), ssm_conv1d=(4, 1536), ssm_out=(1024, WIDTH))
    | _matrices(ssm_beta=(WIDTH, 8), ssm_alpha=(WIDTH, 8), ssm_norm=(128,))
    | {"ssm_dt.bias": [8], "ssm_a": [8]}
)
_LATENT = (
    _norms("attn", "ffn")
    | _DENSE
    | _matrices(attn_q_a_norm=(64,), attn_q_a=(WIDTH, 64), attn_q_b=(64, 768), attn_output=(512, WIDTH))
    | _matrices(attn_kv_a_norm=(512,), attn_kv_a_mqa=(WIDTH, 576), attn_k_b=(128, 512, 4), attn_v_b=(512, 128, 4))
)
_BERT = (
    _ATTENTION
    | _matrices(attn_k=(WIDTH, 256), attn_v=(WIDTH, 256), ffn_up=(WIDTH, 512), ffn_down=(512, WIDTH))
    | {f"{name}_norm.{part}": [WIDTH] for name in ("attn_output", "layer_output") for part in ("weight", "bias")}
)

# The keys that differ from `_SHAPE`, and the tensors of each layer in a repeating pattern.
MODELS = {
    "llama": ({}, [_LLAMA]),
    "qwen3moe": (_EXPERTS, [_norms("attn", "ffn") | _ATTENTION | _HEAD_NORMS | _ROUTED]),
    "gemma3": ({"block_count": 12, "attention.sliding_window": 1024}, [_GEMMA]),
    "gemma-embedding": ({"attention.sliding_window": 1024}, [_GEMMA]),
    "gemma4": (
        {"block_count": 6, "attention.shared_kv_layers": 2, "embedding_length_per_layer_input": 0}
        | {"attention.sliding_window": 1024, "attention.sliding_window_pattern": [True, False] * 3}
        | {"attention.key_length": 128, "attention.key_length_swa": 64}
        | {"attention.value_length": 128, "attention.value_length_swa": 64},
        [_GEMMA, _GEMMA | _WIDE_HEADS],
    ),
    "qwen35": (
        _STATE
        | {"block_count": 8, "ssm.inner_size": 1024, "ssm.group_count": 2, "full_attention_interval": 4}
        | {"rope.dimension_sections": [8, 8, 16, 0]},
        [_DELTA_NET] * 3 + [_GATED_ATTENTION],
    ),
    "mamba2": (_STATE | {"ssm.inner_size": 512, "ssm.group_count": 1, "attention.head_count": 8}, [_MAMBA]),
    "deepseek2": (
        _EXPERTS
        | {"expert_shared_count": 1, "leading_dense_block_count": 4, "expert_weights_scale": 1.0}
        | {"attention.head_count_kv": 1, "attention.key_length": 576, "attention.value_length": 512}
        | {"attention.key_length_mla": 192, "attention.value_length_mla": 128, "rope.dimension_count": 64}
        | {"attention.kv_lora_rank": 512, "attention.q_lora_rank": 64},
        [_LATENT],
    ),
    "bert": (
        {"context_length": 8192, "attention.head_count_kv": 4, "attention.layer_norm_epsilon": 1e-5}
        | {"attention.causal": False, "pooling_type": 1},
        [_BERT],
    ),
}


def keys_and_tensors(architecture, like=None, words=WORDS, **more):
    """`like` names the model whose shape another architecture takes. In `more`, `__` stands for a dot."""
    own, pattern = MODELS[like or architecture]
    shape = _SHAPE | own | {name.replace("__", "."): value for name, value in more.items()}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *map(str, range(words))]
    keys = {"general.architecture": architecture, **{f"{architecture}.{name}": value for name, value in shape.items()}}
    keys |= {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type_count": 2}
    tensors = _matrices(token_embd=(WIDTH, len(tokens)))
    if (like or architecture) == "bert":
        tensors |= _matrices(position_embd=(WIDTH, 8192), token_embd_norm=(WIDTH,)) | {"token_embd_norm.bias": [WIDTH]}
    else:
        tensors |= _norms("output")
    if (like or architecture) == "gemma4":
        tensors |= _matrices(rope_freqs=(64,))
    for layer in range(shape["block_count"]):
        tensors |= {f"blk.{layer}.{name}": size for name, size in pattern[layer % len(pattern)].items()}
    return keys, tensors


def small_gguf(path, architecture="llama", **options):
    return write_gguf(path, *keys_and_tensors(architecture, **options))


def sized(line, gpus=1, env=None, cwd="/", **options):
    """What the sidecar makes of `llama-server LINE`."""
    return resolved(command(f"llama-server {line}", cwd, **{"HOME": "/none"} | (env or {})), gpus, **options).demand


def unhindered(demand):
    """What it takes on large, empty cards."""
    return demand.start(dict.fromkeys(demand.margins, 2**40))
