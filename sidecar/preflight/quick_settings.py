"""The settings without loading a YAML parser at every launch."""

import os
import zlib
from contextlib import suppress

from msgspec import Struct, structs

from sidecar import __version__
from sidecar.core.settings import Settings
from sidecar.state.database import StateError
from sidecar.state.store import Store, unless_broken


class _Parsed(Struct):
    stamp: str
    settings: Settings


def quick_settings(path: str | None, store: Store) -> Settings:
    """Only what a launch needs: the secrets and addresses are left out, since the result is kept in the state."""
    if path is None:
        return Settings()
    stamp, key = _stamp(path), f"settings:{path}"
    parsed = unless_broken(lambda: store.cached(key, _Parsed))
    if parsed and stamp and parsed.stamp == stamp:
        return parsed.settings
    from sidecar.core.settings_file import load_settings

    settings = structs.replace(load_settings(path), swap_url=None, swap_api_key=None, token=None, webhook=None)
    if stamp and stamp == _stamp(path):
        with suppress(StateError):
            store.remember(key, _Parsed(stamp, settings))
    return settings


def _stamp(path: str) -> str | None:
    try:
        with open(path, "rb") as file:
            changed = os.fstat(file.fileno()).st_ctime_ns
            return f"{__version__} {changed} {zlib.crc32(file.read(1 << 21))}"
    except OSError:
        return None
