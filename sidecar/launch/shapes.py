"""The entry points of this package: each picks the command's shape, and has it describe or rewrite the command."""

import os
from collections.abc import Mapping, Sequence

from msgspec import structs

from sidecar.core.guard import GuardReport
from sidecar.core.launches import Changes, Command, Launch
from sidecar.core.readings import Gpu
from sidecar.core.settings import ModelSettings
from sidecar.engines.interpreters import is_python
from sidecar.engines.registry import SLEEPING_ENGINE, engine_for, find_engine
from sidecar.launch.guard import GuardFiles
from sidecar.launch.native import NativeShape
from sidecar.launch.options import read_options
from sidecar.launch.prefixes import InnerCommand, shebang, strip_prefixes
from sidecar.launch.programs import SHELLS
from sidecar.launch.shape import Installations, Rewritten, Shape
from sidecar.state.store import Store

_CLIENTS = ("docker", "podman", "podman-remote", "docker-compose", "podman-compose")


def _shape_of(command: Command, settings: ModelSettings) -> Shape:
    inner = strip_prefixes(command)
    if found := find_engine(inner.tail):
        return NativeShape(inner, settings, found[0], inner.tail[found[1] :])
    shape = _container_shape(inner, settings) if inner.name in _CLIENTS else None
    return shape or _hidden_shape(inner, settings)


def _container_shape(inner: InnerCommand, settings: ModelSettings) -> Shape | None:
    """None for the verbs that start no new container, such as `start` and `exec`."""
    from sidecar.launch.container.client import Client
    from sidecar.launch.container.compose import OWN_VALUES, ComposeShape
    from sidecar.launch.container.run import RunShape

    client = Client(inner)
    words, at = inner.words, client.verb_at
    if client.is_compose or words[at : at + 1] == ["compose"]:
        start = at + (not client.is_compose)
        verb_at = read_options(words, start, OWN_VALUES)[1]
        return ComposeShape(client, settings, start) if words[verb_at : verb_at + 1] in (["up"], ["run"]) else None
    at += words[at : at + 1] == ["container"]
    return RunShape(client, settings, at + 1) if words[at : at + 1] == ["run"] else None


def _hidden_shape(inner: InnerCommand, settings: ModelSettings) -> Shape:
    from sidecar.launch.scripts import DELEGATING, SCRIPT_ENDINGS, WITHOUT_GPU, ScriptShape, read_hints

    name = inner.name
    runs_script = (is_python(name) or name in ("wsl", "wsl.exe")) and any(
        word.endswith(SCRIPT_ENDINGS) or word in SHELLS for word in inner.tail
    )
    if name in SHELLS or name.endswith(SCRIPT_ENDINGS) or runs_script:
        return ScriptShape(inner, settings, "script")
    if not name or name in WITHOUT_GPU | DELEGATING | {"env", "sudo", "vllm-wrapper", *_CLIENTS}:
        return ScriptShape(inner, settings, "other")
    if any(os.path.basename(word) in SHELLS for word in shebang(inner.program())[:1]):
        return ScriptShape(inner, settings, "script")
    if settings.value_env or settings.value_flag or read_hints(inner.tail, inner.env, settings)[0] != "unknown":
        return ScriptShape(inner, settings, "other")
    return NativeShape(inner, settings, "other", inner.tail[1:])


def _behind_vllm_wrapper(inner: InnerCommand, launch: Launch) -> Launch:
    """vllm-wrapper answers on llama-swap's port, and may only wake the engine that the launch describes."""
    if inner.sleeper_url:
        launch.url, launch.wakes = inner.sleeper_url, True
        if launch.engine == "unknown":
            launch.engine = SLEEPING_ENGINE
        if launch.launcher == "native":
            launch.launcher = "other"
    return launch


def describe(command: Command, settings: ModelSettings, report: GuardReport | None = None) -> Launch:
    """The engine, its arguments, and which changes can reach it. Needs no GPU and starts no container."""
    shape = _shape_of(command, settings)
    shape.report = report
    return _behind_vllm_wrapper(shape.inner, shape.describe())


def resolve(
    command: Command,
    settings: ModelSettings,
    gpus: Sequence[Gpu],
    store: Store,
    *,
    may_run: bool = True,
    report: GuardReport | None = None,
    installations: Installations | None = None,
) -> Launch:
    """All that `describe` gives, with the cards, the installation and the model's size.

    Only with `may_run` is a container started, to read an image that is not in the cache. `report` describes an engine
    that only the guard can reach.
    """
    shape = _shape_of(command, settings)
    shape.report, shape.installations = report, {} if installations is None else installations
    return _behind_vllm_wrapper(shape.inner, shape.resolve(gpus, store, may_run))


def _deliverable(launch: Launch, changes: Changes, guard: GuardFiles | None) -> Changes:
    """The part of `changes` that reaches the engine. A variable that the user set is never replaced."""
    has_files = guard is not None and (launch.container is None or _can_be_mounted(guard.host_folder))
    return structs.replace(
        changes if launch.takes_guard and has_files else Changes(),
        utilization=changes.utilization if launch.takes_value and not launch.guard_only else None,
        env={name: value for name, value in changes.env.items() if launch.takes_env and name not in launch.env},
    )


def _can_be_mounted(folder: str | None) -> bool:
    return folder is not None and folder.startswith("/") and ":" not in folder


def rewrite(
    command: Command, settings: ModelSettings, launch: Launch, changes: Changes, guard: GuardFiles | None
) -> Rewritten:
    """`launch` is what `resolve` gave for this command. With nothing to deliver, the command stays as it is.

    Raises GuardUnusable where a trial shows that the guard cannot be added.
    """
    changes = _deliverable(launch, changes, guard)
    if changes == Changes():
        return Rewritten(list(command.argv), {})
    return _shape_of(command, settings).rewrite(launch, changes, guard)


def engine_arguments(command: Command, settings: ModelSettings) -> list[str]:
    """Empty if the command does not show them."""
    shape = _shape_of(command, settings)
    return [] if (start := shape.arguments_at()) is None else shape.inner.words[start:]


def edit(
    command: Command,
    settings: ModelSettings,
    launch: Launch,
    flags: Sequence[str],
    env: Mapping[str, str],
    drop: str | None = None,
) -> Command | None:
    """The command as a user would edit it, for a dry run. None if the flags or variables cannot reach the engine."""
    engine = engine_for(launch.engine)
    if flags or drop:
        shape = _shape_of(command, settings)
        words, start = shape.inner.words, shape.arguments_at()
        if start is not None and engine.known_flags():
            command = structs.replace(command, argv=words[:start] + engine.with_flags(words[start:], flags, drop))
        elif shape.takes_service_flags:
            command = structs.replace(command, service_flags=engine.with_flags(command.service_flags, flags, drop))
        else:
            return None
    if not env:
        return command
    rewritten = _shape_of(command, settings).with_variables(launch, env)
    return structs.replace(command, argv=rewritten.argv, env=command.env | rewritten.env) if rewritten else None
