"""What every command but `exec` starts from: settings, state, and llama-swap's config and surroundings."""

import json
import os
from collections.abc import Collection
from difflib import get_close_matches
from functools import cached_property

import msgspec

from sidecar.core.errors import InputError
from sidecar.core.launches import Command
from sidecar.core.paths import SYSTEM_STATE, SYSTEM_UNIT, state_dir, user_name
from sidecar.core.readings import SNAPSHOT_FORMAT, Snapshot
from sidecar.core.records import Surroundings
from sidecar.core.settings import Settings, find_settings
from sidecar.core.settings_file import load_settings
from sidecar.core.units import MIB
from sidecar.state.store import Store, unless_broken
from sidecar.survey.fingerprint import affects_launch, entry_env
from sidecar.survey.swap_lookup import RunningSwap, locate_config, running_swap
from sidecar.swap.config import Entry, SwapConfig, load_config
from sidecar.swap.source import ConfigSource
from sidecar.swap.wrapping import unwrap

_LARGEST_SNAPSHOT = 16 * MIB
_TOO_LARGE = 2**56


class _Format(msgspec.Struct):
    format: int = SNAPSHOT_FORMAT


def load_snapshot(path: str) -> Snapshot:
    try:
        with open(path, "rb") as file:
            content = file.read(_LARGEST_SNAPSHOT + 1)
        if len(content) > _LARGEST_SNAPSHOT:
            raise InputError(f"{path} is larger than the 16 MiB that a snapshot may have")
        document = json.loads(content)
        if (found := msgspec.convert(document, _Format).format) > SNAPSHOT_FORMAT:
            raise InputError(f"{path} is from a newer release (format {found}); upgrade the sidecar to read it")
        snapshot = msgspec.convert(document, Snapshot)
    except OSError as error:
        raise InputError(f"cannot read the snapshot {path}: {error.strerror}") from error
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a snapshot that `sidecar snapshot` wrote: {error}") from error
    for gpu in snapshot.gpus:
        if not all(0 <= (size or 0) < _TOO_LARGE for size in (gpu.total, *(holder.bytes for holder in gpu.holders))):
            raise InputError(f"{path}: GPU{gpu.index} has a size that no card has")
        if not gpu.error and not 0 <= gpu.free <= gpu.total > 0:
            raise InputError(f"{path}: GPU{gpu.index} has {gpu.free} bytes free of {gpu.total}")
    return snapshot


class Workspace:
    """Each part is read on first use and then kept. To see changed files, open a new one."""

    def __init__(self, settings_path: str | None, settings: Settings, swap_config: str | None) -> None:
        self.settings_path = settings_path
        self.settings = settings
        self.state_dir = state_dir()
        self.store = Store(self.state_dir)
        self._named_swap_config = swap_config
        self._swap_config: SwapConfig | None = None

    @cached_property
    def source(self) -> ConfigSource | None:
        return locate_config(self._named_swap_config, self.settings)

    @cached_property
    def swap(self) -> RunningSwap | None:
        return running_swap(self.source) if self.source else None

    @property
    def config_env(self) -> dict[str, str]:
        """What fills in `${env.NAME}`: the running llama-swap's variables, and else our own."""
        return {**os.environ, **self._swap_env}

    def required_source(self) -> ConfigSource:
        if self.source is None:
            raise InputError("found no llama-swap config; name it with --swap-config FILE")
        return self.source

    def swap_config(self) -> SwapConfig:
        if self._swap_config is None:
            self._swap_config = load_config(self.required_source(), self.config_env)
        return self._swap_config

    def warnings(self) -> list[str]:
        """About both config files, and the state."""
        config = self.swap_config()
        unknown = [
            f"{self.settings_path}: models.{model}: llama-swap's config has no model with this ID"
            + _hint(model, config.models)
            for model in self.settings.models
            if model not in config.models
        ]
        return config.warnings + unknown + self._hidden_records()

    def _hidden_records(self) -> list[str]:
        has_service = os.path.exists(SYSTEM_UNIT) and os.path.isdir(SYSTEM_STATE)
        if not has_service or self.state_dir == SYSTEM_STATE or os.environ.get("SIDECAR_STATE_DIR"):
            return []
        user = user_name(os.stat(SYSTEM_STATE).st_uid)
        return [
            f"only {user} reads the system service's records, so here nothing is learned and its models may count "
            f"as other programs; run this with `sudo -u {user}`"
        ]

    def recorded_model(self, name: str) -> str:
        """The ID under which a model's launches are on record, even if the config no longer has it."""
        if self.store.launches(name, limit=1):
            return name
        try:
            return self.swap_config().find(name).id
        except InputError:
            recorded = [record.model for record in self.store.latest_launches()]
            hint = _hint(name, recorded)
            if self.source and not hint:
                raise
            raise InputError(f"no launch of {name!r} is on record{hint}") from None

    def command_for(self, entry: Entry) -> Command:
        """The entry's command behind any wrapper, as llama-swap would start it."""
        surroundings = self._surroundings(entry.id)
        env = surroundings.env | entry_env(entry.env)
        return Command(
            argv=unwrap(entry.argv).argv, env=env, cwd=surroundings.cwd, swap_path=surroundings.env.get("PATH")
        )

    @property
    def _swap_env(self) -> dict[str, str]:
        return (self.swap.env if self.swap else None) or {}

    @cached_property
    def _inherited_env(self) -> dict[str, str]:
        return self._swap_env or dict(os.environ)

    def _surroundings(self, model: str) -> Surroundings:
        """Those of the model's last launch, else of the running llama-swap, else our own."""
        env = self._inherited_env
        launches = unless_broken(lambda: self.store.launches(model, limit=3)) or []
        if last := next((record.surroundings for record in launches if record.surroundings), None):
            unrecorded = {name: value for name, value in env.items() if not affects_launch(name)}
            return Surroundings(cwd=last.cwd, env=unrecorded | last.env)
        return Surroundings(cwd=(self.swap.cwd if self.swap else None) or os.getcwd(), env=env)


def _hint(name: str, models: Collection[str]) -> str:
    """Empty if no model's ID is near."""
    return "".join(f"; did you mean {close!r}?" for close in get_close_matches(name, models, n=1))


def api_key_for(settings: Settings, config: SwapConfig | None) -> str | None:
    """The one in the settings, else the first in llama-swap's config."""
    return settings.swap_api_key or next(iter(config.api_keys if config else ()), None)


def open_workspace(config: str | None, swap_config: str | None) -> Workspace:
    """From a command's `--config` and `--swap-config`."""
    path = find_settings(config)
    return Workspace(path, load_settings(path), swap_config)
