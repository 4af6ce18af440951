"""The sidecar's own settings. `config.example.yaml` explains each key."""

import os
from typing import Literal

from msgspec import Struct, structs

from sidecar.core.launches import Engine
from sidecar.core.paths import APP, home
from sidecar.core.plans import Mode

GuardSetting = Literal["auto", "pin", "full", "off"]


class ModelSettings(Struct, kw_only=True):
    mode: Mode | None = None
    guard: GuardSetting | None = None
    probe: bool | None = None
    reserve: dict[int, int] = {}  # bytes by GPU
    # The rest describes what a command hides, as a script does.
    engine: Engine | None = None
    version: str | None = None
    gpus: list[int] | None = None
    model_path: str | None = None
    value_env: str | None = None
    value_flag: str | None = None


class Settings(Struct, kw_only=True):
    mode: Mode = "fit"
    guard: GuardSetting = "auto"
    probe: bool = True
    probe_timeout: float = 30.0
    reserve: dict[int, int] = {}
    swap_config: str | None = None
    swap_config_dir: str | None = None
    derived_config: str | None = None
    swap_url: str | None = None
    swap_api_key: str | None = None
    listen: str = "127.0.0.1:9477"
    token: str | None = None
    webhook: str | None = None
    end_orphans: bool = False
    sample_interval: float = 2.0
    keep_days: float = 90.0
    host_state_dir: str | None = None
    models: dict[str, ModelSettings] = {}

    def for_model(self, model: str) -> ModelSettings:
        """The model's settings, with the global ones where it has none."""
        own = self.models.get(model) or ModelSettings()
        return structs.replace(
            own,
            mode=own.mode or self.mode,
            guard=own.guard or self.guard,
            probe=self.probe if own.probe is None else own.probe,
            reserve=self.reserve | own.reserve,
        )


def usual_settings_paths() -> list[str]:
    return [os.path.join(home(), ".config", APP, "config.yaml"), f"/etc/{APP}/config.yaml"]


def find_settings(given: str | None) -> str | None:
    """`--config`, else `SIDECAR_CONFIG`, else the first usual place that has a file."""
    if chosen := given or os.environ.get("SIDECAR_CONFIG"):
        return os.path.abspath(chosen)
    return next((path for path in usual_settings_paths() if os.path.exists(path)), None)
