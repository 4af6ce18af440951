"""What an image holds. It is never pulled."""

import time
import zlib
from contextlib import suppress

from msgspec import Struct, field

from sidecar.core.launches import EngineName, Installation
from sidecar.engines.registry import engine_for
from sidecar.launch.container.client import Client, decode
from sidecar.state.database import StateError
from sidecar.state.store import Store

_INSPECTION_SECONDS = 15.0
_RETRY_SECONDS = 3600.0  # a failure is remembered for this long, so that it does not delay every launch


class ImageConfig(Struct, rename="pascal"):
    entrypoint: list[str] | None = None
    cmd: list[str] | None = None
    env: list[str] | None = None
    working_dir: str | None = None
    user: str | None = None


class Image(Struct, rename="pascal"):
    id: str
    config: ImageConfig = field(default_factory=ImageConfig)

    def variables(self) -> dict[str, str]:
        return dict(entry.partition("=")[::2] for entry in self.config.env or [])


class _Inspection(Struct):
    time: float
    output: bytes


def inspect_image(client: Client, name: str) -> Image | None:
    """Asked anew each time, since tags move."""
    if name.startswith("-"):
        return None
    return next(iter(decode(client.ask("image", "inspect", name), list[Image]) or []), None)


def installation_in(
    client: Client, image: Image, engine: EngineName, python: str, env: dict[str, str], store: Store, may_run: bool
) -> Installation | None:
    """Reads the package metadata in a container that has no network, no GPU and none of the launch's mounts."""
    script, path = engine_for(engine).inspection_script(), env.get("PYTHONPATH", "")
    key = f"image:{image.id}:{python}:{path}:{zlib.crc32(script.encode()):x}"
    known = None
    with suppress(StateError):
        known = store.cached(key, _Inspection)
    found = engine_for(engine).read_inspection(known.output, env) if known else None
    if found or not may_run or (known and 0 <= time.time() - known.time < _RETRY_SECONDS):
        return found
    options = ["--rm", "--pull=never", "--network", "none", "-e", "NVIDIA_VISIBLE_DEVICES=void"]
    options += ["-e", f"PYTHONPATH={path}"] if path else []
    output = client.ask("run", *options, "--entrypoint", python, image.id, "-c", script, seconds=_INSPECTION_SECONDS)
    with suppress(StateError):
        store.remember(key, _Inspection(time.time(), output or b""))
    return engine_for(engine).read_inspection(output or b"", env)
