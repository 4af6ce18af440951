"""What each layer of a model keeps for a request, by its architecture and the keys of its header."""

from msgspec import Struct

from sidecar.core.demand import SizeUnknown
from sidecar.engines.llama_cpp.gguf import MOST_LAYERS, Header


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Every layer keeps keys and values for the whole context. With `key_length_mla`, it keeps only keys.
_FULL = _names("""
    llama llama-embed mistral3 mistral4 deci falcon gpt2 gptneox starcoder starcoder2 bloom stablelm phi2 phi3 phimoe
    qwen qwen2 qwen2moe qwen2vl qwen3 qwen3moe qwen3vl qwen3vlmoe gemma command-r dbrx olmo olmoe internlm2 minicpm
    deepseek deepseek2 chatglm glm4 glm4moe nemotron exaone granite granitemoe ernie4_5 ernie4_5-moe hunyuan-moe
    hunyuan-dense smollm3 seed_oss apertus arcee minimax-m2 dots1 bailingmoe bailingmoe2
""")
# Of each so many layers, the last is full and the others keep a window. A header's own pattern comes first.
_WINDOW_PERIODS = {"gemma2": 2, "gpt-oss": 2, "cohere2": 4, "olmo2": 4, "gemma3": 6, "gemma4": 0}
# Layers with no KV heads keep a recurrent state.
_HYBRID = _names("jamba granitehybrid nemotron_h nemotron_h_moe")
_RECURRENT = _names("mamba mamba2")
_DELTA_NET = _names("qwen3next qwen35 qwen35moe")
BERT_FAMILY = _names("bert modern-bert nomic-bert nomic-bert-moe neo-bert jina-bert-v2 jina-bert-v3 eurobert")
ENCODERS = BERT_FAMILY | {"gemma-embedding"}  # they keep no cache
KNOWN = _FULL.union(_WINDOW_PERIODS, _HYBRID, _RECURRENT, _DELTA_NET, ENCODERS)
# Far beyond any model, so that a damaged header does not pass for a huge one.
_LARGEST = {
    "context_length": 2**27,
    **dict.fromkeys(_names("embedding_length feed_forward_length expert_feed_forward_length ssm.inner_size"), 2**20),
    **dict.fromkeys(_names("attention.head_count attention.head_count_kv expert_used_count ssm.group_count"), 2**12),
    **dict.fromkeys((f"attention.{part}_length{kind}" for part in ("key", "value") for kind in ("", "_swa")), 2**14),
    "ssm.state_size": 2**14,
    "ssm.conv_kernel": 2**8,
    "vocab_size": 2**24,
}


class LayerCache(Struct, frozen=True):
    """Counts of values."""

    keys: int = 0  # for each token
    values: int = 0
    has_window: bool = False
    state: int = 0  # for each slot


class Architecture:
    def __init__(self, header: Header) -> None:
        self.name, self._keys = header.architecture, header.keys
        self.layers = self.number("block_count")
        if not self.name or not 0 < self.layers <= MOST_LAYERS or not header.blocks:
            raise SizeUnknown("its file describes no language model")
        self.vocabulary = header.vocabulary or self.number("vocab_size")
        self.width = self.number("embedding_length")
        self.context = self.number("context_length")
        self.window = self.number("attention.sliding_window")
        self.heads = self.number("attention.head_count")
        for key, largest in _LARGEST.items():
            if self.number(key) > largest:
                raise SizeUnknown(f"its file is damaged: it gives {self.name}.{key} as {self.number(key):,}")
        if self.name in KNOWN and not (self.context and self.width):
            raise SizeUnknown("its file is damaged: it gives no context length, or no width")

    def number(self, key: str, layer: int | None = None, default: int = 0) -> int:
        """Some keys hold a list by layer. Without `layer`, its largest."""
        value = self._keys.get(key, default)
        if isinstance(value, int):
            return value
        return max(value if layer is None else value[layer : layer + 1], default=default)

    def cache(self, layer: int) -> LayerCache:
        if self.name in ENCODERS or self.name not in KNOWN:
            return LayerCache()
        if layer >= self.layers - self.number("attention.shared_kv_layers"):
            return LayerCache()
        kv_heads = self.number("attention.head_count_kv", layer, self.number("attention.head_count", layer))
        if self._is_recurrent(layer, kv_heads):
            inner, state = self.number("ssm.inner_size"), self.number("ssm.state_size")
            channels = inner + 2 * self.number("ssm.group_count") * state
            return LayerCache(state=max(0, self.number("ssm.conv_kernel") - 1) * channels + state * inner)
        has_window = self._has_window(layer)
        keys, values = (kv_heads * self._head_size(part, has_window) for part in ("key", "value"))
        return LayerCache(keys, 0 if self.number("attention.key_length_mla") else values, has_window)

    def _head_size(self, part: str, has_window: bool) -> int:
        size = self.number(f"attention.{part}_length", default=self.width // max(1, self.heads))
        return self.number(f"attention.{part}_length_swa", default=size) if has_window else size

    def _is_recurrent(self, layer: int, kv_heads: int) -> bool:
        if self.name in _DELTA_NET:
            if layer >= self.layers - self.number("nextn_predict_layers"):
                return False
            if "attention.recurrent_layers" in self._keys:
                return bool(self.number("attention.recurrent_layers", layer))
            return (layer + 1) % (self.number("full_attention_interval") or 4) != 0
        if self.name.startswith("nemotron_h") and self.number("feed_forward_length", layer):
            return False
        return self.name in _RECURRENT or (self.name in _HYBRID and not kv_heads)

    def _has_window(self, layer: int) -> bool:
        if self.name not in _WINDOW_PERIODS or not self.window:
            return False
        pattern = self._keys.get("attention.sliding_window_pattern", _WINDOW_PERIODS[self.name])
        if isinstance(pattern, list):
            return any(pattern[layer : layer + 1])
        return not pattern or (layer + 1) % pattern != 0
