"""An engine's own arguments: reading them, and writing a new memory fraction into them."""

from collections.abc import Sequence

from sidecar.core.launches import Engine, EngineArgs
from sidecar.engines.flags import Dialect, ReadFile, with_fraction
from sidecar.engines.options import Options
from sidecar.engines.sglang import SGLANG, read_sglang_arguments
from sidecar.engines.vllm.arguments import read_vllm_arguments
from sidecar.engines.vllm.dialect import VLLM

_LLAMA_CPP = Dialect(
    names=frozenset(),
    aliases={"-m": "model", "-hf": "hf-repo", "-hfr": "hf-repo", "-a": "alias"},
    switches=frozenset(),
    lists=frozenset(),
    harmless=frozenset(("host", "port", "alias")),
    fraction="",
    positional_model=False,
)


def read_arguments(engine: Engine, words: Sequence[str], read_file: ReadFile) -> EngineArgs:
    """`words` follow `vllm serve`, `-m MODULE` or the image. `read_file` gives a file as the engine would see it."""
    if engine == "vllm":
        return read_vllm_arguments(words, read_file)
    if engine == "sglang":
        return read_sglang_arguments(words, read_file)
    if engine == "llama.cpp":
        return _read_llama_cpp_arguments(words)
    return EngineArgs()


def with_utilization(engine: Engine, words: Sequence[str], value: float) -> list[str]:
    """The words with one of them changed or added. Other engines have no fraction, and keep their words."""
    dialect = {"vllm": VLLM, "sglang": SGLANG}.get(engine)
    return with_fraction(words, dialect, value) if dialect else list(words)


def _read_llama_cpp_arguments(words: Sequence[str]) -> EngineArgs:
    # Its command is never changed, so nothing in it counts as a problem.
    options = Options(words, _LLAMA_CPP, lambda _: None)
    return EngineArgs(
        model=options.text("model") or options.text("hf-repo"),
        host=options.text("host"),
        port=options.integer("port", least=0, most=65535),
        memory_flags=options.memory_flags(),
    )
