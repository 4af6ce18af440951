"""A model as one command runs it: its shape and files, and the flags, release and card that change its size."""

import math
from typing import Any

import msgspec
from msgspec import Struct

from sidecar.core.launches import EngineArgs
from sidecar.core.readings import Gpu
from sidecar.core.units import GIB
from sidecar.engines.models.architecture import Architecture
from sidecar.engines.models.files import ModelFiles

_POOLING_TASKS = ("pooling", "embed", "embedding", "classify", "score", "reward")


class Range(Struct, frozen=True):
    """Bytes that are known only roughly."""

    likely: float = 0
    low: float = 0
    high: float = 0

    @classmethod
    def around(cls, likely: float, down: float = 1, up: float = 1) -> "Range":
        return cls(likely, likely * down, likely * up)

    def __add__(self, other: "Range") -> "Range":
        """Independent errors seldom all fall the same way, so they add as squares."""
        likely = self.likely + other.likely
        below = math.hypot(self.likely - self.low, other.likely - other.low)
        above = math.hypot(self.high - self.likely, other.high - other.likely)
        return Range(likely, likely - below, likely + above)

    def __mul__(self, factor: float) -> "Range":
        return Range(self.likely * factor, self.low * factor, self.high * factor)


class Behaviour(Struct, kw_only=True, frozen=True):
    """What differs between releases of an engine. The defaults cover a release that is not known."""

    logit_bytes: Range = Range(14, 2, 38)  # that the sampler holds at once for each logit
    graphs: Range = Range(1, 0, 1)  # 1 where CUDA graphs are charged to the budget
    reserved_peak: float = 1  # what it keeps for activations when it sizes itself, as a multiple of their peak
    keeps_expert_workspace: bool = True  # from one step to the next
    steps_in_flight: bool = False  # a sliding window holds the tokens of every step that is in flight
    checks_all_stages: bool = False  # each pipeline stage must have room for a request in every layer of the model
    yarn_stretches: bool = True  # YaRN's factor scales the default length
    state_block_floor: bool = False  # full CUDA graphs need a state block for every sequence
    caches_state_prefixes: bool = False  # prefix caching is on by default for models with recurrent layers
    vision_on_every_stage: bool = True
    mxfp4_needs_marlin: bool = False  # no other kernels come with it


class Stage(Struct, frozen=True):
    """One pipeline stage; without pipeline parallelism, the whole model."""

    layers: range
    first: bool
    last: bool


class Deployment:
    def __init__(self, files: ModelFiles, args: EngineArgs, behaviour: Behaviour, card: Gpu | None) -> None:
        self.files, self.args, self.behaviour, self.card = files, args, behaviour, card
        self.flags = args.memory_flags
        self.model = model = Architecture(_merged(files.config, self.mapping("hf-overrides")))
        self.tp = args.tp or 1
        self.replicas = self.count("data-parallel-size")
        self.element = element_bytes(args.dtype)
        self.own_length = model.own_length(yarn_stretches=behaviour.yarn_stretches)
        self.length = args.max_model_len or self.own_length or 0
        task = self.flags.get("runner") or self.flags.get("task") or self.flags.get("convert") or "auto"
        self.pooling = task in _POOLING_TASKS or (task == "auto" and (files.embeds or not model.generates))
        self.tokens, self.sequences = self._batch()
        limits = self.mapping("limit-mm-per-prompt")
        no_images = limits.get("image") == 0 and (limits.get("video") == 0 or not model.family.startswith("qwen"))
        self.uses_encoders = model.multimodal and not (self.is_on("language-model-only") or no_images)
        speculation = self.mapping("speculative-config")
        method = str(speculation.get("method") or self.flags.get("spec-method") or "mtp")
        draft = speculation.get("model") or self.flags.get("spec-model", self.flags.get("speculative-draft-model-path"))
        self.draft_layers = model.draft_layers if args.speculative_tokens and "mtp" in method else 0
        self.draft_model = draft if isinstance(draft, str) and not self.draft_layers and "ngram" not in method else None

    def is_on(self, flag: str) -> bool:
        return self.flags.get(flag) == "true"

    def is_off(self, flag: str) -> bool:
        return self.flags.get(flag) == "false"

    def count(self, flag: str) -> int:
        text = self.flags.get(flag, "")
        return max(int(text), 1) if text.isdecimal() and len(text) < 7 else 1

    def mapping(self, flag: str) -> dict[str, Any]:
        try:
            return msgspec.json.decode(self.flags.get(flag, "{}"), type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError):
            return {}

    @property
    def on_large_card(self) -> bool:
        """By vLLM's own test, which picks its default batch."""
        return bool(self.card and self.card.total >= 70 * GIB and "a100" not in self.card.name.lower())

    @property
    def graph_mode(self) -> str:
        """Which CUDA graphs are captured, in vLLM's words."""
        level = self.flags.get("optimization-level")
        usual = "NONE" if level == "0" else "PIECEWISE" if level == "1" or self.pooling else "FULL_AND_PIECEWISE"
        written = self.mapping("compilation-config").get("cudagraph_mode")
        return "NONE" if self.args.eager else str(written or usual).upper()

    def stages(self, partition: str) -> list[Stage]:
        """`partition` is each stage's layers, such as `20,12`, or else empty."""
        layers, count = self.model.layer_count, self.args.pp or 1
        sizes = [int(part) for part in partition.split(",") if part.strip().isdecimal() and len(part) < 7]
        if len(sizes) != count or sum(sizes) != layers:
            # vLLM gives the remainder to the stages before the last, from the back.
            sizes = [layers // count + (count - 1 - layers % count <= index < count - 1) for index in range(count)]
        starts = [sum(sizes[:index]) for index in range(count)]
        return [
            Stage(range(start, start + size), index == 0, index == count - 1)
            for index, (start, size) in enumerate(zip(starts, sizes, strict=True))
        ]

    def has_encoders(self, stage: Stage) -> bool:
        return self.uses_encoders and (stage.first or self.behaviour.vision_on_every_stage)

    @property
    def encoder_ranks(self) -> int:
        """How many ranks divide an encoder among them. Gemma 4's is Transformers' own, so every rank has all of it."""
        return 1 if "gemma4" in self.model.family or self.flags.get("mm-encoder-tp-mode") == "data" else self.tp

    def _batch(self) -> tuple[int, int]:
        """The most tokens and sequences of one step."""
        scale = 2 if self.flags.get("performance-mode") == "throughput" else 1
        tokens, sequences = (8192, 1024) if self.on_large_card else (2048, 256)
        sequences = self.args.max_seqs or scale * sequences
        whole_prompts = self.model.is_encoder or self.is_off("enable-chunked-prefill")
        tokens = max(scale * tokens, self.length if whole_prompts else 0)
        tokens = self.args.max_batched_tokens or min(tokens, sequences * self.length or tokens)
        return tokens, min(sequences, tokens)


def element_bytes(dtype: str | None, otherwise: int = 2) -> int:
    name = (dtype or "auto").lower()
    if name in ("float32", "float", "fp32"):
        return 4
    if name in ("float16", "bfloat16", "half", "bf16"):
        return 2
    return otherwise if name == "auto" else 1


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def _merged(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = {**config, **overrides}
    if isinstance(config.get("text_config"), dict) and isinstance(overrides.get("text_config"), dict):
        merged["text_config"] = {**config["text_config"], **overrides["text_config"]}
    return merged
