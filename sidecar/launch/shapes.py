"""Telling the shapes apart."""

import os
from collections.abc import Sequence

from sidecar.core.launches import Changes, Command, Launch
from sidecar.core.readings import Gpu
from sidecar.core.settings import ModelSettings
from sidecar.engines.identity import find_engine, is_python
from sidecar.launch.guard_env import GuardFiles
from sidecar.launch.native import NativeShape
from sidecar.launch.prefixes import Stage, strip_prefixes
from sidecar.launch.programs import SHELLS, shebang
from sidecar.launch.shape import Rewritten, Shape
from sidecar.state.store import Store

_CLIENTS = ("docker", "podman", "podman-remote", "docker-compose", "podman-compose")


def shape_of(command: Command, settings: ModelSettings) -> Shape:
    stage = strip_prefixes(command)
    if found := find_engine(stage.tail):
        return NativeShape(stage, settings, found[0], stage.tail[found[1] :])
    if stage.name in _CLIENTS:
        from sidecar.launch.container.choice import container_shape

        if shape := container_shape(stage, settings):
            return shape
    return _hidden_shape(stage, settings)


def _hidden_shape(stage: Stage, settings: ModelSettings) -> Shape:
    from sidecar.launch.hints import SCRIPT_ENDINGS, read_hints
    from sidecar.launch.scripts import DELEGATING, WITHOUT_GPU, ScriptShape

    name = stage.name
    runs_script = (is_python(name) or name in ("wsl", "wsl.exe")) and any(
        word.endswith(SCRIPT_ENDINGS) or word in SHELLS for word in stage.tail
    )
    if name in SHELLS or name.endswith(SCRIPT_ENDINGS) or runs_script:
        return ScriptShape(stage, settings, "script")
    if not name or name in WITHOUT_GPU | DELEGATING | {"env", "sudo", "vllm-wrapper", *_CLIENTS}:
        return ScriptShape(stage, settings, "other")
    if any(os.path.basename(word) in SHELLS for word in shebang(stage.program())[:1]):
        return ScriptShape(stage, settings, "script")
    if settings.value_env or settings.value_flag or read_hints(stage.tail, stage.env, settings)[0] != "unknown":
        return ScriptShape(stage, settings, "other")
    return NativeShape(stage, settings, "other", stage.tail[1:])


def behind_wrapper(stage: Stage, launch: Launch) -> Launch:
    """vllm-wrapper answers on llama-swap's port, and may only wake the engine that the launch describes."""
    if stage.sleeper_url:
        launch.url, launch.wakes = stage.sleeper_url, True
        if launch.engine == "unknown":
            launch.engine = "vllm"
        if launch.launcher == "native":
            launch.launcher = "other"
    return launch


def describe(command: Command, settings: ModelSettings) -> Launch:
    """The engine, its arguments, and which changes can reach it. Needs no GPU and starts no container."""
    shape = shape_of(command, settings)
    return behind_wrapper(shape.stage, shape.describe())


def resolve(
    command: Command, settings: ModelSettings, gpus: Sequence[Gpu], store: Store, *, may_run: bool = True
) -> Launch:
    """All that `describe` gives, with the cards, the installation and the model's size.

    Only with `may_run` is a container started, to read an image that is not in the cache.
    """
    shape = shape_of(command, settings)
    return behind_wrapper(shape.stage, shape.resolve(gpus, store, may_run))


def _deliverable(launch: Launch, changes: Changes, guard: GuardFiles | None) -> Changes:
    """The part of `changes` that reaches the engine. A variable that the user set is never replaced."""
    has_files = guard is not None and (launch.container is None or _can_be_mounted(guard.host_folder))
    return Changes(
        utilization=changes.utilization if launch.takes_value else None,
        env={name: value for name, value in changes.env.items() if launch.takes_env and name not in launch.env},
        guard=changes.guard if launch.takes_guard and has_files else "off",
    )


def _can_be_mounted(folder: str | None) -> bool:
    return folder is not None and folder.startswith("/") and ":" not in folder


def rewrite(
    command: Command, settings: ModelSettings, launch: Launch, changes: Changes, guard: GuardFiles | None
) -> Rewritten:
    """`launch` is what `resolve` gave for this command. With nothing to deliver, the command stays as it is."""
    changes = _deliverable(launch, changes, guard)
    if changes == Changes():
        return Rewritten(list(command.argv), {})
    return shape_of(command, settings).rewrite(launch, changes, guard)
