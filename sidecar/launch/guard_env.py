"""The variables that make vLLM load the guard plugin."""

from collections.abc import Mapping

from msgspec import Struct

from sidecar.core.errors import InputError
from sidecar.core.launches import GUARD_PLUGIN, GuardLevel


class GuardFiles(Struct, frozen=True):
    folder: str
    host_folder: str | None  # the same folder as the container engine's host names it, if that is known


def guard_env(level: GuardLevel, folder: str, env: Mapping[str, str]) -> dict[str, str]:
    """Overrides for an engine whose environment is `env`."""
    if level == "off":
        return {}
    if ":" in folder:
        raise InputError(f"the guard's folder {folder} has a colon in its path, which PYTHONPATH cannot hold")
    # Plugins load in the order of sys.path, and the guard must be first.
    own_path = env.get("PYTHONPATH", "")
    overrides = {}
    if own_path.split(":")[0] != folder:
        overrides["PYTHONPATH"] = f"{folder}:{own_path}" if own_path else folder
    allowed = env.get("VLLM_PLUGINS")
    if allowed is not None and GUARD_PLUGIN not in allowed.split(","):
        overrides["VLLM_PLUGINS"] = f"{allowed},{GUARD_PLUGIN}" if allowed else GUARD_PLUGIN
    if "SIDECAR_GUARD" not in env:
        overrides["SIDECAR_GUARD"] = level
    return overrides
