"""What a command says by itself."""

from sidecar.core.launches import Command, Launch
from sidecar.core.settings import ModelSettings
from sidecar.launch.shapes import behind_wrapper, shape_of


def describe(command: Command, settings: ModelSettings) -> Launch:
    """The engine, its arguments, and which changes can reach it. Needs no GPU and starts no container."""
    shape = shape_of(command, settings)
    return behind_wrapper(shape.stage, shape.describe())
