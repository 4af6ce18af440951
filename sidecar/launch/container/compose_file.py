"""One more file for `compose up`, which mounts the guard into one service. The user's files keep their meaning.

The added file is the same at every launch, so Compose reuses the container. What the guard is to do goes into a
second file, which is mounted.
"""

import copy
import os
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from msgspec import json

from sidecar.core.launches import Changes, Launch
from sidecar.core.paths import with_parents, writable_by_others, write_if_changed
from sidecar.launch.container.client import decode
from sidecar.launch.container.shape import GUARD_MOUNT
from sidecar.launch.guard import GuardFiles, GuardUnusable, guard_settings, loading_env

SETTINGS_MOUNT = f"{GUARD_MOUNT}-settings"

_FILE, _SETTINGS = "compose.json", "settings.json"
_FOLDER_MODE, _FILE_MODE = 0o755, 0o644  # the container's user is another one
_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml")  # in Compose's order
_OVERRIDES = [f"{stem}.override.{ending}" for stem in ("compose", "docker-compose") for ending in ("yml", "yaml")]

Config = Callable[[Sequence[str]], bytes | None]  # the output of `config --format json`, with more options in front


def implicit_files(env: Mapping[str, str], start: str) -> Iterator[list[str]]:
    """The lists of files that Compose may be using where no `-f` is given, the likeliest first."""
    if named := env.get("COMPOSE_FILE"):
        yield named.split(env.get("COMPOSE_PATH_SEPARATOR") or ":")
    for folder in with_parents(os.path.abspath(start)):
        if found := _first_file(folder, _NAMES):
            yield found + _first_file(folder, _OVERRIDES)
            return


def _first_file(folder: str, names: Sequence[str]) -> list[str]:
    return [path for name in names if os.path.isfile(path := os.path.join(folder, name))][:1]


def add_guard_file(
    launch: Launch, changes: Changes, guard: GuardFiles, candidates: Iterator[list[str]], config: Config
) -> list[str]:
    """The `-f` options to add: one of `candidates`, and the guard's file.

    Raises GuardUnusable unless Compose then shows the same project as before, with only the guard added.
    """
    assert launch.container and launch.container.service and guard.host_folder
    service = launch.container.service
    name = f"service-{zlib.crc32(json.encode([launch.container.compose, service])):08x}"
    folder, host_folder = (os.path.join(os.path.dirname(each), name) for each in (guard.folder, guard.host_folder))
    env = loading_env(GUARD_MOUNT, launch.env) | {"SIDECAR_GUARD_FILE": f"{SETTINGS_MOUNT}/{_SETTINGS}"}
    mounts = {GUARD_MOUNT: guard.host_folder, SETTINGS_MOUNT: host_folder}
    files = {_FILE: _addition(service, env, mounts), _SETTINGS: guard_settings(launch, changes)}
    if part := writable_by_others(folder):
        raise GuardUnusable(f"another user could write to {part}")
    with ExitStack() as cleanup:
        tried = folder if guard.may_write else cleanup.enter_context(tempfile.TemporaryDirectory())
        _write(tried, files)
        before = decode(config([]), dict[str, Any])
        for own in candidates:
            options = [word for path in own for word in ("-f", path)]
            after = decode(config([*options, "-f", os.path.join(tried, _FILE)]), dict[str, Any])
            if before and after and _adds_only(before, after, service, env, mounts):
                return [*options, "-f", os.path.join(folder, _FILE)]
    raise GuardUnusable("with one more file, `compose config` does not show the same project")


def _escaped(text: str) -> str:
    return text.replace("$", "$$")


def _addition(service: str, env: Mapping[str, str], mounts: Mapping[str, str]) -> dict[str, Any]:
    # As with `docker run -v`, a source that the container engine does not find must not stop the container.
    options = {"type": "bind", "read_only": True, "bind": {"create_host_path": True}}
    volumes = [{"source": _escaped(source), "target": target, **options} for target, source in mounts.items()]
    return {"services": {service: {"environment": {name: _escaped(env[name]) for name in env}, "volumes": volumes}}}


def _write(folder: str, files: Mapping[str, object]) -> None:
    os.makedirs(folder, _FOLDER_MODE, exist_ok=True)
    os.chmod(folder, _FOLDER_MODE)
    for name, content in files.items():
        write_if_changed(os.path.join(folder, name), json.encode(content), _FILE_MODE)


def _adds_only(
    before: dict[str, Any], after: dict[str, Any], service: str, env: Mapping[str, str], mounts: Mapping[str, str]
) -> bool:
    expected = copy.deepcopy(before)
    ours = expected["services"][service]
    ours["environment"] = (ours.get("environment") or {}) | {name: _escaped(env[name]) for name in env}
    volumes = after.get("services", {}).get(service, {}).get("volumes") or []
    added = [volume for volume in volumes if volume.get("target") in mounts]
    ours["volumes"] = [*(ours.get("volumes") or []), *added]
    return len(added) == len(mounts) and expected == after
