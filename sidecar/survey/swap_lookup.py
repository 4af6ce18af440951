"""Finds the running llama-swap, and its config."""

import os

from msgspec import Struct

from sidecar.core.invocation import is_llama_swap
from sidecar.core.paths import home
from sidecar.core.settings import Settings
from sidecar.host import processes
from sidecar.swap.source import ConfigSource, original, source_at, source_from_arguments, url_from_arguments

_FIRST_LOGIN_UID = 1000


class RunningSwap(Struct):
    pid: int
    source: ConfigSource | None  # as it was given, so perhaps a derived config; `swap.source.original` leads back
    url: str
    cwd: str | None  # None for another user's process, like `env`
    env: dict[str, str] | None


def _swap_at(pid: int) -> RunningSwap | None:
    argv = processes.command_line(pid)
    if not argv or not is_llama_swap(argv[0]):
        return None
    cwd = processes.working_directory(pid)
    return RunningSwap(pid, source_from_arguments(argv, cwd), url_from_arguments(argv), cwd, processes.environment(pid))


def parent_swap() -> RunningSwap | None:
    """The llama-swap that started this process, directly or not."""
    if swap := _swap_at(os.getppid()):
        return swap
    parent = processes.read_process(os.getppid())
    return next(filter(None, (_swap_at(ancestor.pid) for ancestor in parent.ancestors)), None) if parent else None


def _is_trusted(pid: int) -> bool:
    """Any login can name a process llama-swap, and a config names programs that a probe runs."""
    try:
        owner = os.stat(f"/proc/{pid}").st_uid
    except OSError:
        return False
    return owner < _FIRST_LOGIN_UID or str(owner) in (str(os.geteuid()), os.environ.get("SUDO_UID"))


def running_swap(source: ConfigSource | None) -> RunningSwap | None:
    """The one that uses `source` or a config derived from it; with no source, the only one."""
    swaps = [swap for pid in processes.all_pids() if (swap := _swap_at(pid)) and _is_trusted(pid)]
    if source is None:
        return swaps[0] if len(swaps) == 1 else None
    wanted = original(source).resolved()
    return next((swap for swap in swaps if swap.source and original(swap.source).resolved() == wanted), None)


def usual_config_paths() -> list[str]:
    folders = (os.path.join(home(), ".config", "llama-swap"), os.path.join(home(), "llama-swap"), "/etc/llama-swap")
    return [os.path.join(folder, name) for folder in folders for name in ("config.yaml", "config.yml")]


def locate_config(given: str | None, settings: Settings) -> ConfigSource | None:
    """`--swap-config`, else `SIDECAR_SWAP_CONFIG`, the settings, the running llama-swap's, or a usual place."""
    if chosen := given or os.environ.get("SIDECAR_SWAP_CONFIG"):
        return original(source_at(chosen))
    if settings.swap_config and not settings.swap_config_dir:
        return original(source_at(settings.swap_config))
    if settings.swap_config_dir:
        file = os.path.abspath(settings.swap_config) if settings.swap_config else None
        return original(ConfigSource(file, os.path.abspath(settings.swap_config_dir)))
    swap = parent_swap() or running_swap(None)
    if swap and swap.source and os.path.exists(swap.source.file or swap.source.folder or ""):
        return original(swap.source)
    return next((original(ConfigSource(path)) for path in usual_config_paths() if os.path.isfile(path)), None)
