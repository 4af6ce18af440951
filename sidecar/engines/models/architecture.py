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


class Architecture:
    """A size that is missing or makes no sense reads as 0."""

    def __init__(self, config: dict[str, Any]) -> None:
        inner = (config.get(name) for name in ("text_config", "llm_config", "language_config"))
        self.config = {**config, **next((part for part in inner if isinstance(part, dict)), {})}
        self.multimodal = any(config.get(name) for name in ("vision_config", "audio_config", "vision_encoder"))
        self.layer_count = self.size("num_hidden_layers", "n_layer", "num_layers", "n_layers")
        self.hidden = self.size("hidden_size", "n_embd", "d_model")
        self.heads = self.size("num_attention_heads", "n_head", "n_heads")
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

    def size(self, *names: str) -> int:
        values = map(self.config.get, names)
        return next((value for value in values if type(value) is int and 0 < value < 2**26), 0)

    def word(self, *names: str) -> str:
        return next((value for value in map(self.config.get, names) if isinstance(value, str)), "")

    def part(self, *names: str) -> dict[str, Any]:
        return next((value for value in map(self.config.get, names) if isinstance(value, dict)), {})

    @property
    def is_decoder(self) -> bool:
        """Whether it has the sizes of a model that keeps a KV cache."""
        family = self.word("model_type")
        is_encoder = "bert" in family or self.config.get("is_encoder_decoder")
        return bool(0 < self.layer_count <= _MOST_LAYERS and self.heads and self.head_dim and not is_encoder)

    def layers(self) -> list[Layer]:
        """What each layer keeps for a request."""
        kinds = self._listed_layers() or self._periodic_layers()
        shared = min(self.size("num_kv_shared_layers"), len(kinds) - 1)  # the last layers reuse earlier ones' cache
        return ["full" if kind == "window" and not self.window else kind for kind in kinds[: len(kinds) - shared]]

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
            period = self.size("sliding_window_pattern") or _FULL_LAYER_EVERY.get(self.word("model_type"), 0)
        return ["full" if period and number % period == 0 else other for number in range(1, self.layer_count + 1)]

    def own_length(self) -> int | None:
        """The context length that vLLM takes when none is given."""
        length = self.size("max_position_embeddings", "n_positions", "seq_length", "max_seq_len", "model_max_length")
        rope = self.part("rope_scaling", "rope_parameters")
        kind, factor = rope.get("rope_type") or rope.get("type"), rope.get("factor")
        stretches = kind in ("yarn", "linear", "dynamic") and "gemma3" not in self.word("model_type")
        if stretches and isinstance(factor, int | float) and 1 <= factor <= 4096:
            original = rope.get("original_max_position_embeddings") if kind == "yarn" else None
            length = int((original if isinstance(original, int) and 0 < original < 2**26 else length) * factor)
        return length or None
