"""Finds the running llama-swap, and its config."""

import os
from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct

from sidecar.core.invocation import is_llama_swap
from sidecar.core.paths import SYSTEM_UNIT, home
from sidecar.core.settings import Settings
from sidecar.host import processes
from sidecar.swap.source import (
    Certificate,
    ConfigSource,
    flag_values,
    leads_to,
    original,
    source_at,
    source_from_arguments,
    url_from_arguments,
)

_FIRST_LOGIN_UID = 1000
_LOOPBACK_URLS = ("https://127.0.0.1:", "https://localhost:", "https://[::1]:")


class RunningSwap(Struct):
    pid: int
    source: ConfigSource | None  # as it was given, so perhaps a derived config; `swap.source.original` leads back
    url: str
    cwd: str | None  # None for another user's process, like `env`
    env: dict[str, str] | None
    certificate: str | None = None  # the file of `-tls-cert-file`


def _swap(pid: int, argv: list[str], cwd: str | None, env: dict[str, str] | None) -> RunningSwap:
    given = flag_values(argv).get("tls-cert-file")
    certificate = os.path.join(cwd or "/", given) if given else None
    return RunningSwap(pid, source_from_arguments(argv, cwd), url_from_arguments(argv), cwd, env, certificate)


def parent_swap() -> RunningSwap | None:
    """The llama-swap that started this process, directly or not. Every launch asks, so it does without psutil."""
    process = processes.read_process(os.getpid())
    for pid in (ancestor.pid for ancestor in (process.ancestors if process else ())):
        if (argv := processes.command_line(pid)) and is_llama_swap(argv[0]):
            return _swap(pid, argv, processes.working_directory(pid), processes.environment(pid))
    return None


def _running_swaps() -> Iterator[RunningSwap]:
    """Skips other logins: any of them can name a process llama-swap, and a config names programs that a probe runs."""
    from sidecar.host import process_table

    trusted = (str(os.geteuid()), os.environ.get("SUDO_UID"))
    for pid in process_table.all_pids():
        argv = process_table.command_line(pid)
        owner = process_table.owner(pid) if argv and is_llama_swap(argv[0]) else None
        if owner is not None and (owner < _FIRST_LOGIN_UID or str(owner) in trusted):
            yield _swap(pid, argv, process_table.working_directory(pid), process_table.environment(pid))


def running_swap(source: ConfigSource | None) -> RunningSwap | None:
    """The one that uses `source` or a config derived from it; with no source, the only one."""
    swaps = list(_running_swaps())
    if source is None:
        return swaps[0] if len(swaps) == 1 else None
    wanted = original(source)
    return next((swap for swap in swaps if swap.source and leads_to(swap.source, wanted)), None)


def certificate_for(url: str, settings: Settings, swap: RunningSwap | None) -> Certificate | None:
    """The one in the settings, else the one that llama-swap was given."""
    path = settings.swap_certificate
    if not path and swap and swap.certificate and os.access(swap.certificate, os.R_OK):
        path = swap.certificate
    is_local = (swap and url == swap.url) or url.startswith(_LOOPBACK_URLS)
    return Certificate(path, any_name=bool(is_local)) if path and url.startswith("https:") else None


def usual_config_paths() -> list[str]:
    folders = (os.path.join(home(), ".config", "llama-swap"), os.path.join(home(), "llama-swap"), "/etc/llama-swap")
    return [os.path.join(folder, name) for folder in folders for name in ("config.yaml", "config.yml")]


def locate_config(given: str | None, settings: Settings, *, search: bool = True) -> ConfigSource | None:
    """`--swap-config`, else `SIDECAR_SWAP_CONFIG`, the settings, llama-swap's, a usual place or the unit's.

    Without `search`, only a llama-swap that started this process counts, which spares reading the process table.
    """
    if chosen := given or os.environ.get("SIDECAR_SWAP_CONFIG"):
        return original(source_at(chosen))
    if settings.swap_config and not settings.swap_config_dir:
        return original(source_at(settings.swap_config))
    if settings.swap_config_dir:
        file = os.path.abspath(settings.swap_config) if settings.swap_config else None
        return original(ConfigSource(file, os.path.abspath(settings.swap_config_dir)))
    swap = parent_swap() or (running_swap(None) if search else None)
    if swap and swap.source and os.path.exists(swap.source.file or swap.source.folder or ""):
        return original(swap.source)
    usual = next((original(ConfigSource(path)) for path in usual_config_paths() if os.path.isfile(path)), None)
    return usual or _config_of_system_service()


def _config_of_system_service() -> ConfigSource | None:
    """Other users cannot follow its llama-swap to the source, since the derived config is private."""
    import shlex

    with suppress(OSError, ValueError), open(SYSTEM_UNIT, encoding="utf-8") as unit:
        for line in unit:
            if line.startswith("ExecStart="):
                words = shlex.split(line.replace("%%", "%").replace("$$", "$"))
                return source_at(words[words.index("--swap-config") + 1])
    return None
