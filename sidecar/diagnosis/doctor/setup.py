"""The set-up under examination. A part that is broken is None here, and its own check says why."""

import os
import sqlite3
from contextlib import closing, suppress
from functools import cached_property
from typing import Literal
from urllib.parse import quote

from msgspec import Struct

from sidecar.core.clock import boot_id
from sidecar.core.errors import InputError
from sidecar.core.readings import Reading
from sidecar.core.secrets import mask_text
from sidecar.core.settings import Settings, daemon_token, find_settings
from sidecar.core.settings_file import load_settings
from sidecar.core.status import Status
from sidecar.diagnosis.status import NoDaemon, fetch_status
from sidecar.host.isolated import read_host_safely
from sidecar.host.processes import identify
from sidecar.install.derived import derived_path
from sidecar.state import database, signals
from sidecar.state.store import Store, unless_broken
from sidecar.survey.surveyor import READING_SECONDS
from sidecar.survey.workspace import Workspace
from sidecar.swap.config import Entry, SwapConfig, load_config
from sidecar.swap.source import ConfigSource, leads_to, origin_of
from sidecar.swap.wrapping import LAUNCHER_NAME, is_wrapped

_DAEMON_SECONDS = 1.0


class Check(Struct):
    """A note is for what is optional, deliberate or cannot be told. Every failure has a fix."""

    name: str  # stable, for programs; one check may give several results
    status: Literal["ok", "note", "failed"]
    text: str
    fix: str | None = None

    def __post_init__(self) -> None:
        self.text, self.fix = mask_text(self.text), self.fix and mask_text(self.fix)


def copy_state(folder: str, scratch: str) -> tuple[str, str] | None:
    """Puts the database of `folder`, if it has one, into `scratch`. Returns what is wrong with it, and the fix."""
    path = os.path.join(folder, database.FILE_NAME)
    if not os.path.exists(path):
        return None
    # Even a reader leaves a write-ahead log behind, unless it is told that nobody is writing.
    mode = "mode=ro" if os.path.exists(f"{path}-wal") else "immutable=1"
    try:
        with closing(sqlite3.connect(f"file:{quote(os.fsencode(path))}?{mode}", database.BUSY_SECONDS, uri=True)) as db:
            db.execute("BEGIN")  # or the copy would wait for a lock without a limit
            if (version := database.version_of(db)) > database.VERSION:
                return f"{path} is from a newer release (format {version}).", "Upgrade the sidecar."
            if (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(" ".join(verdict.split()))
            with closing(sqlite3.connect(os.path.join(scratch, database.FILE_NAME))) as copy:
                db.backup(copy)
    except sqlite3.Error as error:
        if database.is_corruption(error):
            return f"{path} is corrupt: {error}.", "Move it away. The sidecar then starts a new one, and learns afresh."
        return f"{path} cannot be read: {error}.", "Check its owner and mode, and end any program that keeps it locked."
    return None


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
        self._scratch = scratch
        self.state_problem = copy_state(self.state_dir, scratch)
        self.store = self.workspace.store = Store(scratch)
        self.swap_url = swap_url or settings.swap_url
        self.states: dict[str, str] | None = None  # of its models, once llama-swap has answered
        self.failed: set[str] = set()  # the checks so far, so that a later one does not repeat their fault

    def copy_state_again(self) -> None:
        self.store.close()
        self.state_problem = copy_state(self.state_dir, self._scratch)

    @cached_property
    def has_daemon(self) -> bool:
        return signals.wake_daemon(self.state_dir)  # this only has it read the records again

    @cached_property
    def status(self) -> Status | None:
        return self.ask_daemon()

    def ask_daemon(self) -> Status | None:
        """At the address that the daemon of this state folder has put on record."""
        url = unless_broken(lambda: self.store.cached(signals.DAEMON_URL, str)) if self.has_daemon else None
        token = daemon_token(self.workspace.settings)
        with suppress(NoDaemon, InputError):
            return fetch_status(url, token, _DAEMON_SECONDS) if url else None
        return None

    @cached_property
    def reading(self) -> Reading:
        return read_host_safely(READING_SECONDS)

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
        is_ours = origin_of(path) and source and leads_to(ConfigSource(path), source)
        return path if self.loaded_derived or is_ours else None

    @cached_property
    def derived_config(self) -> SwapConfig | None:
        with suppress(InputError):
            return load_config(ConfigSource(self.derived), self.workspace.config_env) if self.derived else None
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


def in_other_namespace(pid: int, namespace: str) -> bool:
    """Whether a process is known to be in another namespace of this kind, as in a container."""
    try:
        return os.readlink(f"/proc/{pid}/ns/{namespace}") != os.readlink(f"/proc/self/ns/{namespace}")
    except OSError:
        return False
