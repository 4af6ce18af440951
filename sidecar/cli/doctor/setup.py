"""The set-up under examination. A part that is broken is None here, and its own check says why."""

import os
from contextlib import suppress
from functools import cached_property

from sidecar.cli.doctor.state_copy import copy_state
from sidecar.core.clock import boot_id
from sidecar.core.errors import InputError
from sidecar.core.readings import Reading
from sidecar.core.settings import Settings, find_settings
from sidecar.core.settings_file import load_settings
from sidecar.daemon.derived import derived_path
from sidecar.host.isolated import read_host_safely
from sidecar.host.processes import identify
from sidecar.preflight.survey import READING_SECONDS
from sidecar.preflight.workspace import Workspace
from sidecar.state.store import Store, unless_broken
from sidecar.swap.config import Entry, SwapConfig, load_config
from sidecar.swap.source import ConfigSource, origin_of, original
from sidecar.swap.wrapping import LAUNCHER_NAME, is_wrapped


class Setup:
    def __init__(self, config: str | None, swap_config: str | None, swap_url: str | None, scratch: str) -> None:
        path = find_settings(config)
        self.settings_error: str | None = None
        try:
            settings = load_settings(path)
        except InputError as error:
            settings, self.settings_error = Settings(), str(error)
        self.workspace = Workspace(path, settings, swap_config)
        self.state_dir = self.workspace.state_dir
        self.state_problem = copy_state(self.state_dir, scratch)
        self.store = self.workspace.store = Store(scratch)
        self.swap_url = swap_url or settings.swap_url
        self.states: dict[str, str] | None = None  # of its models, once llama-swap has answered

    @cached_property
    def reading(self) -> Reading:
        return read_host_safely(READING_SECONDS)

    @cached_property
    def swap_env(self) -> dict[str, str]:
        swap = self.workspace.swap
        return {**os.environ, **((swap and swap.env) or {})}

    @cached_property
    def config(self) -> SwapConfig | None:
        with suppress(InputError):
            return self.workspace.swap_config()
        return None

    @cached_property
    def loaded_derived(self) -> str | None:
        """The derived config that the running llama-swap was given, if it was given one."""
        swap = self.workspace.swap
        file = swap.source.file if swap and swap.source else None
        return file if file and origin_of(file) else None

    @cached_property
    def derived(self) -> str | None:
        """The derived config of this source, whether or not it is in use."""
        path, source = self.loaded_derived or derived_path(self.workspace), self.workspace.source
        is_ours = origin_of(path) and source and original(ConfigSource(path)).resolved() == source.resolved()
        return path if self.loaded_derived or is_ours else None

    @cached_property
    def derived_config(self) -> SwapConfig | None:
        with suppress(InputError):
            return load_config(ConfigSource(self.derived), self.swap_env) if self.derived else None
        return None

    @cached_property
    def is_wrapped_by_hand(self) -> bool:
        """In the config, or inside a script, where only a launch shows it. The daemon renders for such users too."""
        if self.config and any(is_wrapped(entry.argv) for entry in self.config.models.values()):
            return True
        swap = self.workspace.swap
        if self.loaded_derived or not (swap and (process := identify(swap.pid))):
            return False
        launches = (each for each in unless_broken(self.store.latest_launches) or [] if each.boot == boot_id())
        return any(each.wrapped and each.began >= process.start for each in launches)

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """Of the config that llama-swap runs on or, while it is down, presumably will."""
        uses_derived = self.loaded_derived or not (self.workspace.swap or self.is_wrapped_by_hand)
        config = (self.derived_config if uses_derived else None) or self.config
        return config.models if config else {}

    @cached_property
    def wrapped(self) -> dict[str, Entry]:
        return {model: entry for model, entry in self.entries.items() if is_wrapped(entry.argv)}


def launcher_in(entry: Entry) -> str | None:
    return next((word for word in entry.argv[:2] if os.path.basename(word) == LAUNCHER_NAME), None)


def is_elsewhere(pid: int, namespace: str) -> bool:
    """Whether a process is known to be in another namespace of this kind, as in a container."""
    try:
        return os.readlink(f"/proc/{pid}/ns/{namespace}") != os.readlink(f"/proc/self/ns/{namespace}")
    except OSError:
        return False
