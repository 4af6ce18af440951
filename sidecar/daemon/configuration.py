"""The two configs in force, and noticing that their files have changed. Loading blocks, so it belongs in a worker."""

import asyncio
import copy
import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass

from watchfiles import watch

from sidecar.core.errors import InputError
from sidecar.core.settings import Settings, find_settings, usual_settings_paths
from sidecar.core.settings_file import load_settings
from sidecar.daemon.access import Address, token_for
from sidecar.daemon.tasks import Workers
from sidecar.install.derived import render_derived
from sidecar.state.store import Store
from sidecar.survey.swap_lookup import usual_config_paths
from sidecar.survey.workspace import Workspace, api_key_for
from sidecar.swap.config import SwapConfig
from sidecar.swap.source import CONFIG_ENDINGS, ConfigSource

log = logging.getLogger(__name__)

SETTINGS, SWAP_CONFIG, DERIVED_CONFIG = "the settings", "llama-swap's config", "the derived config"
QUIET_MS = 400  # a change counts after this much quiet; watchfiles' thread also wakes this often
LOOK_SECONDS = 5.0  # for what raises no event: network mounts, and folders that do not exist yet
SETTLE_SECONDS = 0.2

Stamps = dict[str, tuple[object, ...] | None]


@dataclass(frozen=True)
class Options:
    """From the command line."""

    config: str | None = None
    swap_config: str | None = None
    listen: str | None = None
    swap_url: str | None = None


@dataclass(frozen=True)
class Configuration:
    workspace: Workspace
    token: str | None
    source: ConfigSource | None = None
    swap_config: SwapConfig | None = None
    swap_pid: int | None = None  # the llama-swap whose environment filled in the config

    @property
    def settings(self) -> Settings:
        return self.workspace.settings

    @property
    def swap_key(self) -> str | None:
        return api_key_for(self.settings, self.swap_config)

    @contextmanager
    def own_workspace(self) -> Iterator[Workspace]:
        """A copy with its own connection to the state, for one job in one thread."""
        workspace = copy.copy(self.workspace)
        with closing(Store(workspace.state_dir)) as workspace.store:
            yield workspace


@dataclass(frozen=True)
class Loaded:
    configuration: Configuration
    errors: dict[str, str | None]
    rendered: str | None  # the derived config, if it changed
    paths: list[str]
    stamps: Stamps  # from before the reading, so that no save is missed


def load(options: Options, address: Address, previous: Configuration) -> Loaded:
    """Reads both files and renders. What is broken stays as it was in `previous`."""
    errors: dict[str, str | None] = dict.fromkeys((SETTINGS, SWAP_CONFIG, DERIVED_CONFIG))
    named = options.config or os.environ.get("SIDECAR_CONFIG")
    paths = [os.path.abspath(named)] if named else usual_settings_paths()
    stamps = _stamps_of(paths)

    settings_path, settings, token = previous.workspace.settings_path, previous.settings, previous.token
    with _recording_error(errors, SETTINGS):
        new_path = find_settings(options.config)
        new_settings = load_settings(new_path)
        settings_path, settings, token = new_path, new_settings, token_for(address, new_settings)

    workspace, source, swap_config = Workspace(settings_path, settings, options.swap_config), None, None
    with _recording_error(errors, SWAP_CONFIG):
        # A config that only llama-swap's arguments name is still the config while llama-swap is down.
        source = workspace.source = workspace.source or previous.source
        swap_paths = source.paths() if source else usual_config_paths()
        paths, stamps = paths + swap_paths, stamps | _stamps_of(swap_paths)
        swap_config = workspace.swap_config() if source else None

    rendered = None
    if swap_config:
        swap_pid = workspace.swap.pid if workspace.swap else None
        configuration = Configuration(workspace, token, source, swap_config, swap_pid)
        with _recording_error(errors, DERIVED_CONFIG), configuration.own_workspace() as own:
            result = render_derived(own)
            rendered = result.path if result.changed else None
    else:
        if previous.swap_config:
            workspace, source = copy.copy(previous.workspace), previous.source
            workspace.settings_path, workspace.settings = settings_path, settings
        configuration = Configuration(workspace, token, source, previous.swap_config)
    return Loaded(configuration, errors, rendered, paths, stamps)


@contextmanager
def _recording_error(errors: dict[str, str | None], name: str) -> Iterator[None]:
    try:
        yield
    except (InputError, OSError) as error:
        errors[name] = str(error)
    except Exception as error:  # a file that trips the sidecar up must not end the daemon
        log.exception("A fault while loading %s.", name)
        errors[name] = f"the sidecar failed on it ({type(error).__name__}); its log has the details"


def _stamps_of(paths: Iterable[str]) -> Stamps:
    """Differs after any change of the files, or of the config files in those that are folders."""
    return {file: _stamp(file) for path in paths for file in _files_of(path)}


def _files_of(path: str) -> list[str]:
    try:
        return [os.path.join(path, name) for name in os.listdir(path) if name.endswith(CONFIG_ENDINGS)]
    except OSError:
        return [path]


def _stamp(file: str) -> tuple[object, ...] | None:
    try:
        info = os.stat(file)
    except OSError:
        return None
    return info.st_dev, info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns


def _folders_of(paths: Sequence[str]) -> set[str]:
    """A watch on a file falls silent after a save by rename, and a link's folder hears nothing of its target."""
    files = [file for path in paths for file in _files_of(path)]
    parents = {os.path.dirname(form) for file in files for form in (file, os.path.realpath(file))}
    return {folder for folder in (*paths, *parents) if os.path.isdir(folder)}


async def until_changed(paths: Sequence[str], known: Stamps, workers: Workers) -> None:
    """Returns when the paths differ from `known` and have come to rest, since a half-written file can be valid."""
    while (latest := await workers.run(_stamps_of, paths)) == known:
        await _until_event(await workers.run(_folders_of, paths), lambda: _stamps_of(paths) != known)
    while latest != known:
        known = latest
        await asyncio.sleep(SETTLE_SECONDS)
        latest = await workers.run(_stamps_of, paths)


async def _until_event(folders: set[str], has_changed: Callable[[], bool]) -> None:
    """In a thread of our own: `awatch` would use one too, and load anyio's back end for it."""
    stop = threading.Event()

    def wait() -> bool:
        events = watch(
            *folders,
            watch_filter=None,
            recursive=False,
            step=QUIET_MS,
            stop_event=stop,
            rust_timeout=int(LOOK_SECONDS * 1000),
            yield_on_timeout=True,
        )
        # The host may be out of inotify watches, or a folder may be gone. Looking now and then still works.
        with suppress(OSError, RuntimeError, UnicodeError), closing(events):
            return any(has_changed() for _ in events)
        return False

    try:
        with closing(Workers("files")) as thread:
            heard = await thread.run(wait) if folders else False
    finally:
        stop.set()
    if not heard:
        await asyncio.sleep(LOOK_SECONDS)
