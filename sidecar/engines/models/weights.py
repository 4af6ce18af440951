"""The bytes of weights that one rank loads."""

from msgspec import Struct

from sidecar.core.launches import EngineArgs
from sidecar.engines.models.architecture import Architecture
from sidecar.engines.models.cache import element_bytes, uses_draft_layers

_FOUR_BIT_METHODS = ("fp4", "awq", "gptq", "bitsandbytes", "int4", "gguf")
_SCALE_BITS = 0.15  # for each weight, in the formats that have a scale and a zero point for each small group


class Weights(Struct):
    likely: int
    least: int
    most: int


class _Parameters(Struct):
    embeddings: int
    dense: int
    experts: int


def _count_parameters(model: Architecture) -> _Parameters:
    hidden, layers = model.hidden, model.layer_count
    attention = 2 * hidden * model.head_dim * (model.heads + model.kv_heads)
    if model.latent:
        plain, value, rank = model.size("qk_nope_head_dim"), model.size("v_head_dim"), model.size("q_lora_rank")
        query_width = model.heads * (plain + model.size("qk_rope_head_dim"))
        query = rank * (hidden + query_width) if rank else hidden * query_width
        keys = hidden * model.latent + model.size("kv_lora_rank") * model.heads * (plain + value)
        attention = query + keys + model.heads * value * hidden
    sparse = 0
    if model.experts:
        period = model.size("decoder_sparse_step", "interleave_moe_layer_step", "expert_layer_period") or 1
        listed = model.word("hybrid_override_pattern").count("E")
        sparse = min(listed, layers) or max(layers - model.size("first_k_dense_replace"), 0) // period
    activation = model.word("hidden_act", "hidden_activation", "mlp_hidden_act", "activation_function")
    gated = activation in ("", "silu", "swish", "swiglu") or "gemma" in model.word("model_type")
    per_width = (3 if gated else 2) * hidden
    shared = model.size("shared_expert_intermediate_size") or model.size("n_shared_experts") * model.expert_width
    feed_forward = (layers - sparse) * (model.intermediate or 4 * hidden) + sparse * shared
    return _Parameters(
        embeddings=model.vocabulary * hidden * (1 if model.tied else 2),
        dense=layers * attention + per_width * feed_forward,
        experts=sparse * model.experts * per_width * model.expert_width,
    )


def _bits_of_method(method: str) -> int:
    return 4 if any(sign in method.lower() for sign in _FOUR_BIT_METHODS) else 8


def _stored_bits(model: Architecture) -> int | None:
    """Bits for each weight of a checkpoint that is quantised."""
    config = model.part("quantization_config", "compression_config")
    if not config:
        return None
    groups = config.get("config_groups")
    parts = (
        [group.get("weights") for group in groups.values() if isinstance(group, dict)]
        if isinstance(groups, dict)
        else []
    )
    stated = [
        config.get("bits"),
        config.get("w_bit"),
        *(part.get("num_bits") for part in parts if isinstance(part, dict)),
    ]
    if config.get("load_in_8bit"):
        return 8
    bits = [value for value in stated if isinstance(value, int) and 1 <= value <= 16]
    return min(bits) if bits else _bits_of_method(f"{config.get('quant_method')} {config.get('quant_algo')}")


def weights_per_rank(model: Architecture, args: EngineArgs, file_bytes: int | None) -> Weights:
    count, element = _count_parameters(model), element_bytes(args.dtype)
    matrices, embeddings = count.dense + count.experts, count.embeddings * element
    stored_bits, method = _stored_bits(model), args.memory_flags.get("quantization", "None")
    at_load = stored_bits is None and method != "None" and not (args.model or "").endswith(".gguf")
    bits = stored_bits or (_bits_of_method(method) if at_load else None)
    counted = embeddings + matrices * ((bits + _SCALE_BITS * (bits < 8)) / 8 if bits else element)
    if file_bytes is None:
        # The count is exact for plain transformers. It misses encoders, and layers that are left unquantised.
        plain = not bits and set(model.layers()) <= {"full", "window"} and model.intermediate
        likely, least, most = counted, counted * (0.95 if plain else 0.6), counted * (1.05 if plain else 1.4)
        most += model.multimodal * 0.2 * counted
    else:
        likely = most = float(file_bytes)
        if stored_bits is None and not (args.model or "").endswith(".gguf"):
            # A float32 checkpoint is loaded in 16 bits, unless its files show that it is smaller than it says.
            is_wide = model.word("torch_dtype", "dtype") == "float32" and file_bytes > 3 * (matrices + count.embeddings)
            likely = most = file_bytes * element / (4 if is_wide else 2)
        if at_load:
            likely = min(likely, counted)
            most = min(most, likely * 1.25)
        least = likely * 0.98
        if model.tied and likely > counted + embeddings / 2:  # the files may hold the shared matrix twice
            least -= embeddings
        if model.multimodal:  # its encoders may be left out
            least = min(least, max(counted * 0.95, least * 0.7))
        if model.draft_layers and not uses_draft_layers(model, args):
            least *= max(0.5, 1 - 2 * model.draft_layers / model.layer_count)
    share = _share_of_rank(args, count)
    if (args.pp or 1) > 1:  # the end stages hold the embeddings, and layers seldom divide evenly
        most *= 1.1
    if any(name.startswith("offload-") for name in args.memory_flags) or "mm-encoder-only" in args.memory_flags:
        least = 0
    if args.memory_flags.get("runner") == "pooling" or args.memory_flags.keys() & {"convert", "task"}:
        least -= 0 if model.tied else embeddings / 2  # no output matrix
    return Weights(*(max(int(size * share) - args.offloaded_bytes, 0) for size in (likely, least, most)))


def _share_of_rank(args: EngineArgs, count: _Parameters) -> float:
    """Data-parallel replicas each hold the dense layers, but divide the experts among them."""
    written = args.memory_flags.get("data-parallel-size", "")
    replicas = int(written) if written.isdecimal() and 0 < len(written) < 5 else 1
    experts = count.experts / (count.embeddings + count.dense + count.experts or 1)
    return (1 - experts + experts / max(replicas, 1)) / ((args.tp or 1) * (args.pp or 1))
