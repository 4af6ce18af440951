"""Putting a plan's changes into a command."""

from sidecar.core.launches import Changes, Command, Launch
from sidecar.core.settings import ModelSettings
from sidecar.launch.guard_env import GuardFiles
from sidecar.launch.shape import Rewritten
from sidecar.launch.shapes import shape_of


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
