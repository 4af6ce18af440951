"""llama.cpp's server. It has no memory fraction, and its command is never changed."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import msgspec

from sidecar.core.demand import Demand, EngineFiles
from sidecar.core.launches import EngineArgs, Launch
from sidecar.core.readings import Gpu
from sidecar.core.secrets import mask_text
from sidecar.engines.base import Engine, WrittenFlag
from sidecar.engines.flags import ReadFile

if TYPE_CHECKING:
    from sidecar.engines.log_facts import LogFormat


class _SlotSettings(msgspec.Struct):
    n_ctx: int


class _Props(msgspec.Struct):
    default_generation_settings: _SlotSettings


class LlamaCpp(Engine):
    name_parts = ("llama.cpp", "llama-cpp", "llamacpp", "llama-server")
    serve_programs = ("llama",)
    default_port = 8080
    single_process = True
    variable_prefixes = ("LLAMA_ARG_", "GGML_")
    harmless_variables = ("LLAMA_ARG_PORT",)
    has_demand = True
    fit_flag = "--fit"
    context_path = "/props"

    def is_server_program(self, path: str) -> bool:
        name = os.path.basename(path)
        return name.startswith("llama-server") and not name.endswith((".sh", ".py"))

    def read_arguments(self, words: Sequence[str], read_file: ReadFile) -> EngineArgs:
        # Its command is never changed, so nothing in it counts as a problem.
        from sidecar.engines.llama_cpp.flags import written_options

        options = written_options(words)
        host, port = options.pop("host", None), options.pop("port", "")
        if "model-url" in options:
            options["model-url"] = mask_text(options["model-url"])
        return EngineArgs(
            model=options.get("model") or options.get("hf-repo"),
            host=host,
            port=int(port) if port.isdecimal() and len(port) < 6 and int(port) < 2**16 else None,
            memory_flags=options,
        )

    def flags_in(self, words: Sequence[str]) -> list[WrittenFlag]:
        from sidecar.engines.llama_cpp.flags import flags_in

        return flags_in(words)

    def known_flags(self) -> list[str]:
        from sidecar.engines.llama_cpp.flags import SPELLINGS

        return [word for word in SPELLINGS if word.startswith("-")]

    def savings(self, launch: Launch, cards: Sequence[Gpu]) -> list[list[str]]:
        from sidecar.engines.llama_cpp.flags import read_flags

        flags = read_flags(launch.args.memory_flags, launch.env)
        values = ["--cache-type-v", "q8_0"] if flags.is_on("flash-attn", default=True) else []  # they need it
        found = [["--cache-type-k", "q8_0", *values], ["--no-mmproj-offload"]]
        # An image, or a text to embed, must fit in one step.
        takes_whole = "mmproj" in flags or "hf-repo" in flags or bool(launch.demand and launch.demand.pooling)
        return found if takes_whole else [*found, ["--ubatch-size", "256"]]

    def stays_on_cpu(self, words: Sequence[str], env: Mapping[str, str]) -> bool:
        from sidecar.engines.llama_cpp.flags import read_flags, written_options

        flags = read_flags(written_options(words), env)
        return flags.text("n-gpu-layers") == "0" or flags.text("device") == "none"

    def demand(self, args: EngineArgs, files: EngineFiles, gpus: Sequence[int], *, is_ordered: bool) -> Demand:
        from sidecar.engines.llama_cpp.files import ModelFiles
        from sidecar.engines.llama_cpp.fitting import ServerDemand
        from sidecar.engines.llama_cpp.flags import read_flags

        model_files = ModelFiles(files)
        flags = read_flags(args.memory_flags, files.env, model_files.config_texts())
        return ServerDemand(flags, model_files, gpus, is_ordered=is_ordered)

    def read_context(self, body: bytes) -> int | None:
        try:
            return msgspec.json.decode(body, type=_Props).default_generation_settings.n_ctx or None
        except msgspec.DecodeError:
            return None

    def log_format(self) -> "LogFormat":
        from sidecar.engines.llama_cpp.log import FORMAT

        return FORMAT
