"""The sidecar's own settings. `config.example.yaml` explains each key."""

import os
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from sidecar.core.launches import EngineName
from sidecar.core.paths import APP, home
from sidecar.core.plans import Mode

GuardSetting = Literal["auto", "pin", "full", "off"]

# Each description completes the error message "VALUE is not ...".
Size = Annotated[int, Meta(description="a size; write it like 1.5GiB or 512MiB")]
File = Annotated[str, Meta(description="a path")]
GpuIndex = Annotated[int, Meta(ge=0, le=9999, description="a GPU index, as nvidia-smi numbers them")]
Url = Annotated[str, Meta(pattern="^https?://.", description="a URL that starts with http:// or https://")]
Address = Annotated[str, Meta(pattern=":[0-9]{1,5}$", description="HOST:PORT, such as 127.0.0.1:9477")]
Variable = Annotated[str, Meta(pattern=r"(?a)^(?!\d)\w+$", description="a variable's name, such as GPU_MEM")]
Flag = Annotated[str, Meta(pattern=r"^-\S*$", description="a flag, such as --gpu-mem")]


class ModelSettings(Struct, kw_only=True):
    mode: Mode | None = None
    guard: GuardSetting | None = None
    probe: bool | None = None
    share: bool | None = None
    reserve: dict[GpuIndex, Size] = {}
    # The rest describes what a command hides, as a script does.
    engine: EngineName | None = None
    version: str | None = None
    gpus: list[GpuIndex] | None = None
    model_path: File | None = None
    value_env: Variable | None = None
    value_flag: Flag | None = None


class Settings(Struct, kw_only=True):
    mode: Mode = "fit"
    guard: GuardSetting = "auto"
    share: bool = True
    probe: bool = True
    probe_timeout: Annotated[float, Meta(ge=1, le=3600, description="a number from 1 to 3600")] = 30.0
    reserve: dict[GpuIndex, Size] = {}
    swap_config: File | None = None
    swap_config_dir: File | None = None
    derived_config: File | None = None
    swap_url: Url | None = None
    swap_api_key: str | None = None
    swap_certificate: File | None = None
    listen: Address = "127.0.0.1:9477"
    token: str | None = None
    webhook: Url | None = None
    end_orphans: bool = False
    sample_interval: Annotated[float, Meta(ge=0.1, le=60, description="a number from 0.1 to 60")] = 2.0
    keep_days: Annotated[float, Meta(ge=1, le=36500, description="a number from 1 to 36500")] = 90.0
    host_state_dir: File | None = None
    models: dict[str, ModelSettings] = {}

    def for_model(self, model: str) -> ModelSettings:
        """The model's settings, with the global ones where it has none."""
        own = self.models.get(model) or ModelSettings()
        return structs.replace(
            own,
            mode=own.mode or self.mode,
            guard=own.guard or self.guard,
            probe=self.probe if own.probe is None else own.probe,
            share=self.share if own.share is None else own.share,
            reserve=self.reserve | own.reserve,
        )


def daemon_token(settings: Settings) -> str | None:
    return (settings.token or os.environ.get("SIDECAR_TOKEN") or "").strip() or None


def usual_settings_paths() -> list[str]:
    return [os.path.join(home(), ".config", APP, "config.yaml"), f"/etc/{APP}/config.yaml"]


def find_settings(given: str | None) -> str | None:
    """`--config`, else `SIDECAR_CONFIG`, else the first usual place that has a file."""
    if chosen := given or os.environ.get("SIDECAR_CONFIG"):
        return os.path.abspath(chosen)
    return next((path for path in usual_settings_paths() if os.path.exists(path)), None)
