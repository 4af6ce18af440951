"""Which engine a command runs."""

import os
from collections.abc import Sequence

from sidecar.core.launches import Engine

_SERVER_MODULES: dict[str, Engine] = {"vllm.entrypoints.openai.api_server": "vllm", "sglang.launch_server": "sglang"}
_SERVE_PROGRAMS: dict[str, Engine] = {"vllm": "vllm", "sglang": "sglang"}
_SERVE_MODULES: dict[str, Engine] = {"vllm.entrypoints.cli.main": "vllm", "vllm.scripts": "vllm"}
_NAME_PARTS: dict[str, Engine] = {
    "vllm": "vllm",
    "sglang": "sglang",
    "llama.cpp": "llama.cpp",
    "llama-cpp": "llama.cpp",
    "llamacpp": "llama.cpp",
    "llama-server": "llama.cpp",
}


def is_python(program: str) -> bool:
    return os.path.basename(program).removesuffix("t").rstrip("0123456789.") == "python"


def find_engine(words: Sequence[str]) -> tuple[Engine, int] | None:
    """The engine that `words` runs directly, and the index at which its own arguments begin."""
    if not words:
        return None
    return _behind_python(words) if is_python(words[0]) else _program_at(words, 0)


def engine_of_name(name: str) -> Engine:
    """What the name of an image or a script suggests; "unknown" if nothing. Its last parts count most."""
    path, _, tag = name.lower().replace("_", "-").partition("@")[0].rpartition("/")
    for part in (*tag.split(":"), path.rpartition("/")[2]):
        for sign, engine in _NAME_PARTS.items():
            if sign in part:
                return engine
    return "unknown"


def _program_at(words: Sequence[str], at: int) -> tuple[Engine, int] | None:
    name = os.path.basename(words[at])
    if name.startswith("llama-server") and not name.endswith((".sh", ".py")):
        return "llama.cpp", at + 1
    if words[at].endswith("vllm/entrypoints/openai/api_server.py"):
        return "vllm", at + 1
    return _serving(_SERVE_PROGRAMS.get(name), words, at + 1)


def _serving(engine: Engine | None, words: Sequence[str], at: int) -> tuple[Engine, int] | None:
    return (engine, at + 1) if engine and at < len(words) and words[at] == "serve" else None


def _behind_python(words: Sequence[str]) -> tuple[Engine, int] | None:
    at = 1
    while at < len(words) and words[at].startswith("-"):
        option = words[at][1:].lstrip("bBdEiIOPqRsSuvx")  # switches may be bundled, as in `-um`
        at += 1
        if option.startswith("m"):
            module = option[1:] or (words[at] if at < len(words) else "")
            at += option == "m"
            if module in _SERVER_MODULES:
                return _SERVER_MODULES[module], at
            return _serving(_SERVE_MODULES.get(module), words, at)
        if option.startswith("c"):
            return None
        at += option in ("W", "X", "-check-hash-based-pycs")
    return _program_at(words, at) if at < len(words) else None
