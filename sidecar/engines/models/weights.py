"""The bytes of weights that one rank loads, which are seldom just the files' size divided by the ranks."""

from collections import Counter

from sidecar.engines.models.architecture import Architecture, Layer
from sidecar.engines.models.deployment import Deployment, Range, Stage, round_up

_FOUR_BIT_METHODS = ("fp4", "awq", "gptq", "bitsandbytes", "int4", "gguf")
_SCALE_BITS = 0.15  # for each weight, in the formats that have a scale and a zero point for each small group
_FP4_BITS = {"mxfp4": 4 + 8 / 32, "nvfp4": 4 + 8 / 16}  # with an 8-bit scale for each block


class Weights:
    """Counts the parameters of each part from config.json, and scales the layers so that all add up to the files."""

    def __init__(self, run: Deployment) -> None:
        self._run, model = run, run.model
        stored = _stored_bits(model)
        method = run.flags.get("quantization", "None")
        self._is_gguf = (run.args.model or "").endswith(".gguf")
        self._quantises_at_load = stored is None and method != "None" and not self._is_gguf
        bits = stored or (_bits_of_method(method) if self._quantises_at_load else None)
        self._is_quantised = bits is not None or self._is_gguf
        self._fp4 = next((name for name in _FP4_BITS if name in str(_quantisation(model)).lower()), None)
        self._per_weight = (
            (_FP4_BITS.get(self._fp4 or "") or bits + _SCALE_BITS * (bits < 8)) / 8 if bits else run.element
        )

        self._embedding = model.vocabulary * model.hidden * run.element
        vision = model.vision()
        self._encoders = _encoder_parameters(vision, model) * run.element if vision else 0
        self._dense = sum(count * _dense_parameters(model, kind) for kind, count in Counter(model.layers()).items())
        self._experts = _expert_parameters(model)
        self._layers = self._layer_bytes()

    def on(self, stage: Stage) -> Range:
        run, model = self._run, self._run.model
        part = len(stage.layers) / model.layer_count
        sparse = self._experts / (self._dense + self._experts)
        # Data-parallel replicas each hold the dense layers, but divide the experts among them.
        experts = self._layers * (part * sparse / run.replicas)
        layers = self._layers * (part * (1 - sparse)) + _kept_on_gpus(experts, run)
        draft = self._layers * (run.draft_layers * stage.last / model.layer_count / run.replicas)
        embeds = stage.first or model.family.startswith(("gemma3", "gemma4", "qwen3_5"))  # these, on every stage
        samples = stage.last and not (run.pooling or model.is_encoder) and not (model.tied and embeds)
        divided = layers + draft + Range.around(self._embedding * (embeds + samples))
        fixed = self._copied_bytes() * part + _rotary_bytes(run)
        if run.has_encoders(stage):
            fixed += self._encoders / run.encoder_ranks
        elif model.multimodal and not self._encoders:  # its encoders are left out, and their size is not known
            divided += Range(0, -0.3 * layers.likely, 0)
        total = divided * (1 / run.tp) + Range.around(fixed) + self._padding() * part
        # Kernels repack quantised weights, and ranks round their parts up.
        doubt = 0.01 + 0.02 * self._is_quantised + 0.01 * (run.tp > 1)
        total += Range(0, -total.likely * doubt / 2, total.likely * doubt)
        # What goes to the CPU depends on the engine's release and on the model's layers, so there is no lower bound.
        uses_cpu = run.args.offloaded_bytes or any(name.startswith(("offload-", "kt-")) for name in run.flags)
        is_unsure = uses_cpu or "mm-encoder-only" in run.flags
        sizes = (total.likely, 0 if is_unsure else total.low, total.high)
        return Range(*(max(size - run.args.offloaded_bytes, 0) for size in sizes))

    def _layer_bytes(self) -> Range:
        """Of all the main model's layers together."""
        run, model = self._run, self._run.model
        parameters = self._dense + self._experts
        counted = parameters * self._per_weight
        if self._fp4 == "mxfp4":  # only the experts are quantised
            counted += self._dense * (run.element - self._per_weight)
        stored = run.files.weight_bytes
        if stored is None:
            # The count is exact for plain transformers. It misses layers that are left unquantised.
            is_plain = not self._is_quantised and "state" not in model.layers() and model.intermediate
            is_exact = is_plain and not model.multimodal
            return Range.around(counted, 0.99, 1.01) if is_exact else Range.around(counted, 0.8, 1.4)

        outside = self._embedding * (1 if model.tied else 2) + self._encoders
        if self._is_gguf:  # which quantises the embeddings too
            self._embedding = int(self._embedding * min(stored / (outside + parameters * run.element), 1))
            outside = self._embedding * (1 if model.tied else 2) + self._encoders
        elif _stored_bits(model) is None:
            # A float32 checkpoint is loaded in 16 bits, unless its files show that it is smaller than it says.
            is_wide = model.word("torch_dtype", "dtype") == "float32" and stored > 3 * (
                parameters + outside / run.element
            )
            stored = stored * run.element // (4 if is_wide else 2)
        if outside > 0.9 * stored:  # the files are not what config.json describes, and they know better
            self._embedding = self._encoders = outside = 0
        layers = float(stored - outside)
        if self._quantises_at_load:
            return Range.around(min(layers, counted), 0.95, 1.25)
        # What the count does not explain may be parts that are never loaded: a draft, or a tied matrix stored twice.
        unexplained = max(layers - counted, 0)
        draft = model.draft_layers * parameters / model.layer_count * run.element
        twice = self._embedding if model.tied and unexplained > self._embedding / 2 else 0
        unused = min(unexplained, draft + (0 if self._is_quantised else twice))
        return Range(layers - unused, max(layers - draft - twice, layers / 2 - unused), layers)

    def _copied_bytes(self) -> float:
        """What a rank holds beyond its part: KV heads where ranks outnumber them, and MLA's shared projections."""
        model, tp = self._run.model, self._run.tp
        if model.latent:
            width = (model.latent + model.size("q_lora_rank")) * (1 - 1 / tp)
        else:
            width = 2 * model.head_dim * max(1 - model.kv_heads / tp, 0)
        attending = sum(kind in ("full", "window") for kind in model.layers())
        routers = model.layer_count * model.experts * self._run.element * (1 - 1 / tp)
        return model.hidden * (attending * width * self._per_weight + routers)

    def _padding(self) -> Range:
        """Kernels for FP4 experts take only certain widths, and the weights are padded to them as they load."""
        run, model = self._run, self._run.model
        if not self._fp4 or not self._experts:
            return Range()
        ranks = run.tp * run.replicas
        width = model.expert_width if run.is_on("enable-expert-parallel") else -(-model.expert_width // ranks)

        def added(hidden_step: int, width_step: int) -> float:
            growth = round_up(model.hidden, hidden_step) * round_up(width, width_step) / (model.hidden * width)
            return self._experts * self._per_weight / ranks * (growth - 1)

        if self._fp4 == "nvfp4":
            return Range(added(1, 64), 0, added(256, 128))
        marlin = added(256, 128)
        return Range(marlin, marlin if run.behaviour.mxfp4_needs_marlin else added(1, 64), added(256, 256))


def _dense_parameters(model: Architecture, kind: Layer) -> int:
    """Of one layer, but for its routed experts."""
    hidden = model.hidden
    if kind == "state" and (heads := model.size("linear_num_value_heads")):
        keys = model.size("linear_num_key_heads") * model.size("linear_key_head_dim")
        mixing = hidden * (2 * keys + 3 * heads * model.size("linear_value_head_dim"))
    elif model.latent:
        plain, value, rank = model.size("qk_nope_head_dim"), model.size("v_head_dim"), model.size("q_lora_rank")
        query_width = model.heads * (plain + model.size("qk_rope_head_dim"))
        query = rank * (hidden + query_width) if rank else hidden * query_width
        keys = hidden * model.latent + model.size("kv_lora_rank") * model.heads * (plain + value)
        mixing = query + keys + model.heads * value * hidden
    else:
        kv_heads, size = model.attention(kind)
        mixing = hidden * size * ((2 + bool(model.config.get("attn_output_gate"))) * model.heads + 2 * kv_heads)
    sparse = _sparse_layers(model) / model.layer_count
    shared = model.size("shared_expert_intermediate_size") or model.size("n_shared_experts") * model.expert_width
    width = (1 - sparse) * (model.intermediate or 4 * hidden) + sparse * shared
    return mixing + int(_matrices(model) * hidden * width)


def _kept_on_gpus(experts: Range, run: Deployment) -> Range:
    """Under SGLang, KTransformers computes all but a number of each layer's experts on the CPU."""
    if "kt-weight-path" not in run.flags or not run.model.experts:
        return experts
    kept = run.flags.get("kt-num-gpu-experts", "")
    return experts * min(float(kept) / run.model.experts, 1) if kept.isdecimal() else Range(0, 0, experts.high)


def _expert_parameters(model: Architecture) -> int:
    return _sparse_layers(model) * model.experts * _matrices(model) * model.hidden * model.expert_width


def _sparse_layers(model: Architecture) -> int:
    if not model.experts:
        return 0
    period = model.size("decoder_sparse_step", "interleave_moe_layer_step", "expert_layer_period") or 1
    listed = min(model.word("hybrid_override_pattern").count("E"), model.layer_count)
    return listed or max(model.layer_count - model.size("first_k_dense_replace"), 0) // period


def _matrices(model: Architecture) -> int:
    """In one feed-forward block: three if it is gated."""
    activation = model.word("hidden_act", "hidden_activation", "mlp_hidden_act", "activation_function")
    return 3 if activation in ("", "silu", "swish", "swiglu") or "gemma" in model.family else 2


def _encoder_parameters(vision: Architecture, model: Architecture) -> int:
    layers = vision.layer_count * vision.hidden * (4 * vision.hidden + _matrices(vision) * vision.intermediate)
    merged = vision.hidden * (vision.size("spatial_merge_size") or 1) ** 2
    return layers and layers + merged * (merged + model.hidden)


def _rotary_bytes(run: Deployment) -> int:
    """The table of sines and cosines that every rank builds, once for each size of head."""
    model = run.model
    if model.is_encoder:
        return 0
    widths = {model.attention(kind)[1] for kind in model.layers() if kind in ("full", "window")}
    return model.positions * (model.size("qk_rope_head_dim") or sum(widths)) * run.element


def _quantisation(model: Architecture) -> dict[str, object]:
    return model.part("quantization_config", "compression_config")


def _bits_of_method(method: str) -> int:
    return 4 if any(sign in method.lower() for sign in _FOUR_BIT_METHODS) else 8


def _stored_bits(model: Architecture) -> int | None:
    """Bits for each weight of a checkpoint that is quantised."""
    config = _quantisation(model)
    if not config:
        return None
    if config.get("load_in_8bit"):
        return 8
    groups = config.get("config_groups")
    parts = (
        [each.get("weights") for each in groups.values() if isinstance(each, dict)] if isinstance(groups, dict) else []
    )
    stated = [
        config.get("bits"),
        config.get("w_bit"),
        *(part.get("num_bits") for part in parts if isinstance(part, dict)),
    ]
    bits = [value for value in stated if isinstance(value, int) and 1 <= value <= 16]
    return min(bits) if bits else _bits_of_method(f"{config.get('quant_method')} {config.get('quant_algo')}")
