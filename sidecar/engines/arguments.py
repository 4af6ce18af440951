"""Being replaced by `Engine`."""

from collections.abc import Sequence

from sidecar.core.launches import Engine, EngineArgs
from sidecar.engines.flags import ReadFile
from sidecar.engines.registry import engine_for


def read_arguments(engine: Engine, words: Sequence[str], read_file: ReadFile) -> EngineArgs:
    return engine_for(engine).read_arguments(words, read_file)


def with_utilization(engine: Engine, words: Sequence[str], value: float) -> list[str]:
    return engine_for(engine).with_value(words, value)
