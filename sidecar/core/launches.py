"""A command, and what is understood of the engine inside it."""

from bisect import bisect_right
from typing import Literal

from msgspec import Struct, field

from sidecar.core.demand import Demand
from sidecar.core.guard import GuardReport, Rescue

EngineName = Literal["vllm", "sglang", "llama.cpp", "other", "unknown"]
Launcher = Literal["native", "container", "compose", "script", "other"]
Regime = Literal["A", "B", "C1", "C2", "C3", "D"]
GuardLevel = Literal["off", "pin", "full"]

GUARD_PLUGIN = "sidecar_guard"  # its module, and its entry point


class Command(Struct, kw_only=True):
    """What llama-swap starts."""

    argv: list[str]
    env: dict[str, str]  # the whole environment: llama-swap's, then the entry's
    cwd: str
    swap_path: str | None = None  # llama-swap's own PATH, on which it finds a bare program name
    service_flags: list[str] = []  # a dry run plans as if they ended the command of the Compose service


class EngineArgs(Struct, kw_only=True):
    """The engine's settings as written. None means not written: defaults are not filled in."""

    model: str | None = None
    revision: str | None = None
    download_dir: str | None = None
    host: str | None = None
    port: int | None = None
    tp: int | None = None
    pp: int | None = None
    dp: int | None = None
    device_ids: list[int] | None = None
    utilization: float | None = None  # vLLM's --gpu-memory-utilization, SGLang's --mem-fraction-static
    max_model_len: int | None = None
    auto_length: bool = False
    kv_cache_bytes: int | None = None
    fixed_sizing: bool = False  # a flag turns regime D's own sizing off
    dtype: str | None = None
    kv_dtype: str | None = None
    max_batched_tokens: int | None = None
    max_seqs: int | None = None
    speculative_tokens: int = 0
    offloaded_bytes: int = 0  # weights kept in host memory, per rank
    executor: str | None = None
    eager: bool = False
    sleep_mode: bool = False
    kv_connector: bool = False
    multi_host: bool = False
    memory_flags: dict[str, str] = {}  # every flag that may change memory use, except the fraction; no secrets
    problem: str | None = None  # why the arguments could not be understood

    @property
    def ranks(self) -> int:
        return (self.tp or 1) * (self.pp or 1) * (self.dp or 1)


class Installation(Struct, kw_only=True):
    """An engine's installation, as its files describe it. Paths are the engine's own, so inside its image."""

    interpreter: str | None = None
    version: str | None = None
    regime: Regime | None = None  # vLLM only
    torch: str | None = None
    nccl: str | None = None
    nccl_library: str | None = None
    flashinfer: bool | None = None  # whether it is installed, which decides the sampler
    plugins: dict[str, str] = {}  # third-party vLLM plugins that will load: name to version
    reads_early_snapshot: bool = False  # it knows VLLM_INIT_SNAPSHOT_BEFORE_NCCL


class CacheLayout(Struct, kw_only=True, frozen=True):
    """How much KV cache one request takes on one rank."""

    per_token: int = 0  # in the layers that keep every token
    block: int = 16  # tokens; the cache is handed out in whole blocks
    window_per_token: int = 0  # in the layers that keep a sliding window
    window: int = 0  # the most tokens that those hold at a time
    state: int = 0  # in the recurrent layers, whatever the length
    least: int = 0  # the engine does not start with a smaller cache, whatever the length
    checked_for: float = 1  # how many requests its start check asks room for

    def request_bytes(self, length: int) -> int:
        blocks = -(-length // self.block)
        windowed = -(-min(length, self.window) // self.block) + 1
        return (blocks * self.per_token + windowed * self.window_per_token) * self.block + self.state

    def needed_for(self, length: int) -> int:
        """The smallest cache with which the engine starts at that length."""
        return max(int(self.checked_for * self.request_bytes(length)), self.least)

    def longest_in(self, cache: int, limit: int) -> int:
        """The longest length up to `limit` at which the engine starts with that cache; 0 if there is none."""
        return bisect_right(range(1, limit + 1), cache, key=self.needed_for)


class ModelSize(Struct, kw_only=True):
    """Estimates from a model's files, for one rank."""

    weights: int
    non_kv: int  # all that the engine charges to its budget besides the KV cache
    non_kv_low: int  # the ends of its range
    non_kv_high: int
    cache: CacheLayout
    activations: int = 0  # the peak of one step, which is part of `non_kv`
    first_compile: int = 0  # what an empty compile cache adds, which is part of `non_kv_high`
    longer_steps: int = 0  # what the model's own length would add to the activations
    layers: int = 0
    stages: list["ModelSize"] = []  # with pipeline parallelism, each stage's; the other figures are the largest one's
    own_length: int | None = None
    least_batch: int = 0  # tokens of one step below which the engine may refuse to start
    tp_sizes: list[int] = []  # the numbers of ranks among which its heads divide
    pooling: bool = False  # it gives embeddings or scores, so it has no use for a large cache
    mixture_of_experts: bool = False
    latent: bool = False  # its attention keeps a compressed cache (MLA)
    uses_encoders: bool = False  # for images, video or sound
    vision_work: int = 0  # its vision encoder's layers times their width squared
    from_parameters: bool = False  # there were no weight files
    stamp: str = ""  # changes when the files do


class Container(Struct, kw_only=True):
    """How to reach a launch's container. Holds no secrets."""

    client: list[str]  # such as ["sudo", "docker"]
    image: str | None = None
    image_id: str | None = None
    name: str | None = None
    compose: list[str] = []  # Compose's own options, such as its files
    service: str | None = None
    gpu_options: list[str] = []  # the `run` options that give a container the same GPUs, IPC and shared memory


class Launch(Struct, kw_only=True):
    engine: EngineName
    launcher: Launcher
    args: EngineArgs = field(default_factory=EngineArgs)
    env: dict[str, str] = {}  # the engine's environment, as far as it is known
    gpus: list[int] | None = None  # in rank order; empty if it uses none, None if that is not known
    installation: Installation | None = None
    size: ModelSize | None = None
    demand: Demand | None = None  # in place of `size`, for an engine with no fraction
    container: Container | None = None
    url: str | None = None  # where this host reaches the engine
    wakes: bool = False  # the command may only wake a sleeping engine, and leaves it asleep when stopped
    takes_value: bool = False  # a new fraction can reach the engine
    takes_env: bool = False
    takes_guard: bool = False
    has_inner_wrapper: bool = False  # a `sidecar exec` inside its script plans the engine's own command
    guard_only: bool = False  # no flag or variable carries a value to the engine, so only the guard can lower it
    guard_doubt: str | None = None  # a line of its script that may hide the guard, with the cure
    command_stamp: str | None = None  # of a command that hides an engine which the guard may reach
    report: GuardReport | None = None  # on which the description of that engine rests
    obstacle: str | None = None  # why a change cannot reach the engine, or a plan would be a guess
    remedy: str | None = None  # the one line that would improve that
    notes: list[str] = []


class Changes(Struct, kw_only=True):
    """What a plan wants of a launch."""

    utilization: float | None = None
    env: dict[str, str] = {}
    guard: GuardLevel = "off"
    # These two are asked of the guard. `Seen.guard` says whether they happened.
    rescue: Rescue | None = None
    cap: float | None = None  # in place of `utilization`

    @property
    def value(self) -> float | None:
        return self.utilization or self.cap

    @property
    def loads_guard(self) -> bool:
        return self.guard != "off" or self.rescue is not None or self.cap is not None
