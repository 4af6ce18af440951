"""The base class of the launch shapes, and the steps that they share."""

from collections.abc import Mapping, Sequence

from msgspec import Struct, structs

from sidecar.core.errors import InputError
from sidecar.core.launches import GUARD_PLUGIN, Changes, Engine, EngineArgs, GuardLevel, Installation, Launch, ModelSize
from sidecar.core.readings import Gpu
from sidecar.core.settings import ModelSettings
from sidecar.engines.registry import engine_for
from sidecar.launch.prefixes import InnerCommand
from sidecar.state.store import Store


class GuardFiles(Struct, frozen=True):
    folder: str
    host_folder: str | None  # the same folder as the container engine's host names it, if that is known


def guard_env(level: GuardLevel, folder: str, env: Mapping[str, str]) -> dict[str, str]:
    """Overrides for an engine whose environment is `env`."""
    if level == "off":
        return {}
    if ":" in folder:
        raise InputError(f"the guard's folder {folder} has a colon in its path, which PYTHONPATH cannot hold")
    # Plugins load in the order of sys.path, and the guard must be first.
    own_path = env.get("PYTHONPATH", "")
    overrides = {}
    if own_path.split(":")[0] != folder:
        overrides["PYTHONPATH"] = f"{folder}:{own_path}" if own_path else folder
    allowed = env.get("VLLM_PLUGINS")
    if allowed is not None and GUARD_PLUGIN not in allowed.split(","):
        overrides["VLLM_PLUGINS"] = f"{allowed},{GUARD_PLUGIN}" if allowed else GUARD_PLUGIN
    if "SIDECAR_GUARD" not in env:
        overrides["SIDECAR_GUARD"] = level
    return overrides


class Rewritten(Struct, frozen=True):
    argv: list[str]
    env: dict[str, str]  # only overrides, for the process that is started


class Shape:
    """One kind of outer command. It finds the engine in the command, and puts changes back."""

    def __init__(self, inner: InnerCommand, settings: ModelSettings) -> None:
        self.inner = inner
        self.settings = settings

    def describe(self) -> Launch:
        raise NotImplementedError

    def resolve(self, gpus: Sequence[Gpu], store: Store, may_run: bool) -> Launch:
        raise NotImplementedError

    def rewrite(self, launch: Launch, changes: Changes, guard: GuardFiles | None) -> Rewritten:
        """`changes` holds only what the launch takes."""
        raise NotImplementedError

    def deliver(self, words: list[str], env: Mapping[str, str]) -> Rewritten:
        """The new command, with each variable where no prefix will undo it."""
        inner = self.inner
        late = [name for name in env if inner.cleared or name in inner.shadowed]
        if late:
            words = [*words[: inner.assign_at], *(f"{name}={env[name]}" for name in late), *words[inner.assign_at :]]
        argv = inner.command.argv if words == inner.words else words
        return Rewritten(list(argv), {name: value for name, value in env.items() if name not in late})

    def installation(self, engine: Engine, found: Installation | None, hint: str | None = None) -> Installation | None:
        """What was found, or else what the settings or the command say."""
        version = self.settings.version or hint
        if (found and found.version) or not version:
            return found
        return engine_for(engine).installation_of_version(version)

    def size_on_host(self, launch: Launch, gpus: Sequence[Gpu]) -> ModelSize | None:
        """For a model whose path is one of this host's."""
        args, card = self.model_args(launch.args), first_card(launch, gpus)
        return engine_for(launch.engine).estimate_size(
            args, self.inner.env, self.inner.cwd, card=card, installation=launch.installation
        )

    def model_args(self, args: EngineArgs) -> EngineArgs:
        """The arguments by which to find the model's files."""
        return structs.replace(args, model=self.settings.model_path or args.model)


def block(launch: Launch, obstacle: str, remedy: str | None = None) -> None:
    """No change may be made. If none could be made before either, the earlier reason stands."""
    if launch.takes_value or not launch.obstacle:
        launch.obstacle, launch.remedy = obstacle, remedy
    launch.takes_value = launch.takes_env = launch.takes_guard = False


def block_guard(launch: Launch, obstacle: str, remedy: str | None = None) -> None:
    if launch.takes_guard and not launch.obstacle:
        launch.obstacle, launch.remedy = obstacle, remedy
    launch.takes_guard = False


def first_card(launch: Launch, gpus: Sequence[Gpu]) -> Gpu | None:
    return next((card for card in gpus if [card.index] == (launch.gpus or [])[:1]), None)


def open_to_changes(launch: Launch) -> None:
    """Marks what an engine takes when nothing stands between it and the sidecar."""
    if not engine_for(launch.engine).value_flag:
        return
    launch.takes_value = launch.takes_env = True
    launch.takes_guard = engine_for(launch.engine).has_guard
    if launch.args.problem:
        block(launch, launch.args.problem)
    elif launch.args.multi_host:
        block(launch, "it may run over several hosts, and only this one's memory can be seen")


def engine_overrides(launch: Launch, changes: Changes, guard_folder: str | None) -> dict[str, str]:
    guard = guard_env(changes.guard, guard_folder, launch.env) if guard_folder else {}
    return changes.env | guard


def engine_port(engine: Engine, args: EngineArgs) -> int | None:
    return args.port or engine_for(engine).default_port


def local_url(host: str | None, port: int | None) -> str | None:
    """Where this host reaches a server that listens on `host`."""
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get((host or "").strip("[]"), host or "").strip("[]")
    if not port or "/" in host:
        return None
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
