"""What a launch's memory depends on, so that numbers are reused only while they hold."""

from collections.abc import Iterable, Mapping

from sidecar.core.launches import Launch
from sidecar.core.readings import Snapshot
from sidecar.core.secrets import is_secret_name, mask_argv, mask_env, mask_text
from sidecar.engines.registry import ENGINES, engine_for

_MEMORY_PREFIXES = (
    "NCCL_",
    "CUDA_",
    "PYTORCH_",
    "TORCH_",
    *(name for each in ENGINES for name in each.variable_prefixes),
)
_LOOKUP_PREFIXES = ("HF_", "HUGGINGFACE_", "UV_", "XDG_", "DOCKER_", "COMPOSE_", "CONTAINER", "PYENV_", "CONDA_")
_LOOKUP_NAMES = ("PATH", "HOME", "VIRTUAL_ENV", "PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH")
_IRRELEVANT = ("NCCL_DEBUG", "CUDA_VISIBLE_DEVICES", *(name for each in ENGINES for name in each.harmless_variables))


def affects_launch(name: str) -> bool:
    """Whether a variable helps to find a launch's program and model, or to size it. Never a secret."""
    return (name in _LOOKUP_NAMES or name.startswith(_MEMORY_PREFIXES + _LOOKUP_PREFIXES)) and not is_secret_name(name)


def entry_env(items: Iterable[str]) -> dict[str, str]:
    """An entry's `K=V` list; the last of a name wins."""
    return {name: value for name, equals, value in (item.partition("=") for item in items) if equals}


def launch_env(env: Mapping[str, str]) -> dict[str, str]:
    return mask_env({name: value for name, value in env.items() if affects_launch(name)})


def setup_of(argv: list[str], launch: Launch, snapshot: Snapshot) -> dict[str, str]:
    """Readable, so that `sidecar why` can show what differs between two launches."""
    installation = launch.installation
    plugins = installation.plugins if installation else {}
    # A plugin's own switches usually carry its name: genesis_v7 reads GENESIS_*.
    prefixes = (*_MEMORY_PREFIXES, *(name.replace("-", "_").split("_")[0].upper() + "_" for name in plugins))
    env = {
        name: value
        for name, value in launch.env.items()
        if name.startswith(prefixes) and not name.startswith(_IRRELEVANT) and not is_secret_name(name)
    }
    image = launch.container.image_id if launch.container else None
    versions = (installation.version, installation.torch and f"torch={installation.torch}") if installation else ()
    cards = {gpu.index: gpu for gpu in snapshot.gpus}
    setup = {
        "engine": " ".join(filter(None, (launch.engine, *versions, image and f"image={image[:19]}"))),
        "plugins": _pairs(plugins),
        "env": _pairs(env),
        "model": " ".join(filter(None, (launch.args.model, launch.size.stamp if launch.size else None))),
        "driver": snapshot.driver or "",
        "cards": " ".join(f"GPU{index}={cards[index].uuid}" for index in launch.gpus or () if index in cards),
        "flags": _pairs(launch.args.memory_flags) if _flags_are_read(launch) else _without_port(argv, launch),
    }
    return {part: mask_text(text) for part, text in setup.items()}


def _pairs(values: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" if value else name for name, value in sorted(values.items()))


def _flags_are_read(launch: Launch) -> bool:
    return engine_for(launch.engine).value_flag is not None and launch.launcher != "script"


def _without_port(argv: list[str], launch: Launch) -> str:
    """The whole command stands in for flags that are not understood. Ports shift whenever a model is added."""
    text = " ".join(mask_argv(argv))
    port = (launch.url or "").rpartition(":")[2]
    return text.replace(port, "PORT") if port.isdigit() else text
