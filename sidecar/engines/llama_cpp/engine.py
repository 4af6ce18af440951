"""llama.cpp's server. It has no memory fraction, and its command is never changed."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from sidecar.core.launches import EngineArgs
from sidecar.engines.base import Engine
from sidecar.engines.flags import Dialect, ReadFile
from sidecar.engines.options import Options

if TYPE_CHECKING:
    from sidecar.engines.log_facts import LogFormat

_FOOTPRINT_PER_FILE_BYTE = 1.15  # the weights, with the KV cache and buffers
_DIALECT = Dialect(
    names=frozenset(),
    aliases={"-m": "model", "-hf": "hf-repo", "-hfr": "hf-repo", "-a": "alias"},
    switches=frozenset(),
    lists=frozenset(),
    harmless=frozenset(("host", "port", "alias")),
    fraction="",
    positional_model=False,
)


class LlamaCpp(Engine):
    name_parts = ("llama.cpp", "llama-cpp", "llamacpp", "llama-server")
    default_port = 8080
    single_process = True

    def is_server_program(self, path: str) -> bool:
        name = os.path.basename(path)
        return name.startswith("llama-server") and not name.endswith((".sh", ".py"))

    def read_arguments(self, words: Sequence[str], read_file: ReadFile) -> EngineArgs:
        # Its command is never changed, so nothing in it counts as a problem.
        options = Options(words, _DIALECT, lambda _: None)
        return EngineArgs(
            model=options.text("model") or options.text("hf-repo"),
            host=options.text("host"),
            port=options.integer("port", least=0, most=65535),
            memory_flags=options.memory_flags(),
        )

    def stays_on_cpu(self, words: Sequence[str], env: Mapping[str, str]) -> bool:
        layers, device = env.get("LLAMA_ARG_N_GPU_LAYERS"), env.get("LLAMA_ARG_DEVICE")
        for at, word in enumerate(words):
            name, equals, value = word.partition("=")
            value = value if equals else "".join(words[at + 1 : at + 2])
            if name.replace("_", "-") in ("-ngl", "--gpu-layers", "--n-gpu-layers"):
                layers = value
            elif name in ("-dev", "--device"):
                device = value
        return layers == "0" or device == "none"

    def rough_footprint(self, model_path: str) -> int | None:
        return int(os.path.getsize(model_path) * _FOOTPRINT_PER_FILE_BYTE) if os.path.isfile(model_path) else None

    def log_format(self) -> "LogFormat":
        from sidecar.engines.llama_cpp.log import FORMAT

        return FORMAT
