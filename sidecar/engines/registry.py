"""The list of engines, and which of them a command, an image or a name stands for."""

import os
from collections.abc import Sequence

from sidecar.core.launches import EngineName
from sidecar.engines.base import Engine
from sidecar.engines.interpreters import is_python
from sidecar.engines.llama_cpp.engine import LlamaCpp
from sidecar.engines.sglang.engine import Sglang
from sidecar.engines.vllm.engine import Vllm

ENGINES: tuple[Engine, ...] = (Vllm("vllm", "vLLM"), Sglang("sglang", "SGLang"), LlamaCpp("llama.cpp", "llama.cpp"))
GUARDED_ENGINE: EngineName = "vllm"  # the one that the guard is a plugin of
SLEEPING_ENGINE: EngineName = "vllm"  # the one that llama-swap's vllm-wrapper starts and wakes

_LONGEST_ENGINE_CALL = 8  # words, from the interpreter to the engine's first argument
_BY_NAME = {
    engine.name: engine
    for engine in (*ENGINES, Engine("other", "no known engine"), Engine("unknown", "unknown engine"))
}


def engine_for(name: EngineName) -> Engine:
    return _BY_NAME[name]


def title_of(name: EngineName) -> str | None:
    return next((engine.title for engine in ENGINES if engine.name == name), None)


def find_engine(words: Sequence[str]) -> tuple[EngineName, int] | None:
    """The engine that `words` runs directly, and the index at which its own arguments begin."""
    if not words:
        return None
    return _behind_python(words) if is_python(words[0]) else _program_at(words, 0)


def find_engine_among(words: Sequence[str]) -> tuple[EngineName, int] | None:
    """An engine's command somewhere among the words, and where its arguments begin."""
    for at in range(len(words)):
        if found := find_engine(words[at : at + _LONGEST_ENGINE_CALL]):
            return found[0], at + found[1]
    return None


def is_engine_program(name: str) -> bool:
    return any(name in engine.serve_programs for engine in ENGINES)


def engine_of_name(name: str) -> EngineName:
    """What the name of an image or a script suggests; "unknown" if nothing. Its last parts count most."""
    path, _, tag = name.lower().replace("_", "-").partition("@")[0].rpartition("/")
    for part in (*tag.split(":"), path.rpartition("/")[2]):
        for engine in ENGINES:
            if any(sign in part for sign in engine.name_parts):
                return engine.name
    return "unknown"


def image_entrypoint(image: str) -> list[str]:
    """The entrypoint of an engine's own image or of a mirror of it; empty for any other."""
    name = image.partition("@")[0].rpartition("/")[2].partition(":")[0]
    own = (engine for engine in ENGINES if (engine.official_image or "").endswith(f"/{name}"))
    return next((list(engine.image_entrypoint) for engine in own), [])


def version_of_image(image: str) -> str | None:
    """Only the engines' own images are known to be tagged with the engine's version."""
    repository, _, tag = image.partition("@")[0].rpartition(":")
    version = tag.removeprefix("v").partition("-")[0]
    is_official = any(engine.official_image and repository.endswith(engine.official_image) for engine in ENGINES)
    return version if is_official and tag.startswith("v") and version[:1].isdigit() else None


def _program_at(words: Sequence[str], at: int) -> tuple[EngineName, int] | None:
    servers = ((engine.name, at + 1) for engine in ENGINES if engine.is_server_program(words[at]))
    return next(servers, None) or _serving(os.path.basename(words[at]), words, at + 1)


def _serving(program: str, words: Sequence[str], at: int) -> tuple[EngineName, int] | None:
    if at >= len(words) or words[at] != "serve":
        return None
    return next(((engine.name, at + 1) for engine in ENGINES if program in engine.serve_programs), None)


def _behind_python(words: Sequence[str]) -> tuple[EngineName, int] | None:
    at = 1
    while at < len(words) and words[at].startswith("-"):
        option = words[at][1:].lstrip("bBdEiIOPqRsSuvx")  # switches may be bundled, as in `-um`
        at += 1
        if option.startswith("m"):
            module = option[1:] or (words[at] if at < len(words) else "")
            at += option == "m"
            servers = ((engine.name, at) for engine in ENGINES if module in engine.server_modules)
            return next(servers, None) or _serving(module, words, at)
        if option.startswith("c"):
            return None
        at += option in ("W", "X", "-check-hash-based-pycs")
    return _program_at(words, at) if at < len(words) else None
