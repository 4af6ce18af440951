"""What a `llama-server` command takes on its cards, after `--fit` has looked at the free memory."""

import re
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence

from sidecar.core.demand import ESTIMATE_ERROR, NEEDED_CONTEXT, Allocation, SizeUnknown, Usage
from sidecar.core.units import MIB
from sidecar.engines.llama_cpp.architectures import KNOWN
from sidecar.engines.llama_cpp.files import ModelFiles
from sidecar.engines.llama_cpp.flags import Flags
from sidecar.engines.llama_cpp.placement import CELL_STEP, Model, Part, cuda_number, gpu_layers

TARGET_VARIABLE = "LLAMA_ARG_FIT_TARGET"
_DEFAULT_TARGET_MIB = 1024
_SHORTEST_CONTEXT = 4096
_PROJECTOR_BUFFERS = 1024 * MIB  # at most; the estimate leaves them out, but --fit counts them
_STEPS = 4096  # from the engine's own targets to those that leave just the limits
_UNORDERED = "its cards differ, and without CUDA_DEVICE_ORDER=PCI_BUS_ID their order is not certain"

_Split = list[list[Part]]  # for the model and any draft, the part on each card


def _devices_in_use(flags: Flags, visible: int) -> list[int]:
    """CUDA's numbers, in the order that `-ts` and `--fit-target` follow. Raises SizeUnknown."""
    devices = list(range(visible))
    if named := flags.text("device"):
        numbers = [cuda_number(name) for name in named.split(",")]
        devices = [number for number in dict.fromkeys(numbers) if number is not None and number < visible]
        if len(devices) < len(numbers):
            raise SizeUnknown(f"--device {named} names other devices than its {visible} CUDA cards")
    if flags.text("split-mode") != "none":
        return devices
    if not 0 <= (main := flags.number("main-gpu", 0)) < len(devices):
        raise flags.invalid("main-gpu")
    return [devices[main]]


class ServerDemand:
    """A `core.demand.Demand`. `gpus` are the cards that CUDA shows it, in CUDA's order if `is_ordered`."""

    def __init__(self, flags: Flags, files: ModelFiles, gpus: Sequence[int], *, is_ordered: bool) -> None:
        self._flags, self._gpus, self._is_ordered = flags, list(gpus), is_ordered
        self._models: list[Model] = []  # the model, then any draft
        self._projector = 0
        self._shares: list[float] = []
        self._longest = self._shortest = _SHORTEST_CONTEXT
        self.unknown: str | None = None
        self.margins = dict.fromkeys(gpus, _DEFAULT_TARGET_MIB * MIB)
        self.picks_context = self.spills = True
        self.may_hold_less = flags.text("sleep-idle-seconds", "-1") != "-1"
        self.pooling = flags.is_on("embeddings") or flags.is_on("reranking")
        try:
            devices = self._choose_devices()
            self._read_fit_options()
            self._read_files(files, devices)
        except SizeUnknown as cause:
            self.unknown = str(cause)
        self.changed = files.changed
        self.can_be_held = self.picks_context and not self.unknown and "fit-target" not in flags

    def least(self, free: Mapping[int, int]) -> Usage:
        return self._whole(free, self._shortest)

    def need(self, free: Mapping[int, int]) -> Usage:
        return self._whole(free, max(self._shortest, min(self._longest, NEEDED_CONTEXT)))

    def start(self, free: Mapping[int, int]) -> Usage:
        return self._fitted(self._split(free), free, self.margins)

    def longest_context(self, free: Mapping[int, int]) -> int:
        split, model = self._split(free), self._models[0]

        def is_too_long(cells: int) -> bool:
            usage = self._usage(split, cells * model.streams)
            if self.spills:
                return self._rebalanced(usage, free, self.margins, may_spill=True).spilled > 0
            return any(card.total > free[gpu] for gpu, card in usage.cards.items())

        lengths = range(CELL_STEP, model.architecture.context + CELL_STEP, CELL_STEP)
        return min(model.architecture.context, bisect_left(lengths, True, key=is_too_long) * CELL_STEP)

    def held_to(self, free: Mapping[int, int], limits: Mapping[int, int]) -> tuple[dict[str, str], Usage]:
        """With fixed layers only the sum of the targets counts, so they rise together until each limit is met."""
        split = self._split(free)
        as_written = self._fitted(split, free, self.margins)
        least = self.least(free).total + (_PROJECTOR_BUFFERS if self._projector else 0)
        needed = self.need(free).kv_tokens or 0
        more = {gpu: max(0, free[gpu] - margin - limits.get(gpu, free[gpu])) for gpu, margin in self.margins.items()}
        if not self._is_ordered:
            more = dict.fromkeys(more, max(more.values()))

        def targets(step: int) -> dict[int, int]:
            return {gpu: -(-(size + more[gpu] * step // _STEPS) // MIB) * MIB for gpu, size in self.margins.items()}

        def is_too_high(step: int) -> bool:
            room = sum(free[gpu] - size - ESTIMATE_ERROR for gpu, size in targets(step).items())
            usage = self._fitted(split, free, targets(step))
            return room < least or usage.spilled > 0 or (usage.kv_tokens or 0) < needed

        def is_enough(step: int) -> bool:
            cards = self._fitted(split, free, targets(step)).cards
            return all(card.total <= limits.get(gpu, card.total) for gpu, card in cards.items())

        if is_enough(0) or not any(more.values()):
            return {}, as_written
        steps = range(_STEPS * sum(free[gpu] for gpu in more) // sum(more.values()))
        highest = bisect_left(steps, True, key=is_too_high) - 1
        chosen = targets(max(0, min(highest, bisect_left(steps, True, lo=_STEPS, key=is_enough))))
        if (usage := self._fitted(split, free, chosen)) == as_written:
            return {}, as_written
        texts = [str(size // MIB) for size in chosen.values()]
        return {TARGET_VARIABLE: texts[0] if len(set(texts)) == 1 else ",".join(texts)}, usage

    def _whole(self, free: Mapping[int, int], automatic_context: int) -> Usage:
        usage = self._usage(self._split(free), automatic_context if self.picks_context else self._longest)
        return self._rebalanced(usage, free, self.margins, may_spill=False) if self.spills else usage

    def _choose_devices(self) -> list[int]:
        devices = _devices_in_use(self._flags, len(self._gpus))
        if len(devices) < len(self._gpus) and not self._is_ordered:
            raise SizeUnknown(_UNORDERED)
        self._gpus = [self._gpus[device] for device in devices]
        self.margins = {gpu: self.margins[gpu] for gpu in self._gpus}
        return devices

    def _read_fit_options(self) -> None:
        flags, several = self._flags, len(self._gpus) > 1
        fits = flags.is_on("fit", True) and flags.text("split-mode") != "tensor"
        if several and "tensor-split" in flags:
            self._shares = self._by_device("tensor-split", _share, 0.0)
        is_placed = any(self._shares) or (several and flags.text("split-mode") == "row") or flags.is_on("cpu-moe")
        is_placed = is_placed or "override-tensor" in flags or flags.number("n-cpu-moe", 0) > 0
        self.picks_context = fits and "ctx-size" not in flags
        self.spills = fits and gpu_layers(flags) is None and not is_placed
        if "fit-target" in flags:
            targets = self._by_device("fit-target", lambda text: flags.leading_number("fit-target", text), 1024)
            if not re.search("[,/]", flags.text("fit-target")):
                targets = targets[:1] * len(targets)
            self.margins = {gpu: int(max(0, size)) * MIB for gpu, size in zip(self._gpus, targets, strict=True)}
        if "rpc" in flags:
            raise SizeUnknown("--rpc puts part of it on other hosts")
        if len(set(self._shares)) > 1 and not self._is_ordered:
            raise SizeUnknown(_UNORDERED)

    def _by_device(self, option: str, read: Callable[[str], float], default: float) -> list[float]:
        try:
            values = [read(text) for text in re.split("[,/]+", self._flags.text(option).rstrip(",/"))]
        except ValueError:
            raise self._flags.invalid(option) from None
        return [*values, *[default] * len(self._gpus)][: len(self._gpus)]

    def _read_files(self, files: ModelFiles, devices: list[int]) -> None:
        """What was read before a failure stays, as a lower bound."""
        flags = self._flags
        path = files.named_path or files.model_path(flags)
        model = Model(files.header(path), flags, devices)
        if not any(name in flags for name in ("model", "hf-repo", "model-url", "docker-repo")):
            self._longest = self._shortest = 0
            self.may_hold_less = True
            self._models.append(model)
            raise SizeUnknown("its flags cannot be seen, so only its weights are counted")
        self._longest = max(0, flags.number("ctx-size", 0)) or model.architecture.context * model.streams
        self._shortest = min(self._longest, max(1, flags.number("fit-ctx", _SHORTEST_CONTEXT)) * model.streams)
        self._models.append(model)
        self._projector = files.projector_bytes(flags, path)
        draft = flags.of_the_draft()
        if ("model" in draft or "hf-repo" in draft) and draft.text("device") != "none":
            self._models.append(Model(files.header(files.model_path(draft)), draft, devices))
        if name := next((each.architecture.name for each in self._models if each.architecture.name not in KNOWN), None):
            raise SizeUnknown(f"the KV cache of its architecture, {name}, is not known")
        self.picks_context &= model.grows

    def _split(self, free: Mapping[int, int]) -> _Split:
        shares = self._shares if any(self._shares) else [max(0, free[gpu]) for gpu in self._gpus]
        return [model.split(shares) for model in self._models]

    def _usage(self, split: _Split, context: int, *, is_spilled: bool = False) -> Usage:
        usage = Usage(cards={gpu: Allocation() for gpu in self._gpus})
        usage.cards[self._gpus[0]].weights = self._projector
        for model, parts in zip(self._models, split, strict=True):
            for card, part in zip(usage.cards.values(), parts, strict=True):
                use = model.use(part, context, is_spilled=is_spilled)
                card.weights += use.weights
                card.cache += use.cache
                card.buffers += use.buffers
        if self._models and (model := self._models[0]).grows:
            cells = model.cells(context)
            usage.kv_tokens, usage.context = cells * model.streams, min(cells, model.architecture.context)
        return usage

    def _fitted(self, split: _Split, free: Mapping[int, int], targets: Mapping[int, int]) -> Usage:
        """First the context is cut by what all cards lack together, then layers are moved."""
        context, room = self._longest, float(sum(free[gpu] - targets[gpu] for gpu in self._gpus))
        if self.picks_context and self._models and (most := self._usage(split, context).total) > room:
            model, least = self._models[0], self._usage(split, self._shortest).total
            if len(self._gpus) > 1:  # it allows for layers that do not divide evenly
                pieces = 6 if model.architecture.number("expert_count") else 2
                room -= (len(self._gpus) + 1) * model.layer_bytes / pieces
            context = self._shortest + int((context - self._shortest) * (room - least) / max(1, most - least))
            context = max(self._shortest, context - context % (CELL_STEP * model.streams))
        usage = self._usage(split, context)
        if self.spills and self._rebalanced(usage, free, targets, may_spill=True).spilled:
            # Its buffers shrink once a layer is on the CPU, but that layer stays there.
            usage = self._rebalanced(self._usage(split, context, is_spilled=True), free, targets, may_spill=True)
            usage.spilled = max(usage.spilled, int(self._models[0].layer_bytes))
        return usage

    def _rebalanced(self, usage: Usage, free: Mapping[int, int], targets: Mapping[int, int], may_spill: bool) -> Usage:
        """Where a card misses its target, layers go by the room on each. This is right to within one layer."""
        room = {gpu: free[gpu] - targets[gpu] - card.buffers for gpu, card in usage.cards.items()}
        if all(card.weights + card.cache <= room[gpu] for gpu, card in usage.cards.items()):
            return usage
        weights, cache = (sum(getattr(card, part) for card in usage.cards.values()) for part in ("weights", "cache"))
        whole = sum(max(0, size) for size in room.values())
        if not weights + cache or (whole < weights + cache and not may_spill):
            return usage
        for gpu, card in usage.cards.items():
            share = max(0, room[gpu]) / max(whole, weights + cache)
            card.weights, card.cache = int(weights * share), int(cache * share)
        usage.spilled = max(0, weights + cache - whole)
        return usage


def _share(text: str) -> float:
    if not 0 <= (share := float(text)) < 2**31:
        raise ValueError(text)
    return share
