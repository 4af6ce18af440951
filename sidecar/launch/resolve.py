"""What a command will do on this host."""

from collections.abc import Sequence

from sidecar.core.launches import Command, Launch
from sidecar.core.readings import Gpu
from sidecar.core.settings import ModelSettings
from sidecar.launch.shapes import behind_wrapper, shape_of
from sidecar.state.store import Store


def resolve(
    command: Command, settings: ModelSettings, gpus: Sequence[Gpu], store: Store, *, may_run: bool = True
) -> Launch:
    """All that `describe` gives, with the cards, the installation and the model's size.

    Only with `may_run` is a container started, to read an image that is not in the cache.
    """
    shape = shape_of(command, settings)
    return behind_wrapper(shape.stage, shape.resolve(gpus, store, may_run))
