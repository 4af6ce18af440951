"""An engine's installation, found from its files. Nothing of it is run or imported."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from sidecar.core.launches import GUARD_PLUGIN, Engine, Installation
from sidecar.engines import site_scan
from sidecar.engines.interpreters import import_path, interpreter_of, real_interpreter
from sidecar.engines.vllm.rules import regime_of_version

__all__ = ["find_installation", "inspection_script", "installation_of_version", "interpreter_of", "read_inspection"]

_ANSWER_MARK = "sidecar-installation "  # an image's start-up may print lines of its own


def find_installation(
    engine: Engine, interpreter: str, env: Mapping[str, str], cwd: str, *, extra_paths: Sequence[str] = ()
) -> Installation:
    """`extra_paths` come first, as the directory does for `python -m`. The version is None if it was not found."""
    interpreter = real_interpreter(os.path.join(cwd, interpreter), {**env, "PWD": cwd})
    found = site_scan.scan(engine, import_path(interpreter, env, cwd, extra_paths))
    return _installation(engine, {**found, "interpreter": interpreter}, env)


def installation_of_version(engine: Engine, version: str) -> Installation:
    """All that a version number tells, where the files are out of reach."""
    return Installation(version=version, regime=regime_of_version(version) if engine == "vllm" else None)


def inspection_script(engine: Engine) -> str:
    """A program for `python3 -c` inside an image, whose output is for `read_inspection`."""
    with open(site_scan.__file__, encoding="utf-8") as source:
        return (
            f"{source.read()}\nimport json, sys\n"
            f"found = scan({engine!r}, [folder for folder in sys.path if folder])\n"
            f"print('\\n' + {_ANSWER_MARK!r} + json.dumps(found and dict(found, interpreter=sys.executable)))\n"
        )


def read_inspection(engine: Engine, output: bytes, env: Mapping[str, str]) -> Installation | None:
    """None if the output holds no answer, or the engine is not in the image. `env` is the engine's."""
    _, mark, answer = output.rpartition(_ANSWER_MARK.encode())
    try:
        found = msgspec.json.decode(answer.partition(b"\n")[0], type=dict[str, Any]) if mark else None
        return _installation(engine, found, env) if found else None
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None


def _installation(engine: Engine, found: dict[str, Any], env: Mapping[str, str]) -> Installation:
    marked = found.get("regime")
    installation = msgspec.convert({**found, "regime": None if marked == "C" else marked}, Installation)
    if engine == "vllm":
        numbered = regime_of_version(installation.version)
        if marked == "C":  # the code showed the order of the snapshot, but not the default value
            installation.regime = "C1" if numbered in ("A", "B", "C1") else "C2"
        installation.regime = installation.regime or numbered
        allowed = env["VLLM_PLUGINS"].split(",") if "VLLM_PLUGINS" in env else installation.plugins
        installation.plugins = {
            name: version
            for name, version in sorted(installation.plugins.items())
            if name in allowed and name != GUARD_PLUGIN
        }
    if library := env.get({"vllm": "VLLM_NCCL_SO_PATH", "sglang": "SGLANG_NCCL_SO_PATH"}.get(engine, "")):
        installation.nccl_library, installation.nccl = library, None  # the wheel's number is not this file's
    return installation
