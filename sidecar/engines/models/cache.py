"""The KV cache and recurrent state that a model needs on one rank, laid out as vLLM does."""

import math
from collections import Counter

from sidecar.core.launches import CacheLayout
from sidecar.engines.models.architecture import Architecture, Layer
from sidecar.engines.models.deployment import Deployment, Stage, element_bytes, round_up

_BLOCK = 16  # tokens
_PACKED_LATENT = 656  # bytes a token in the fp8_ds_mla format
_TURBOQUANT_BITS = {"k8v4": (8, 4), "4bit_nc": (4, 4), "k3v4_nc": (3, 4), "3bit_nc": (3, 3)}  # of keys and values
_TURBOQUANT_PLAIN_LAYERS = 2  # at each end of the model


def cache_layout(run: Deployment, stage: Stage, draft: Architecture | None) -> CacheLayout:
    model = run.model
    layers = model.layers()
    kinds = Counter(layers[index] for index in stage.layers if layers[index] != "none")
    drafted = 0
    if stage.last and run.draft_layers:
        kinds["full"] += run.draft_layers
    elif stage.last and draft and "assistant" not in draft.family:  # Gemma 4's drafts read the main model's cache
        drafted = draft.layer_count * _layer_bytes(run, draft, "full")
    full, windowed = _layer_bytes(run, model, "full"), _layer_bytes(run, model, "window")
    if kinds["full"] and run.is_on("disable-hybrid-kv-cache-manager"):
        return CacheLayout(per_token=kinds["full"] * full + kinds["window"] * windowed + drafted)

    # Each kind of layer is padded to whole groups, and a block is one page in each layer of a group.
    counts = (+kinds).values() or [1]
    group = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
    per_token = round_up(kinds["full"], group) * full + drafted + _unquantised_ends(run, stage)
    parts = run.count("decode-context-parallel-size")  # each keeps that part of a request's tokens
    block, state, least = _BLOCK, 0, 0
    if kinds["state"]:
        block = round_up(math.ceil(state_page(run) / full), _BLOCK) or _BLOCK  # a page must hold one state
        by_default = run.behaviour.caches_state_prefixes and not run.is_off("enable-prefix-caching")
        pages = 1 + (by_default or run.is_on("enable-prefix-caching")) + run.args.speculative_tokens
        state = round_up(kinds["state"], group) * block * full * pages
        if run.behaviour.state_block_floor and "FULL" in run.graph_mode:
            least = run.sequences * group * block * full
    return CacheLayout(
        per_token=math.ceil(per_token / parts),
        block=block,
        window_per_token=round_up(kinds["window"], group) * windowed,
        window=model.window - 1 + _steps_in_flight(run) * run.tokens if kinds["window"] else 0,
        state=state,
        least=least,
        checked_for=model.layer_count / (len(stage.layers) or 1) if run.behaviour.checks_all_stages else 1,
    )


def state_page(run: Deployment) -> int:
    """Bytes of one request's state in one recurrent layer; 0 for a kind of layer that is not known."""
    model = run.model
    if heads := model.size("linear_num_value_heads"):  # gated delta net
        key, value = model.size("linear_key_head_dim"), model.size("linear_value_head_dim")
        width = 2 * model.size("linear_num_key_heads") * key + heads * value
        kernel, state = model.size("linear_conv_kernel_dim"), heads * value * key
    else:  # Mamba 2
        inner = model.size("mamba_num_heads", "mamba_n_heads") * model.size("mamba_head_dim", "mamba_d_head")
        depth = model.size("ssm_state_size", "mamba_d_state", "state_size")
        width = inner + 2 * model.size("n_groups", "mamba_n_groups") * depth
        kernel, state = model.size("conv_kernel", "mamba_d_conv"), inner * depth
    conv_element = element_bytes(run.flags.get("mamba-cache-dtype"), run.element)
    own_element = element_bytes(model.word("mamba_ssm_dtype", "mamba_ssm_cache_dtype"), conv_element)
    state_element = element_bytes(run.flags.get("mamba-ssm-cache-dtype"), own_element)
    conv = width * max(kernel - 1 + run.args.speculative_tokens, 0) * conv_element
    return (conv + state * state_element) // run.tp


def _steps_in_flight(run: Deployment) -> int:
    return (run.args.pp or 1) + (not run.is_off("async-scheduling")) if run.behaviour.steps_in_flight else 1


def _turboquant_bits(run: Deployment) -> tuple[int, int] | None:
    return _TURBOQUANT_BITS.get((run.args.kv_dtype or "").removeprefix("turboquant_"))


def _layer_bytes(run: Deployment, model: Architecture, kind: Layer) -> int:
    """For each token in one layer."""
    if model.latent:  # every rank keeps all of it
        return _PACKED_LATENT if run.args.kv_dtype == "fp8_ds_mla" else math.ceil(model.latent * _element(run))
    heads, size = model.attention(kind)
    heads = max(1, heads // run.tp)  # with more ranks than heads, the heads are copied
    if bits := _turboquant_bits(run):  # a key has a norm, and a value a scale and a zero point
        key, value = bits
        return heads * (size * (key + value) // 8 + 2 * (key < 8) + 4)
    return math.ceil(heads * (size + (model.size("v_head_dim") or size)) * _element(run))


def _element(run: Deployment) -> float:
    if "fp4" in (run.args.kv_dtype or "") or "int4" in (run.args.kv_dtype or ""):
        return 0.5625  # four bits, and a scale for every 16 of them
    stored = run.model.part("quantization_config")
    asks_for_fp8 = stored.get("kv_cache_scheme") or stored.get("kv_cache_quant_algo")
    return element_bytes(run.args.kv_dtype, 1 if asks_for_fp8 else run.element)


def _unquantised_ends(run: Deployment, stage: Stage) -> int:
    """What TurboQuant's first and last layers add for each token, since they stay in 16 bits. Hybrids have none."""
    model = run.model
    if not _turboquant_bits(run) or "state" in model.layers():
        return 0
    plain = sum(min(index, model.layer_count - 1 - index) < _TURBOQUANT_PLAIN_LAYERS for index in stage.layers)
    return plain * (max(1, model.kv_heads // run.tp) * 2 * model.head_dim * 2 - _layer_bytes(run, model, "full"))
