"""What a model will take on each rank, estimated from its files. A watched launch gives better numbers."""

from collections.abc import Mapping
from typing import Any

import msgspec

from sidecar.core.launches import EngineArgs, ModelSize
from sidecar.core.units import GIB, MIB
from sidecar.engines.models.architecture import Architecture
from sidecar.engines.models.cache import cache_needs, element_bytes, uses_draft_layers
from sidecar.engines.models.files import HostPath, find_model_files
from sidecar.engines.models.weights import weights_per_rank

_LARGE_CARD = 70 * GIB
_LARGE_CARD_BATCH, _SMALL_CARD_BATCH = (8192, 1024), (2048, 256)  # vLLM's default tokens and sequences a step
_LOGITS_COPIES = 5  # that the sampler holds at once, in float32; older releases hold about twice as many
_OUTSIDE_TORCH = 192 * MIB  # kernels and library workspaces
_GRAPHS = 256 * MIB
_ABSURD = 2**56


def estimate_size(
    args: EngineArgs,
    env: Mapping[str, str],
    cwd: str,
    *,
    host_path: HostPath = lambda path: path,
    card_bytes: int | None = None,
) -> ModelSize | None:
    """None if the model's config.json is not on this host, or describes no model with a KV cache.

    `host_path` turns a path of the engine's into one of this host's. `card_bytes`, the size of the GPU, decides the
    engine's default batch; without it a card under 70 GiB is assumed.
    """
    files = find_model_files(args, env, cwd, host_path)
    if files is None:
        return None
    model = Architecture(_with_overrides(files.config, args))
    if not model.is_decoder:
        return None
    tokens, sequences = _LARGE_CARD_BATCH if (card_bytes or 0) >= _LARGE_CARD else _SMALL_CARD_BATCH
    tokens, sequences = args.max_batched_tokens or tokens, args.max_seqs or sequences
    if args.memory_flags.get("enable-chunked-prefill") == "false" and not args.max_batched_tokens:
        tokens = max(tokens, args.max_model_len or model.own_length() or 0)
    per_token, per_request = cache_needs(model, args, tokens)
    weights = weights_per_rank(model, args, files.weight_bytes)
    peak = _activation_peak(model, args, tokens, sequences)
    graphs = 0 if args.eager else _GRAPHS
    likely_extra, most_extra = _extras(model, args)
    high = int(weights.most * 1.05) + _OUTSIDE_TORCH + max(2 * peak, 832 * MIB) + 2 * graphs + most_extra
    if not per_token or max(high, per_token, per_request) > _ABSURD:
        return None
    return ModelSize(
        weights=weights.likely,
        non_kv=weights.likely + _OUTSIDE_TORCH + peak + graphs + likely_extra,
        non_kv_low=weights.least,
        non_kv_high=high,
        bytes_per_token=per_token,
        bytes_per_request=per_request,
        own_length=model.own_length(),
        mixture_of_experts=bool(model.experts),
        from_parameters=files.weight_bytes is None,
        stamp=files.stamp,
    )


def _with_overrides(config: dict[str, Any], args: EngineArgs) -> dict[str, Any]:
    try:
        overrides = msgspec.json.decode(args.memory_flags.get("hf-overrides", "{}"), type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return config
    merged = {**config, **overrides}
    if isinstance(config.get("text_config"), dict) and isinstance(overrides.get("text_config"), dict):
        merged["text_config"] = {**config["text_config"], **overrides["text_config"]}
    return merged


def _activation_peak(model: Architecture, args: EngineArgs, tokens: int, sequences: int) -> int:
    """The larger of a full step through the widest layer, and of sampling for every sequence."""
    active = model.size("num_experts_per_tok", "experts_per_token") or 2
    width = active * model.expert_width if model.experts else model.intermediate or 4 * model.hidden
    routed = active * model.hidden if model.experts else 0
    forward = tokens * (3 * width // (args.tp or 1) + 4 * model.hidden + routed) * element_bytes(args.dtype)
    return max(forward, min(sequences, tokens) * model.vocabulary * 4 * _LOGITS_COPIES)


def _extras(model: Architecture, args: EngineArgs) -> tuple[int, int]:
    """What features add that the files do not size: the likely amount, and the most."""
    flags = args.memory_flags
    separate_draft = '"model"' in flags.get("speculative-config", "") and not uses_draft_layers(model, args)
    features = (
        (model.multimodal and flags.get("language-model-only") != "true", GIB, 3 * GIB),
        (model.experts, 0, GIB),
        (model.latent, 512 * MIB, 2 * GIB),
        (args.speculative_tokens, 0, 512 * MIB),
        (separate_draft or "speculative-draft-model-path" in flags, GIB, 4 * GIB),
        (flags.get("enable-lora") == "true", 256 * MIB, 2 * GIB),
    )
    return sum(likely for used, likely, _ in features if used), sum(most for used, _, most in features if used)
