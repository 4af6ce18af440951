"""Which cards a launch will use."""

from collections.abc import Mapping, Sequence
from itertools import takewhile

from sidecar.core.launches import Launch
from sidecar.core.readings import Gpu
from sidecar.core.settings import ModelSettings
from sidecar.engines.registry import engine_for
from sidecar.launch.options import whole_number
from sidecar.launch.shape import block, is_in_pci_order

NAME_THE_GPUS = "name its cards in the model's `gpus` setting"
_UNEXPANDED = "${env."  # llama-swap fills this in from an environment that a dry run may not have


def visible_cards(cards: Sequence[Gpu], setting: str | None) -> list[Gpu]:
    """CUDA's reading of `CUDA_VISIBLE_DEVICES`, were its order that of `cards`.

    An invalid entry ends the list, as does a switch between indexes and UUIDs. A repeated card leaves none.
    """
    if setting is None:
        return list(cards)
    chosen: list[Gpu] = []
    for entry in (part.strip() for part in setting.split(",")):
        if _by_uuid(setting):
            matches = [card for card in cards if entry.startswith("GPU-") and card.uuid.startswith(entry)]
        else:
            index = whole_number("".join(takewhile(str.isdigit, entry.removeprefix("+"))))
            matches = [] if index is None else list(cards[index : index + 1])
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return []
        chosen += matches
    return chosen


def _by_uuid(setting: str | None) -> bool:
    return (setting or "").strip().startswith("GPU-")


def hides_every_card(env: Mapping[str, str]) -> bool:
    """True for an empty list, `-1` and the like, whatever cards the host has."""
    first = env.get("CUDA_VISIBLE_DEVICES", "0").strip().removeprefix("+")
    return not (first[:1].isdigit() or first.startswith(("GPU-", "MIG-", _UNEXPANDED)))


def stays_on_cpu(launch: Launch, arguments: Sequence[str]) -> bool:
    return hides_every_card(launch.env) or engine_for(launch.engine).stays_on_cpu(arguments, launch.env)


def use_no_gpu(launch: Launch, reason: str = "it uses no GPU") -> None:
    launch.gpus, launch.obstacle = [], None
    block(launch, reason)


def rule_out_gpus(launch: Launch, settings: ModelSettings, seems_unused: bool) -> None:
    """The model's `gpus` setting outranks what its command suggests."""
    if settings.gpus == [] or (settings.gpus is None and seems_unused):
        use_no_gpu(launch)


def place_as_set(launch: Launch, gpus: Sequence[Gpu], indexes: Sequence[int]) -> None:
    """Takes the cards from the model's `gpus` setting."""
    by_index = {card.index: card for card in gpus}
    if missing := [index for index in indexes if index not in by_index]:
        launch.gpus = None
        block(launch, f"the `gpus` setting names GPU{missing[0]}, which this host does not show", NAME_THE_GPUS)
    else:
        _assign(launch, [by_index[index] for index in dict.fromkeys(indexes)])


def place(launch: Launch, cards: Sequence[Gpu], *, ranks_known: bool = True) -> None:
    """Sets `launch.gpus` from its environment. `cards` are those that its process can open, in PCI order."""
    if launch.gpus == []:
        return
    setting = launch.env.get("CUDA_VISIBLE_DEVICES")
    if not cards:
        block(launch, "no NVIDIA GPU can be seen from here")
    elif _UNEXPANDED in (setting or ""):
        block(launch, f"CUDA_VISIBLE_DEVICES={setting} has its value only under llama-swap")
    elif "MIG-" in (setting or ""):
        block(launch, "it runs on a MIG instance, whose memory is not read")
    elif not (visible := visible_cards(cards, setting)):
        use_no_gpu(launch, f"CUDA_VISIBLE_DEVICES={setting} leaves it no card")
    else:
        used = _of_ranks(launch, visible) if ranks_known and engine_for(launch.engine).value_flag else visible
        if is_in_pci_order(launch, cards) or len(used) == len(cards):
            _assign(launch, used)
        else:
            block(
                launch,
                "the cards differ and CUDA numbers them fastest first, so it is not certain which ones it gets",
                "set CUDA_DEVICE_ORDER=PCI_BUS_ID, with CUDA_VISIBLE_DEVICES in the numbers that nvidia-smi shows",
            )


def _of_ranks(launch: Launch, visible: list[Gpu]) -> list[Gpu]:
    if launch.args.device_ids:
        visible = [visible[index] for index in launch.args.device_ids if 0 <= index < len(visible)]
    return visible[: launch.args.ranks]


def _assign(launch: Launch, used: Sequence[Gpu]) -> None:
    launch.gpus = [card.index for card in used]
    if not engine_for(launch.engine).value_flag:
        return
    for card in used:
        if card.error:
            block(launch, f"GPU{card.index} cannot be read: {card.error}")
        elif card.mig:
            block(launch, f"GPU{card.index} is split by MIG, and its instances' memory is not read")
    if len(used) < launch.args.ranks:
        block(launch, f"it has {launch.args.ranks} ranks, and {len(used)} of this host's GPUs are open to it")
