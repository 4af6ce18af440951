"""One model under a command's flags: which card gets each layer, and what it takes there at a given context."""

import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Literal

from msgspec import Struct, structs

from sidecar.core.demand import Allocation, SizeUnknown
from sidecar.engines.llama_cpp.architectures import BERT_FAMILY, ENCODERS, KNOWN, Architecture
from sidecar.engines.llama_cpp.flags import Flags
from sidecar.engines.llama_cpp.gguf import Header

Attention = Literal["full", "window"]

CELL_STEP = 256
_BYTES_PER_32 = {
    "f32": 128,
    "f16": 64,
    "bf16": 64,
    "q8_0": 34,
    "q5_1": 24,
    "q5_0": 22,
    "q4_1": 20,
    "q4_0": 18,
    "iq4_nl": 18,
}
_INPUTS = ("token_embd", "token_types", "position_embd", "per_layer_token_embd")  # they stay on the host
_EXPERTS = ("ffn_up_exps", "ffn_down_exps", "ffn_gate_exps", "ffn_gate_up_exps")
_DEFAULT_SLOTS = 4
_PIPELINE_COPIES = 4  # of each input, so that the devices can work on different batches
_DEFAULT_DRAFT_TOKENS = 3


class Part(Struct):
    """Bytes of one layer, or of all the layers on one card."""

    weights: float = 0
    per_cell: float = 0
    per_window_cell: float = 0
    state: float = 0
    masks: set[Attention] = set()  # one for each kind of attention in it, wherever the cache is
    own_masks: set[Attention] = set()  # those that no earlier card has
    has_output: bool = False
    is_first: bool = False

    def add(self, other: "Part", share: float = 1) -> None:
        self.weights += other.weights * share
        self.per_cell += other.per_cell * share
        self.per_window_cell += other.per_window_cell * share
        self.state += other.state * share
        self.masks |= other.masks
        self.has_output |= other.has_output


class Model:
    """`devices` are CUDA's numbers of the cards in use. Raises SizeUnknown."""

    def __init__(self, header: Header, flags: Flags, devices: Sequence[int]) -> None:
        self.architecture = Architecture(structs.replace(header, keys=header.keys | _overridden_keys(header, flags)))
        self._flags, self._devices = flags, devices
        slots = flags.number("parallel", -1)
        self._slots = slots if slots > 0 else _DEFAULT_SLOTS
        self.streams = 1 if slots <= 0 or flags.is_on("kv-unified") else slots
        batch = flags.number("batch-size", 2048)
        self._step = max(1, min(flags.number("ubatch-size", 512) or batch, batch))
        self._predicts = "draft-mtp" in flags.items("spec-type")
        self._overrides = _tensor_overrides(flags)
        self._pinned: dict[int, int] = {}  # weights that -ot puts on a device
        self._masks_on_cpu: set[Attention] = set()
        self._largest_on_cpu = 0  # such tensors are copied to the first device for each batch
        self._layers = self._offloaded_layers(header)
        is_layered = flags.text("split-mode", "layer") == "layer" and flags.is_on("kv-offload", True)
        self._is_pipeline = len(devices) > 1 and is_layered and not (self._largest_on_cpu or self._overrides)
        self.grows = any(part.masks for part in self._layers)

    @property
    def layer_bytes(self) -> float:
        return sum(part.weights for part in self._layers) / max(1, min(len(self._layers), self.architecture.layers))

    def split(self, shares: Sequence[float]) -> list[Part]:
        """One part for each device."""
        parts = [Part(weights=self._pinned.get(device, 0)) for device in self._devices]
        parts[0].is_first, parts[0].masks = True, set(self._masks_on_cpu)  # it computes batches for the CPU's layers
        shares = shares if sum(shares) > 0 else [1] * len(shares)
        bounds = [end / sum(shares) for end in accumulate(shares)]
        by_rows = self._flags.text("split-mode") in ("row", "tensor")
        for at, layer in enumerate(self._layers):
            if by_rows:
                for part, share in zip(parts, shares, strict=True):
                    part.add(layer, share / sum(shares))
            else:
                parts[min(bisect_right(bounds, at / len(self._layers)), len(parts) - 1)].add(layer)
        for at, part in enumerate(parts):
            part.own_masks = part.masks.difference(*(earlier.masks for earlier in parts[:at]))
        return parts

    def cells(self, context: int) -> int:
        """In each stream."""
        return _padded(_padded(context) // self.streams)

    def use(self, part: Part, context: int, *, is_spilled: bool) -> Allocation:
        cells = window = self.cells(context)
        if not self._flags.is_on("swa-full"):
            window = _padded(min(cells, self.architecture.window * self._slots // self.streams + self._step))
        cache = self.streams * (cells * part.per_cell + window * part.per_window_cell) + part.state
        is_pipeline = self._is_pipeline and not is_spilled
        buffers = self._buffers(part, {"full": cells, "window": window}, is_pipeline) if part.weights else 0
        return Allocation(int(part.weights), int(cache), buffers)

    def _buffers(self, part: Part, cells: Mapping[Attention, int], is_pipeline: bool) -> int:
        """One buffer serves each step of the graph in turn, so the widest step decides."""
        model, step = self.architecture, self._step
        if model.name not in KNOWN:
            return 0
        attended, own = (sum(cells[mask] for mask in masks) for masks in (part.masks, part.own_masks))
        if model.name in ENCODERS:
            attended = own = step
        # Bytes for each token of a batch. A mask arrives as 32-bit values, and its first card halves it for all.
        mask = 2 * (attended + own)
        scores = 2 * own
        if not self._flags.is_on("flash-attn", True):
            scores += 4 * model.heads * min(attended, cells["full"])
        experts = model.number("expert_used_count") * model.number("expert_feed_forward_length")
        feed_forward = 4 * (3 * (experts or model.number("feed_forward_length")) + 2 * model.width)
        logits = 4 * (model.vocabulary + model.width) if part.has_output and model.name not in ENCODERS else 0
        if is_pipeline:
            return step * (max(scores, feed_forward, logits) + _PIPELINE_COPIES * (mask + 8 * model.width))
        layer = step * max(mask + scores + 16 * model.width, feed_forward)
        return max(layer + self._largest_on_cpu * part.is_first, step * logits)

    def _offloaded_layers(self, header: Header) -> list[Part]:
        """The last `-ngl` of the model's layers and its output."""
        model, flags = self.architecture, self._flags
        output = {name: size for name, size in header.others.items() if name.partition(".")[0] not in _INPUTS}
        if "output.weight" not in output and model.name not in BERT_FAMILY and "token_embd.weight" in header.others:
            output["token_embd.weight"] = header.others["token_embd.weight"]
        wanted = gpu_layers(flags)
        first = max(0, model.layers + 1 - wanted) if wanted is not None else 0
        loaded = model.layers - (0 if self._predicts else model.number("nextn_predict_layers"))
        cpu_experts = model.layers if flags.is_on("cpu-moe") else flags.number("n-cpu-moe", 0)
        parts = []
        for layer in range(model.layers):
            tensors = header.blocks.get(layer, {}) if layer < loaded else {}
            on_gpu = self._not_overridden(f"blk.{layer}.", tensors)
            if layer < cpu_experts:
                on_gpu = {name: size for name, size in on_gpu.items() if not name.startswith(_EXPERTS)}
            if layer < first or len(on_gpu) < len(tensors):
                on_cpu = (size for name, size in tensors.items() if layer < first or name not in on_gpu)
                self._largest_on_cpu = max(self._largest_on_cpu, max(on_cpu, default=0))
            parts.append(self._cache(layer) if layer < loaded else Part())
            parts[-1].weights = sum(on_gpu.values())
        self._masks_on_cpu.update(*(part.masks for part in parts[:first]))
        return [*parts, Part(weights=sum(self._not_overridden("", output).values()), has_output=True)][first:]

    def _not_overridden(self, prefix: str, tensors: dict[str, int]) -> dict[str, int]:
        """The tensors that follow their layer. Those that -ot puts on a device are noted in `_pinned`."""
        following = dict(tensors)
        for name, size in tensors.items() if self._overrides else ():
            if target := next((target for pattern, target in self._overrides if pattern.search(prefix + name)), None):
                del following[name]
                if (device := cuda_number(target)) is not None:
                    self._pinned[device] = self._pinned.get(device, 0) + size
        return following

    def _cache(self, layer: int) -> Part:
        cache, flags = self.architecture.cache(layer), self._flags
        part = Part(masks={"window" if cache.has_window else "full"} if cache.keys else set())
        if flags.is_on("kv-offload", True):
            size = cache.keys * self._type_bytes("cache-type-k") + cache.values * self._type_bytes("cache-type-v")
            part.per_cell, part.per_window_cell = (0, size / 32) if cache.has_window else (size / 32, 0)
            drafted = max(0, flags.number("spec-draft-n-max", _DEFAULT_DRAFT_TOKENS)) if self._predicts else 0
            part.state = 4 * cache.state * self._slots * (1 + drafted)
        return part

    def _type_bytes(self, option: str) -> int:
        if size := _BYTES_PER_32.get(self._flags.text(option, "f16")):
            return size
        raise self._flags.invalid(option)


def gpu_layers(flags: Flags) -> int | None:
    """None if the command leaves it to `--fit`."""
    text = flags.text("n-gpu-layers", "auto")
    count = {"auto": -1, "all": -2}.get(text) or flags.number("n-gpu-layers", -1)
    return None if count == -1 else count if count >= 0 else 2**31


def cuda_number(device: str) -> int | None:
    number = device.strip().removeprefix("CUDA")
    return int(number) if number != device.strip() and number.isdecimal() and len(number) < 4 else None


def _padded(cells: int) -> int:
    return -(-cells // CELL_STEP) * CELL_STEP


def _overridden_keys(header: Header, flags: Flags) -> dict[str, int]:
    found = (item.partition("=int:") for item in flags.items("override-kv"))
    prefix = f"{header.architecture}."
    return {key.removeprefix(prefix): int(value) for key, _, value in found if value.isdecimal() and len(value) < 10}


def _tensor_overrides(flags: Flags) -> list[tuple[re.Pattern[str], str]]:
    pairs = [item.partition("=") for item in flags.items("override-tensor")]
    try:
        return [(re.compile(pattern), target) for pattern, _, target in pairs]
    except (re.error, OverflowError, RecursionError) as error:
        raise SizeUnknown(f"a pattern of --override-tensor cannot be read ({error})") from None
