"""Which of the host's cards a container is given."""

from collections.abc import Sequence

from sidecar.core.launches import Launch
from sidecar.core.readings import Gpu
from sidecar.launch.container.client import Client
from sidecar.launch.container.spec import ALL, ContainerSpec, GpuRequest
from sidecar.launch.devices import NAME_THE_GPUS, place, use_no_gpu
from sidecar.launch.options import whole_number
from sidecar.launch.shape import block


def place_container(
    launch: Launch, spec: ContainerSpec, client: Client, gpus: Sequence[Gpu], *, image_known: bool, ranks_known: bool
) -> None:
    requests = _requests(spec, client, launch.env, image_known, len(gpus))
    if requests is None:
        block(launch, "it is not certain which GPUs the container is given", NAME_THE_GPUS)
        return
    if not any(request.count or request.ids for request in requests):
        use_no_gpu(launch, "the container is given no GPU")
        return
    asked: list[Gpu] = []
    for request in requests:
        asked += gpus[: request.count or 0]
        for name in request.ids if gpus else ():
            if not (cards := _named(name, gpus)):
                what = "a MIG instance" if name.startswith("MIG-") or ":" in name else "not a card of this host"
                block(launch, f"the container is given GPU {name}, which is {what}")
                return
            asked += cards
    # A privileged container can open every card, whichever it asked for.
    granted = [card for card in gpus if spec.privileged or card in asked]
    place(launch, granted, ranks_known=ranks_known)
    reordered = not spec.privileged and [card.index for card in granted] != [*dict.fromkeys(c.index for c in asked)]
    if reordered and launch.gpus and len(launch.gpus) < len(granted):
        launch.gpus = None
        block(launch, "it uses only some of its cards, whose inner order is not certain", "list them in rising order")


def _requests(
    spec: ContainerSpec, client: Client, env: dict[str, str], image_known: bool, cards: int
) -> list[GpuRequest] | None:
    """None if it cannot be told."""
    if spec.requests:
        return spec.requests
    if spec.device_nodes:
        return [GpuRequest(ids=(ALL,))] if cards == 1 else None
    if spec.runtime:
        by_variable = "nvidia" in spec.runtime
    elif client.is_podman:  # where NVIDIA's hook is installed, it acts on the variable
        by_variable = "NVIDIA_VISIBLE_DEVICES" in spec.env or "--hooks-dir" in spec.gpu_options + client.words()
    elif (runtime := client.ask("info", "--format", "{{.DefaultRuntime}}")) and runtime.strip():
        by_variable = b"nvidia" in runtime
    else:
        return None
    if not by_variable:
        return []
    if "NVIDIA_VISIBLE_DEVICES" not in env and not image_known:
        return None
    setting = env.get("NVIDIA_VISIBLE_DEVICES", ALL if "CUDA_VERSION" in env else "")
    return [] if setting in ("", "none", "void") else [GpuRequest(ids=tuple(setting.split(",")))]


def _named(name: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    name = name.strip().removeprefix("nvidia.com/gpu=")
    return [card for card in gpus if name in (ALL, card.uuid) or whole_number(name) == card.index]
