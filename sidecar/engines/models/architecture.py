"""A model's shape, from its config.json under any of the names that model families use."""

from typing import Any, Literal

Layer = Literal["full", "window", "state", "none"]

_MOST_LAYERS = 2048
_LAYER_KINDS: dict[str, Layer] = {
    "sliding_attention": "window",
    "chunked_attention": "window",
    "linear_attention": "state",
    "mamba": "state",
    "conv": "none",
    "moe": "none",
    "mlp": "none",
    "M": "state",
    "-": "none",
    "E": "none",
}
_FULL_LAYER_EVERY = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4}  # families whose older configs list no layer types
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "seq_length", "max_seq_len", "model_max_length")
_GENERATING = ("CausalLM", "ConditionalGeneration", "LMHeadModel", "ChatModel", "GLMModel")


class Architecture:
    """A size that is missing or makes no sense reads as 0."""

    def __init__(self, config: dict[str, Any]) -> None:
        inner = (config.get(name) for name in ("text_config", "llm_config", "language_config"))
        self.config = {**config, **next((part for part in inner if isinstance(part, dict)), {})}
        self.multimodal = any(config.get(name) for name in ("vision_config", "audio_config", "vision_encoder"))
        self.layer_count = self.size("num_hidden_layers", "n_layer", "num_layers", "n_layers", "depth")
        self.hidden = self.size("hidden_size", "n_embd", "d_model")
        self.heads = self.size("num_attention_heads", "n_head", "n_heads", "num_heads")
        written_kv_heads = self.size("num_key_value_heads", "num_kv_heads", "multi_query_group_num")
        self.kv_heads = written_kv_heads or (1 if self.config.get("multi_query") else self.heads)
        self.head_dim = self.size("head_dim", "attention_head_dim", "kv_channels") or self.hidden // (self.heads or 1)
        self.intermediate = self.size("intermediate_size", "ffn_hidden_size", "ffn_dim", "n_inner")
        self.vocabulary = self.size("vocab_size", "padded_vocab_size")
        experts = self.size("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
        self.experts = experts if experts > 1 else 0
        self.expert_width = self.size("moe_intermediate_size") or self.intermediate
        self.latent = self.size("kv_lora_rank") and self.size("kv_lora_rank") + self.size("qk_rope_head_dim")
        self.draft_layers = self.size("mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_modules")
        windowed = self.config.get("use_sliding_window") is not False
        self.window = self.size("sliding_window", "attention_chunk_size") if windowed else 0
        self.tied = self.config.get("tie_word_embeddings") is not False
        self.family = self.word("model_type")
        self.active_experts = self.size("num_experts_per_tok", "experts_per_token", "top_k_experts") or 2
        self.positions = self.size(*_LENGTH_KEYS)

    def size(self, *names: str) -> int:
        values = map(self.config.get, names)
        return next((value for value in values if type(value) is int and 0 < value < 2**26), 0)

    def word(self, *names: str) -> str:
        return next((value for value in map(self.config.get, names) if isinstance(value, str)), "")

    def part(self, *names: str) -> dict[str, Any]:
        return next((value for value in map(self.config.get, names) if isinstance(value, dict)), {})

    @property
    def is_understood(self) -> bool:
        has_sizes = 0 < self.layer_count <= _MOST_LAYERS and self.hidden and self.heads and self.head_dim
        return bool(has_sizes and not self.config.get("is_encoder_decoder"))

    @property
    def is_encoder(self) -> bool:
        return "bert" in self.family or self.family in ("new", "gte") or self.config.get("is_causal") is False

    @property
    def generates(self) -> bool:
        names = self.config.get("architectures")
        listed = [str(name) for name in names] if isinstance(names, list) else []
        return not self.is_encoder and (not listed or any(name.endswith(_GENERATING) for name in listed))

    def vision(self) -> "Architecture | None":
        config = self.part("vision_config", "vision_encoder")
        return Architecture(config) if config else None

    def attention(self, kind: Layer) -> tuple[int, int]:
        """The KV heads of a layer of that kind, and their size. Gemma 4's full layers have their own."""
        if kind != "full":
            return self.kv_heads, self.head_dim
        heads = self.size("num_global_key_value_heads") if self.config.get("attention_k_eq_v") else 0
        return heads or self.kv_heads, self.size("global_head_dim") or self.head_dim

    def layers(self) -> list[Layer]:
        """What each layer keeps for a request."""
        if self.is_encoder:
            return ["none"] * self.layer_count
        kinds = self._listed_layers() or self._periodic_layers()
        own = len(kinds) - min(
            self.size("num_kv_shared_layers"), len(kinds) - 1
        )  # the rest reuse earlier layers' cache
        kept: list[Layer] = ["full" if kind == "window" and not self.window else kind for kind in kinds[:own]]
        return kept + ["none"] * (self.layer_count - len(kept))

    def _listed_layers(self) -> list[Layer]:
        for name in ("layer_types", "layers_block_type", "hybrid_override_pattern"):
            listed = self.config.get(name)
            if isinstance(listed, list | str) and listed:
                return [_LAYER_KINDS.get(str(kind), "full") for kind in listed[: self.layer_count]]
        full = self.part("linear_attn_config").get("full_attn_layers")
        if isinstance(full, list):
            return ["full" if number in full else "state" for number in range(1, self.layer_count + 1)]
        return []

    def _periodic_layers(self) -> list[Layer]:
        other: Layer = "state"
        period = self.size("full_attention_interval", "attn_layer_period")
        if not period and self.size("linear_num_value_heads"):
            period = 4
        if not period:
            other = "window"
            period = self.size("sliding_window_pattern") or _FULL_LAYER_EVERY.get(self.family, 0)
        return ["full" if period and number % period == 0 else other for number in range(1, self.layer_count + 1)]

    def splits_among(self, ranks: int) -> bool:
        """Each rank needs whole heads and an equal share of the feed-forward layer. A KV head may be copied."""
        has_whole_kv_heads = self.kv_heads % ranks == 0 or ranks % self.kv_heads == 0
        return self.heads % ranks == 0 and has_whole_kv_heads and self.size("intermediate_size") % ranks == 0

    def own_length(self, *, yarn_stretches: bool) -> int | None:
        """The context length that vLLM takes when none is given."""
        length = self.positions
        rope = self.part("rope_scaling", "rope_parameters")
        kind, factor = rope.get("rope_type") or rope.get("type"), rope.get("factor")
        stretches = (
            kind in ("linear", "dynamic") or (kind == "yarn" and yarn_stretches)
        ) and "gemma3" not in self.family
        if stretches and isinstance(factor, int | float) and 1 <= factor <= 4096:
            original = rope.get("original_max_position_embeddings") if kind == "yarn" else None
            length = int((original if isinstance(original, int) and 0 < original < 2**26 else length) * factor)
        return length or None
