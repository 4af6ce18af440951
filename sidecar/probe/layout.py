"""The ranks, cards and settings with which a launch is probed. `exec` imports this."""

from msgspec import Struct

from sidecar.core.launches import Container, Launch
from sidecar.core.readings import Snapshot
from sidecar.engines.registry import engine_for

_CUDA_SETTINGS = ("CUDA_DEVICE_MAX_", "CUDA_MODULE_", "CUDA_MPS_", "CUDA_SCALE_", "CUDA_LAUNCH_BLOCKING")
_LOADER_SETTINGS = ("LD_LIBRARY_PATH", "LD_PRELOAD")


class Layout(Struct, kw_only=True):
    gpus: list[int]  # by rank; a card may repeat
    uuids: list[str]
    communicators: int  # none with one rank
    nccl_library: str
    env: dict[str, str]
    container: Container | None = None
    interpreter: str | None = None  # the engine's

    @property
    def shares_cards(self) -> bool:
        return len(set(self.gpus)) < len(self.gpus)

    @property
    def settings(self) -> dict[str, str]:
        """The part of the environment that can change the figures."""
        prefixes = _CUDA_SETTINGS + _LOADER_SETTINGS + (("NCCL_",) if self.communicators else ())
        names = [name for name in self.env if name.startswith(prefixes) and not name.startswith("NCCL_DEBUG")]
        return {name: self.env[name] for name in sorted(names)}


def obstacle_to_probing(launch: Launch, snapshot: Snapshot) -> str | None:
    """Why this launch has no layout."""
    if snapshot.error:
        return f"the GPUs cannot be read: {snapshot.error}"
    if not launch.gpus:
        return "it is not known which GPUs the model uses" if launch.gpus is None else "the model uses no GPU"
    if launch.args.multi_host:
        return "the model may span several hosts"
    if launch.launcher in ("container", "compose") and not (launch.container and image_of(launch.container)):
        return "the model's image is not known"
    cards = {gpu.index: gpu for gpu in snapshot.gpus}
    for index in launch.gpus:
        if index not in cards:
            return f"there is no GPU{index}"
        if cards[index].error:
            return f"GPU{index} cannot be read: {cards[index].error}"
        if cards[index].mig:
            return f"GPU{index} is split by MIG"
    return None


def image_of(container: Container) -> str:
    return container.image_id or container.image or ""


def layout_of(launch: Launch, snapshot: Snapshot) -> Layout:
    """Only for a launch with no obstacle to probing."""
    gpus = launch.gpus or []
    uuids = {gpu.index: gpu.uuid for gpu in snapshot.gpus}
    engine, installed = engine_for(launch.engine), launch.installation
    return Layout(
        gpus=gpus,
        uuids=[uuids[index] for index in gpus],
        communicators=max(1, engine.communicators(launch)) if len(gpus) > 1 else 0,
        nccl_library=engine.nccl_library(launch) or "libnccl.so.2",
        env=launch.env | engine.nccl_env(launch),
        container=launch.container if launch.container and image_of(launch.container) else None,
        interpreter=installed.interpreter if installed else None,
    )
