"""The KV cache and recurrent state that a model needs on one rank."""

import math

from sidecar.core.launches import EngineArgs
from sidecar.engines.models.architecture import Architecture

_BLOCK = 16  # tokens
_PACKED_LATENT = 656  # bytes a token in the fp8_ds_mla format


def element_bytes(dtype: str | None, otherwise: int = 2) -> int:
    name = (dtype or "auto").lower()
    if name in ("float32", "float", "fp32"):
        return 4
    if name in ("float16", "bfloat16", "half", "bf16"):
        return 2
    return otherwise if name == "auto" else 1


def _kv_element_bytes(model: Architecture, args: EngineArgs) -> float:
    if "4" in (args.kv_dtype or "").replace("e4m3", ""):
        return 0.5625  # four bits, and a scale for every 16 of them
    stored = model.part("quantization_config")
    asks_for_fp8 = stored.get("kv_cache_scheme") or stored.get("kv_cache_quant_algo")
    return element_bytes(args.kv_dtype, 1 if asks_for_fp8 else element_bytes(args.dtype))


def layer_bytes_per_token(model: Architecture, args: EngineArgs) -> int:
    element = _kv_element_bytes(model, args)
    if model.latent:  # every rank keeps all of it
        return _PACKED_LATENT if args.kv_dtype == "fp8_ds_mla" else math.ceil(model.latent * element)
    heads = max(1, model.kv_heads // (args.tp or 1))  # with more ranks than heads, the heads are copied
    return math.ceil(heads * (model.head_dim + (model.size("v_head_dim") or model.head_dim)) * element)


def state_page(model: Architecture, args: EngineArgs) -> int:
    """Bytes of one request's state in one recurrent layer; 0 for a kind of layer that is not known."""
    if heads := model.size("linear_num_value_heads"):  # gated delta net
        key, value = model.size("linear_key_head_dim"), model.size("linear_value_head_dim")
        width = 2 * model.size("linear_num_key_heads") * key + heads * value
        kernel, state = model.size("linear_conv_kernel_dim"), heads * value * key
    else:  # Mamba 2
        inner = model.size("mamba_num_heads", "mamba_n_heads") * model.size("mamba_head_dim", "mamba_d_head")
        depth = model.size("ssm_state_size", "mamba_d_state", "state_size")
        width = inner + 2 * model.size("n_groups", "mamba_n_groups") * depth
        kernel, state = model.size("conv_kernel", "mamba_d_conv"), inner * depth
    conv_element = element_bytes(args.memory_flags.get("mamba-cache-dtype"), element_bytes(args.dtype))
    own_element = element_bytes(model.word("mamba_ssm_dtype", "mamba_ssm_cache_dtype"), conv_element)
    state_element = element_bytes(args.memory_flags.get("mamba-ssm-cache-dtype"), own_element)
    conv = width * max(kernel - 1 + args.speculative_tokens, 0) * conv_element
    return (conv + state * state_element) // (args.tp or 1)


def uses_draft_layers(model: Architecture, args: EngineArgs) -> bool:
    config = args.memory_flags.get("speculative-config", "")
    return bool(model.draft_layers and args.speculative_tokens) and ("mtp" in config or '"method"' not in config)


def cache_needs(model: Architecture, args: EngineArgs, batched_tokens: int) -> tuple[int, int]:
    """Bytes for each token, and bytes for each request whatever its length, on the fullest pipeline stage."""
    layers, stages = model.layers(), args.pp or 1
    full = math.ceil(layers.count("full") / stages) + model.draft_layers * uses_draft_layers(model, args)
    windowed, recurrent = math.ceil(layers.count("window") / stages), math.ceil(layers.count("state") / stages)
    per_layer = layer_bytes_per_token(model, args)
    length = args.max_model_len or model.own_length() or 0
    span = model.window - 1 + batched_tokens + _BLOCK  # the most tokens that a window holds at a time
    if length <= span or (full and args.memory_flags.get("disable-hybrid-kv-cache-manager") == "true"):
        full, windowed = full + windowed, 0
    if not full:
        return (math.ceil(windowed * per_layer * span / length) if windowed else 0), 0
    per_request = windowed * per_layer * span
    if recurrent:
        per_request += _state_bytes(state_page(model, args), recurrent, full, per_layer, args)
    return full * per_layer, per_request


def _state_bytes(state: int, recurrent: int, full: int, per_layer: int, args: EngineArgs) -> int:
    """A state takes whole attention blocks, and the layers are counted in full groups, as vLLM does."""
    page = math.ceil(state / (per_layer * _BLOCK)) * per_layer * _BLOCK
    group = min(full, recurrent)
    aligned = args.memory_flags.get("enable-prefix-caching") == "true"
    return math.ceil(recurrent / group) * group * page * (1 + aligned + args.speculative_tokens)
