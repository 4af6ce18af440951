"""Being replaced by `Engine`."""

from collections.abc import Mapping, Sequence

from sidecar.core.launches import Engine, Installation
from sidecar.engines.interpreters import interpreter_of
from sidecar.engines.registry import engine_for

__all__ = ["find_installation", "inspection_script", "installation_of_version", "interpreter_of", "read_inspection"]


def find_installation(
    engine: Engine, interpreter: str, env: Mapping[str, str], cwd: str, *, extra_paths: Sequence[str] = ()
) -> Installation | None:
    return engine_for(engine).find_installation(interpreter, env, cwd, extra_paths=extra_paths)


def installation_of_version(engine: Engine, version: str) -> Installation:
    return engine_for(engine).installation_of_version(version)


def inspection_script(engine: Engine) -> str:
    return engine_for(engine).inspection_script()


def read_inspection(engine: Engine, output: bytes, env: Mapping[str, str]) -> Installation | None:
    return engine_for(engine).read_inspection(output, env)
