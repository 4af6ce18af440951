"""The base class of the launch shapes, and the steps that they share."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from msgspec import Struct, structs

from sidecar.core.demand import EngineFiles
from sidecar.core.guard import GuardReport
from sidecar.core.launches import Changes, EngineArgs, EngineName, Installation, Launch, ModelSize
from sidecar.core.readings import Gpu
from sidecar.core.settings import ModelSettings
from sidecar.engines.registry import engine_for
from sidecar.launch.guard import GuardFiles, guard_env
from sidecar.launch.prefixes import InnerCommand
from sidecar.state.store import Store, unless_broken

T = TypeVar("T")
SEVERAL_HOSTS = "it may run over several hosts, and only this one's memory can be seen"

# Installations by what they were looked up with. One lasts for one pass over a config, whose entries mostly share them.
Installations = dict[object, Installation | None]


class Rewritten(Struct, frozen=True):
    argv: list[str]
    env: dict[str, str]  # only overrides, for the process that is started


class _StateCache:
    """A `core.demand.Cache`."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def get(self, key: str, kind: type[T]) -> T | None:
        return unless_broken(lambda: self._store.cached(key, kind))

    def put(self, key: str, value: object) -> None:
        unless_broken(lambda: self._store.remember(key, value))


class Shape:
    """One kind of outer command. It finds the engine in the command, and puts changes back."""

    takes_service_flags = False  # its engine's arguments are in a Compose file

    def __init__(self, inner: InnerCommand, settings: ModelSettings) -> None:
        self.inner = inner
        self.settings = settings
        self.report: GuardReport | None = None  # of an engine that the command hides
        self.installations: Installations = {}

    def describe(self) -> Launch:
        raise NotImplementedError

    def resolve(self, gpus: Sequence[Gpu], store: Store, may_run: bool) -> Launch:
        raise NotImplementedError

    def rewrite(self, launch: Launch, changes: Changes, guard: GuardFiles | None) -> Rewritten:
        """`changes` holds only what the launch takes."""
        raise NotImplementedError

    def arguments_at(self) -> int | None:
        """Where the engine's own arguments begin, if they end the command's words."""
        return None

    def with_variables(self, launch: Launch, env: Mapping[str, str]) -> Rewritten | None:
        """The command with variables that reach the engine, even if it has them already. None if they cannot."""
        return self.deliver(self.inner.words, env) if self.inner.takes_env else None

    def deliver(self, words: list[str], env: Mapping[str, str]) -> Rewritten:
        """The new command, with each variable where no prefix will undo it."""
        inner = self.inner
        late = [name for name in env if inner.cleared or name in inner.shadowed]
        if late:
            words = [*words[: inner.assign_at], *(f"{name}={env[name]}" for name in late), *words[inner.assign_at :]]
        argv = inner.command.argv if words == inner.words else words
        return Rewritten(list(argv), {name: value for name, value in env.items() if name not in late})

    def installation(
        self, engine: EngineName, found: Installation | None, hint: str | None = None
    ) -> Installation | None:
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

    def add_demand(
        self,
        launch: Launch,
        gpus: Sequence[Gpu],
        store: Store,
        env: Mapping[str, str],
        on_host: Callable[[str], str | None],
    ) -> None:
        """Sizes an engine that has no fraction, once its cards are known. `on_host` finds one of its files here."""
        if not launch.gpus or not engine_for(launch.engine).has_demand:
            return
        named = self.settings.model_path and os.path.join(self.inner.cwd, self.settings.model_path)
        files = EngineFiles(env=env, on_host=on_host, cache=_StateCache(store), model_path=named)
        is_ordered = bool(self.settings.gpus) or is_in_pci_order(launch, [g for g in gpus if g.index in launch.gpus])
        launch.demand = engine_for(launch.engine).demand(launch.args, files, launch.gpus, is_ordered=is_ordered)

    def model_args(self, args: EngineArgs) -> EngineArgs:
        """The arguments by which to find the model's files."""
        return structs.replace(args, model=self.settings.model_path or args.model)


def block(launch: Launch, obstacle: str, remedy: str | None = None) -> None:
    """No change may be made. If none could be made before either, the earlier reason stands."""
    if launch.takes_value or not launch.obstacle:
        launch.obstacle, launch.remedy = obstacle, remedy
    launch.takes_value = launch.takes_env = launch.takes_guard = False


def block_guard(launch: Launch, obstacle: str, remedy: str | None = None) -> None:
    if launch.guard_only and launch.takes_value:
        block(launch, obstacle, remedy)
    elif launch.takes_guard and not launch.obstacle:
        launch.obstacle, launch.remedy = obstacle, remedy
    launch.takes_guard = False


def block_flag(launch: Launch, settings: ModelSettings, obstacle: str, remedy: str | None = None) -> None:
    """No value can be written into a command that was read in full. The guard, if it arrives, can still lower it."""
    if launch.takes_value and launch.takes_guard and settings.guard != "off":
        launch.guard_only = True
    else:
        block(launch, obstacle, remedy)


def is_in_pci_order(launch: Launch, cards: Sequence[Gpu]) -> bool:
    """Unless it is told otherwise, CUDA numbers cards that differ fastest first."""
    is_told = launch.env.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    by_uuid = launch.env.get("CUDA_VISIBLE_DEVICES", "").strip().startswith("GPU-")
    return is_told or by_uuid or len({card.name for card in cards if not card.error}) <= 1


def first_card(launch: Launch, gpus: Sequence[Gpu]) -> Gpu | None:
    return next((card for card in gpus if [card.index] == (launch.gpus or [])[:1]), None)


def open_to_changes(launch: Launch) -> None:
    """Marks what an engine takes when nothing stands between it and the sidecar."""
    if not engine_for(launch.engine).value_flag:
        launch.takes_env = engine_for(launch.engine).has_demand
        return
    launch.takes_value = launch.takes_env = True
    launch.takes_guard = engine_for(launch.engine).has_guard
    if launch.args.problem:
        block(launch, launch.args.problem)
    elif launch.args.multi_host:
        block(launch, SEVERAL_HOSTS)


def engine_overrides(launch: Launch, changes: Changes, guard_folder: str | None) -> dict[str, str]:
    return changes.env | (guard_env(launch, changes, guard_folder) if guard_folder else {})


def engine_port(engine: EngineName, args: EngineArgs) -> int | None:
    return args.port or engine_for(engine).default_port


def local_url(host: str | None, port: int | None) -> str | None:
    """Where this host reaches a server that listens on `host`."""
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get((host or "").strip("[]"), host or "").strip("[]")
    if not port or "/" in host:
        return None
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
