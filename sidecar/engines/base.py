"""The interface of an engine. Its defaults describe a server that the sidecar knows nothing about."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from sidecar.core.demand import Demand, EngineFiles
from sidecar.core.launches import EngineArgs, EngineName, Installation, Launch, ModelSize, Regime
from sidecar.core.plans import Finding, GpuPlan
from sidecar.core.readings import Gpu
from sidecar.core.records import LaunchRecord, Role
from sidecar.core.units import GIB
from sidecar.engines.flags import ReadFile
from sidecar.engines.sizing import Sizing

if TYPE_CHECKING:
    from sidecar.engines.cures import Failure
    from sidecar.engines.log_facts import LogFormat
    from sidecar.engines.metrics import EngineReport

NO_GUARD = "the guard is a vLLM plugin"
NO_VALUE = "only vLLM and SGLang have a value to set"


class WrittenFlag(NamedTuple):
    name: str  # the same for all its spellings, and for its negation
    written: str  # without its value
    start: int  # its words are words[start:end]
    end: int
    known: bool
    harmless: bool  # it has no bearing on GPU memory
    caveat: str | None = None  # a sentence, if it may not do what its writer expects


class Engine:
    def __init__(self, name: EngineName, title: str) -> None:
        self.name = name  # as records and settings spell it
        self.title = title  # as people do

    # Recognition

    name_parts: tuple[str, ...] = ()  # in the name of an image, a service or a script
    serve_programs: tuple[str, ...] = ()  # programs and Python modules that take the subcommand `serve`
    server_modules: tuple[str, ...] = ()  # Python modules that are the server itself
    official_image: str | None = None  # whose tags are the engine's versions
    image_entrypoint: tuple[str, ...] = ()  # that image's
    default_port: int | None = None

    def is_server_program(self, path: str) -> bool:
        """Whether this file is the server itself, so that the engine's arguments follow it directly."""
        return False

    # Flags

    value_flag: str | None = None  # the flag of its memory fraction, if it has one
    value_abbreviations: tuple[str, ...] = ()  # of that flag, as scripts commonly write it
    cache_flags: tuple[str, ...] = ()  # fix the KV cache's size, whatever the fraction
    tp_spellings: tuple[str, ...] = ()  # of the tensor-parallel size, by which it is found in a script's arguments
    sequences_flag: str | None = None  # limits the requests that run at once
    sleep_flag: str | None = None
    variable_prefixes: tuple[str, ...] = ()  # of the variables that it reads
    harmless_variables: tuple[str, ...] = ()  # of those, the ones with no bearing on GPU memory, also as prefixes

    @property
    def may_take_value(self) -> bool:
        return self.value_flag is not None or self.name == "unknown"

    def read_arguments(self, words: Sequence[str], read_file: ReadFile) -> EngineArgs:
        """`words` follow the program, module or image. `read_file` gives a file as the engine would see it."""
        return EngineArgs()

    def with_value(self, words: Sequence[str], value: float) -> list[str]:
        """The words with the fraction changed or added."""
        return list(words)

    def flags_in(self, words: Sequence[str]) -> list[WrittenFlag]:
        """Empty for an engine whose flags are not read."""
        return []

    def with_flags(self, words: Sequence[str], flags: Sequence[str], drop: str | None = None) -> list[str]:
        """The words with each of `flags` in the place of its namesakes or at the end, and without the flag `drop`."""
        new: dict[str, list[str]] = {drop: []} if drop else {}
        for flag in self.flags_in(flags):
            new.setdefault(flag.name, []).extend(flags[flag.start : flag.end])
        changed, replaced = list(words), set(new)
        for flag in reversed(self.flags_in(words)):
            if flag.name in replaced:
                changed[flag.start : flag.end] = new.pop(flag.name, [])
        return changed + [word for added in new.values() for word in added]

    def known_flags(self) -> list[str]:
        """For suggesting a near spelling."""
        return []

    def stays_on_cpu(self, words: Sequence[str], env: Mapping[str, str]) -> bool:
        return False

    # Its installation, found from files. Nothing of it is run or imported.

    def find_installation(
        self, interpreter: str, env: Mapping[str, str], cwd: str, *, extra_paths: Sequence[str] = ()
    ) -> Installation | None:
        """`extra_paths` come first, as the directory does for `python -m`. The version is None if it was not found."""
        return None

    def installation_of_version(self, version: str) -> Installation:
        """All that a version number tells, where the files are out of reach."""
        return Installation(version=version)

    def inspection_script(self) -> str:
        """A program for `python3 -c` inside an image, whose output is for `read_inspection`."""
        return ""

    def read_inspection(self, output: bytes, env: Mapping[str, str]) -> Installation | None:
        """None if the output holds no answer, or the engine is not in the image. `env` is the engine's."""
        return None

    # Sizes

    layer_partition_variable: str | None = None  # gives each pipeline stage's layers, as in `20,12`

    def estimate_size(
        self,
        args: EngineArgs,
        env: Mapping[str, str],
        cwd: str,
        *,
        host_path: Callable[[str], str | None] = lambda path: path,
        card: Gpu | None = None,
        installation: Installation | None = None,
    ) -> ModelSize | None:
        """What a rank will take, from the model's files. `host_path` turns the engine's paths into this host's.

        `card` is the launch's first, by which the engine picks its default batch.
        """
        return None

    has_demand = False  # it has no fraction, and what it takes follows from its flags and the model's files
    fit_flag: str | None = None  # under which it shortens its context, or moves layers to the CPU, in order to fit

    def demand(self, args: EngineArgs, files: EngineFiles, gpus: Sequence[int], *, is_ordered: bool) -> Demand | None:
        """`gpus` are the cards that CUDA shows it, which are in CUDA's order if `is_ordered`."""
        return None

    sized_flags: tuple[str, ...] = ()  # whose effect `estimate_size` knows, so that what was learned outlasts a change

    # How a value becomes bytes

    estimated_room = GIB  # what load needs beyond the budget, until a launch has been watched
    budget_covers_activations = True  # otherwise the budget holds only the weights and the KV cache
    must_hold_context = True  # it does not start unless the KV cache holds one request of the full length
    assumed_version: str | None = None  # whose rules are used where the version is not found

    def regime(self, launch: Launch) -> Regime | None:
        """The rules that this launch will follow, for an engine whose versions differ in them."""
        return None

    def as_watched(self, launch: Launch, earlier: Sequence[LaunchRecord]) -> Launch:
        """The launch with the settings that only its log shows. `earlier` have the same set-up, newest first."""
        return launch

    def default_value(self, launch: Launch, total: int) -> float | None:
        """The fraction if none is written; None where it sizes itself. `total` is that of the host's smallest card."""
        return None

    def sizing(self, launch: Launch, cards: list[GpuPlan]) -> Sizing:
        return Sizing(cards)

    def takes_what_is_free(self, regime: Regime | None) -> bool:
        """Whether it starts with a smaller cache on a fuller card."""
        return False

    def maps_cache_on_demand(self, launch: Launch) -> bool:
        """Whether its value is a ceiling that it overcommits on purpose, so that it has no share."""
        return False

    def findings(self, launch: Launch, cards: Sequence[GpuPlan]) -> list[Finding]:
        """What only this engine has to say about a launch on these cards."""
        return []

    # What a dry run may suggest

    length_flag: str | None = None
    longer_length_variable: str | None = None  # without it, a length beyond the model's own is refused
    tp_flag: str | None = None

    def savings(self, launch: Launch, cards: Sequence[Gpu]) -> list[list[str]]:
        """Flags that may leave more for the context. Each list is planned by itself, and dropped unless it helps."""
        return []

    def set_up_seconds(self, launch: Launch) -> float:
        """About how long a first start takes, besides reading the weights."""
        return 5.0

    # NCCL

    def nccl_before_snapshot(self, launch: Launch) -> bool:
        """Whether NCCL is set up before the engine looks at free memory. Otherwise its budget pays for NCCL."""
        return True

    def cublas_before_snapshot(self, launch: Launch) -> bool:
        return False

    def communicators(self, launch: Launch) -> int:
        """NCCL communicators that each rank makes at the start: one for each of its groups that has other members."""
        return ((launch.args.tp or 1) > 1) + ((launch.args.pp or 1) > 1)

    def nccl_env(self, launch: Launch) -> dict[str, str]:
        """The NCCL variables that the engine sets for itself, leaving out those that the launch sets."""
        return {name: value for name, value in self._nccl_defaults(launch).items() if name not in launch.env}

    def _nccl_defaults(self, launch: Launch) -> dict[str, str]:
        return {}

    nccl_path_variable: str | None = None  # names another NCCL library than the installed one

    def nccl_library(self, launch: Launch) -> str | None:
        return launch.env.get(self.nccl_path_variable or "") or (launch.installation or Installation()).nccl_library

    # Processes

    process_titles: Mapping[Role, tuple[str, ...]] = {}  # how each role's titles start, in lower case
    single_process = False  # one process computes on all its cards, so it has no strays
    has_engine_core = False  # an API server starts an engine core, which holds memory before the server answers
    has_guard = False
    one_device_env: Mapping[str, str] = {}  # keeps each worker off the others' cards, for an engine with no guard

    @property
    def may_have_guard(self) -> bool:
        return self.has_guard or self.name == "unknown"

    def has_own_workers(self, launch: Launch) -> bool:
        """False when no process is started just to compute."""
        args = launch.args
        if args.executor is None:
            return (args.tp or 1) * (args.pp or 1) > 1
        return args.executor not in ("uni", "external_launcher")

    def unreleased_servers(self, launch: Launch) -> int:
        """API servers whose stray CUDA contexts the guard cannot release."""
        return 0

    def pin_obstacle(self, launch: Launch) -> str | None:
        """Why the guard cannot pin each worker to its GPU; None if it can."""
        return NO_GUARD

    def release_obstacle(self, launch: Launch) -> str | None:
        """Why the guard cannot release the CUDA contexts of the processes that do not compute; None if it can."""
        return NO_GUARD

    # Watching it

    starts_slowly = False  # it may download or compile for minutes before it touches a GPU
    profiles_memory = False  # it measures free memory as it starts, so others' memory must hold still
    health_path: str | None = None  # None: the entry's `checkEndpoint`
    metric_names: tuple[str, ...] = ()  # those that `take_metric` reads
    sends_warm_up_requests = False
    logs_pids = False
    logs_start_memory = False  # what was free at its snapshot, from which a rank's overhead is learned

    @property
    def has_metrics(self) -> bool:
        return bool(self.metric_names) or self.name == "unknown"

    def take_metric(self, report: "EngineReport", name: str, labels: Mapping[str, str], value: float) -> None:
        """Adds one sample of its /metrics to the report."""

    context_path: str | None = None  # a route that tells the length of a request, and never loads the model

    def read_context(self, body: bytes) -> int | None:
        """From that route's answer."""
        return None

    def log_format(self) -> "LogFormat | None":
        """Imported here, since only the daemon reads logs."""
        return None

    def explain_failure(self, record: LaunchRecord) -> "Failure | None":
        """For a launch that failed for lack of GPU memory; None for any other."""
        from sidecar.engines.cures import explain_failure

        log_format = self.log_format()
        failure = explain_failure(record, log_format.cures if log_format else {}, self.cache_flags)
        if failure and not self.may_take_value:
            failure.value_may_help = False
        return failure
