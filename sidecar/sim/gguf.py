"""Writes GGUF files whose tensors are holes: they have their size, read as zeros, and take no room."""

import math
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

_TYPES = {bool: (7, "<?"), int: (4, "<I"), float: (6, "<f")}
_TEXT, _ARRAY = 8, 9
_ALIGNMENT = 32


def _encoded(value: object) -> tuple[int, bytes]:
    if isinstance(value, str):
        return _TEXT, struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, list):
        items = [_encoded(item) for item in value]
        return _ARRAY, struct.pack("<IQ", items[0][0], len(items)) + b"".join(data for _, data in items)
    kind, layout = _TYPES[type(value)]
    return kind, struct.pack(layout, value)


def write_gguf(path: Path, keys: Mapping[str, object], tensors: Mapping[str, Sequence[int]]) -> Path:
    """`tensors` gives each one's dimensions. Their values are 32-bit floats."""
    parts, offset = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(keys))], 0
    for name, value in keys.items():
        kind, data = _encoded(value)
        parts += [_encoded(name)[1], struct.pack("<I", kind), data]
    for name, shape in tensors.items():
        parts += [_encoded(name)[1], struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, 0, offset)]
        offset += 4 * math.prod(shape) + -4 * math.prod(shape) % _ALIGNMENT
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        size = file.write(b"".join(parts))
        file.truncate(size + -size % _ALIGNMENT + offset)
    return path


def write_llama(path: Path, weights: int, layers: int, context: int) -> Path:
    """A Llama with 4 KiB of KV a token in each layer."""
    shape = {"block_count": layers, "context_length": context, "embedding_length": 4096, "vocab_size": 32000}
    shape |= {"feed_forward_length": 14336, "attention.head_count": 32, "attention.head_count_kv": 8}
    keys = {"general.architecture": "llama", **{f"llama.{name}": value for name, value in shape.items()}}
    return write_gguf(path, keys, {f"blk.{layer}.ffn_up.weight": [weights // layers // 4] for layer in range(layers)})
