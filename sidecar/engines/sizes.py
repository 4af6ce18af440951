"""What a model will take on each rank, estimated from its files. A watched launch gives better numbers."""

from collections.abc import Mapping

from msgspec.structs import replace

from sidecar.core.launches import CacheLayout, EngineArgs, ModelSize
from sidecar.core.readings import Gpu
from sidecar.core.units import GIB
from sidecar.engines.models import runtime
from sidecar.engines.models.architecture import Architecture
from sidecar.engines.models.cache import cache_layout
from sidecar.engines.models.deployment import Behaviour, Deployment, Range, Stage
from sidecar.engines.models.files import HostPath, ModelFiles, find_model_files
from sidecar.engines.models.weights import Weights

_ABSURD = 2**56
_MOST_TP = 16
_MEDIA_TOKENS = 4096  # enough for one image or video of the models that cannot split one between steps
_UNKNOWN_DRAFT = Range(GIB, 0, 4 * GIB)


def estimate_size(
    args: EngineArgs,
    env: Mapping[str, str],
    cwd: str,
    *,
    behaviour: Behaviour,
    host_path: HostPath,
    card: Gpu | None,
    partition: str,
) -> ModelSize | None:
    """None if the model's config.json is not on this host, or describes no model that is understood."""
    files = find_model_files(args, env, cwd, host_path)
    if files is None:
        return None
    run = Deployment(files, args, behaviour, card)
    if not run.model.is_understood:
        return None
    draft = find_model_files(EngineArgs(model=run.draft_model, download_dir=args.download_dir), env, cwd, host_path)
    weights, at_own_length = Weights(run), Deployment(files, replace(args, max_model_len=None), behaviour, card)
    stages = [_stage_size(run, stage, weights, draft, at_own_length) for stage in run.stages(partition)]
    largest = max(stages, key=lambda size: size.non_kv + size.cache.needed_for(run.length))
    keeps_a_cache = largest.cache.request_bytes(1) or run.model.is_encoder
    if not keeps_a_cache or largest.non_kv_high + largest.cache.needed_for(run.length) > _ABSURD:
        return None
    return replace(largest, stages=stages if len(stages) > 1 else [])


def _stage_size(
    run: Deployment, stage: Stage, weights: Weights, draft: ModelFiles | None, at_own_length: Deployment
) -> ModelSize:
    loaded = weights.on(stage)
    if run.draft_model and stage.last:
        known = draft and draft.weight_bytes
        # It may drop its embeddings for the main model's, and parts of it are copied to every rank.
        loaded += Range(known / run.tp, known / run.tp / 2, known) if known else _UNKNOWN_DRAFT
    peak = runtime.activation_peak(run, stage)
    reserved = peak * (1 if run.args.fixed_sizing else run.behaviour.reserved_peak)
    total = loaded + reserved + runtime.workspaces(run) + runtime.graphs(run, stage)
    first_compile = runtime.first_compile(run, stage, peak)
    draft_model = Architecture(draft.config) if draft else None
    vision = run.model.vision()
    cache = cache_layout(run, stage, draft_model if draft_model and draft_model.is_understood else None)
    return ModelSize(
        weights=int(loaded.likely),
        non_kv=int(total.likely),
        non_kv_low=max(int(total.low), 0),
        non_kv_high=int(total.high + first_compile),
        cache=cache,
        activations=int(peak.likely),
        first_compile=int(first_compile),
        longer_steps=max(int(runtime.activation_peak(at_own_length, stage).high - peak.high), 0),
        layers=len(stage.layers),
        own_length=run.own_length,
        least_batch=_least_batch(run, cache),
        tp_sizes=[tp for tp in range(1, _MOST_TP + 1) if run.model.splits_among(tp)],
        pooling=run.pooling,
        mixture_of_experts=bool(run.model.experts),
        latent=bool(run.model.latent),
        uses_encoders=run.uses_encoders,
        vision_work=(vision.size("num_hidden_layers") or 24) * (vision.hidden or 1024) ** 2 if vision else 0,
        from_parameters=run.files.weight_bytes is None,
        stamp=run.files.stamp,
    )


def _least_batch(run: Deployment, cache: CacheLayout) -> int:
    """A step must hold a whole prompt where prompts are not split, else a whole image, and a hybrid's whole block."""
    if run.pooling or run.is_off("enable-chunked-prefill"):
        return run.length
    return max(cache.block, _MEDIA_TOKENS * run.uses_encoders)
