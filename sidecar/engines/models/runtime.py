"""What vLLM finds in use besides the weights when it profiles a step: activations, workspaces and CUDA graphs."""

from sidecar.core.units import GIB, MIB
from sidecar.engines.models.deployment import Deployment, Range, Stage

_LATENT_WORKSPACE_TOKENS = 65536
_QWEN_IMAGE_TOKENS = 16384  # of the largest image, which the profile always includes
_MOST_GRAPH_TOKENS = 512

# Measured: these are taken by CUDA and its libraries, so no formula in vLLM gives them.
_KERNELS = Range(48 * MIB, 16 * MIB, 512 * MIB)
_KERNELS_FROM_ADA = Range(240 * MIB, 64 * MIB, 416 * MIB)
_COMMUNICATOR = Range(128 * MIB, 0, 512 * MIB)  # torch's own, which is set up at its first use
_COMMUNICATOR_ON_NVSWITCH = Range(1.75 * GIB, 0, 2.5 * GIB)
_FIRST_GRAPH = 76 * MIB
_GRAPH_PER_LAYER = 0.1 * MIB
_FLASHINFER_WORKSPACE = 394 * MIB


def activation_peak(run: Deployment, stage: Stage) -> Range:
    """The encoder, the layers and the sampler run one after another, so the largest of them counts."""
    model = run.model
    hidden_states = run.tokens * model.hidden * run.element
    logits = run.sequences * model.vocabulary * (stage.last and not run.pooling)
    sampling = run.behaviour.logit_bytes * (logits * (1 + run.args.speculative_tokens / 2))
    experts = Range.around(_expert_workspace(run), 0.5, 1.5)
    peaks = [
        experts + Range.around(_layer_peak(run, run.tokens), 0.6, 1.1),
        experts * run.behaviour.keeps_expert_workspace + sampling + Range.around(2 * hidden_states, 0.5, 1.5),
        _encoder_peak(run) if run.has_encoders(stage) and not run.is_on("skip-mm-profiling") else Range(),
    ]
    return Range(max(each.likely for each in peaks), max(each.low for each in peaks), max(each.high for each in peaks))


def first_compile(run: Deployment, stage: Stage, peak: Range) -> float:
    """What an empty compile cache adds to the peak: tuning the kernels makes a second embedding matrix."""
    if run.args.eager or not stage.first:
        return 0
    model = run.model
    return max((model.vocabulary / run.tp + 2 * run.tokens) * model.hidden * run.element - peak.likely, 0)


def workspaces(run: Deployment) -> Range:
    """Kernels, libraries' buffers and the features that the files do not size."""
    is_recent = run.on_large_card or (run.card and (run.card.capability or (0, 0)) >= (8, 9))
    total = _KERNELS_FROM_ADA if is_recent else _KERNELS
    if run.tp * run.replicas * (run.args.pp or 1) > 1:
        name = run.card.name if run.card else ""
        on_switch = run.on_large_card and not any(word in name for word in ("PCIe", "NVL", "RTX"))
        total += _COMMUNICATOR_ON_NVSWITCH if on_switch and run.tp * run.replicas > 1 else _COMMUNICATOR
    if run.replicas > 1 and run.model.experts:  # buffers for sending tokens between replicas
        total += Range(256 * MIB, 0, 2 * GIB)
    if run.is_on("enable-lora"):
        total += Range(256 * MIB, 0, 2 * GIB)
    if run.args.speculative_tokens:
        total += Range(0, 0, 512 * MIB)
    if run.args.sleep_mode:  # before 0.27, torch miscounts what the sleep allocator holds
        total += Range(0, -768 * MIB, 0)
    return total


def graphs(run: Deployment, stage: Stage) -> Range:
    mode = run.graph_mode
    if mode == "NONE":
        return Range()
    decoding = run.sequences * (1 + run.args.speculative_tokens)
    largest = min(2 * decoding, _MOST_GRAPH_TOKENS, run.tokens)
    if "max-cudagraph-capture-size" in run.flags:
        largest = min(run.count("max-cudagraph-capture-size"), run.tokens)
    count = ("PIECEWISE" in mode) * _graph_count(largest) + ("FULL" in mode) * _graph_count(min(decoding, largest))
    likely = _FIRST_GRAPH + _layer_peak(run, largest) + count * max(len(stage.layers) * _GRAPH_PER_LAYER, MIB)
    charged = run.behaviour.graphs
    # FlashInfer is chosen for a quantised cache on most cards, and makes its workspace for the first graph.
    workspace = _FLASHINFER_WORKSPACE * (run.args.kv_dtype not in (None, "auto"))
    return Range(likely * charged.likely, 0.3 * likely * charged.low, (2 * likely + workspace) * charged.high)


def _graph_count(largest: int) -> int:
    """Batches of 1, 2 and 4, then every 8 up to 256, then every 16."""
    return min(largest.bit_length(), 3) + min(largest, 256) // 8 + max(largest - 256, 0) // 16


def _layer_peak(run: Deployment, tokens: int) -> float:
    """A feed-forward block's two results beside the residual stream, or else MLA's workspace."""
    model = run.model
    width = model.intermediate or 4 * model.hidden
    if model.experts and not model.size("first_k_dense_replace"):
        width = model.size("shared_expert_intermediate_size")
    widest = tokens * max(3 * width, 4 * model.heads * model.head_dim) / run.tp
    if model.latent and tokens == run.tokens:
        per_token = model.heads / run.tp * (model.size("qk_nope_head_dim") + model.size("v_head_dim"))
        widest = max(widest, min(8 * run.length, _LATENT_WORKSPACE_TOKENS) * per_token)
    return (widest + 4 * tokens * model.hidden) * run.element


def _expert_workspace(run: Deployment) -> int:
    model = run.model
    if not model.experts:
        return 0
    width = model.expert_width // (1 if run.is_on("enable-expert-parallel") else run.tp * run.replicas)
    routed = run.tokens * run.replicas * model.active_experts  # every replica's tokens reach every expert
    return routed * (max(width, model.hidden) + max(2 * width, model.hidden)) * run.element


def _encoder_peak(run: Deployment) -> Range:
    vision = run.model.vision()
    if not vision or not vision.hidden:
        return Range(GIB, 0, 3 * GIB)
    merged = (vision.size("spatial_merge_size", "pooling_kernel_size") or 1) ** 2
    if per_image := run.model.size("mm_tokens_per_image"):
        merged = (vision.size("image_size") // (vision.size("patch_size") or 1)) ** 2 // per_image or merged
    tokens = max(run.tokens, _QWEN_IMAGE_TOKENS if run.model.family.startswith("qwen") else 0)
    per_patch = 2 * (vision.intermediate or 4 * vision.hidden) / run.encoder_ranks + 4 * vision.hidden
    pixels = 3 * (vision.size("temporal_patch_size") or 1) * vision.size("patch_size") ** 2
    # The processor's own limits on an image's size are not read, and they often make it smaller.
    return Range.around(tokens * merged * (per_patch + pixels) * run.element, 0.25, 1.5)
