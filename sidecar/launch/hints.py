"""What the words of a script's call or a shell string suggest. Nothing here is evaluated, and none of it is sure."""

import re
from collections.abc import Mapping, Sequence

from msgspec import structs

from sidecar.core.launches import Engine, EngineArgs
from sidecar.core.settings import ModelSettings
from sidecar.engines.registry import ENGINES, engine_for, engine_of_name, find_engine
from sidecar.launch.options import whole_number

SCRIPT_ENDINGS = (".sh", ".bash", ".zsh", ".py", ".ps1", ".bat", ".cmd")
_TP_FLAGS = ("--tp", "-tp", "--tp-size", "--tensor-parallel", "--tensor-parallel-size")
_FRACTION_FLAGS = [flag for each in ENGINES if each.value_flag for flag in (each.value_flag, *each.value_abbreviations)]
_LONGEST_ENGINE_CALL = 8  # words, from the interpreter to the engine's first argument


def loose_words(words: Sequence[str]) -> list[str]:
    """The words with any shell string among them cut at spaces, and `;` for whatever ends a command."""
    found = []
    for word in words:
        if len(word.split(None, 1)) < 2 or word.startswith("{"):
            found.append(word)
            continue
        for piece in re.findall(r"""'[^']*'|"[^"]*"|[;&|\n]+|[^\s;&|]+""", word.replace("\\\n", " ")):
            found.append(";" if piece[0] in ";&|\n" else piece.strip("'\""))
    return found


def _embedded_engine(words: Sequence[str]) -> tuple[Engine, int] | None:
    """An engine's command somewhere among the words, and where its arguments begin."""
    for at in range(len(words)):
        if found := find_engine(words[at : at + _LONGEST_ENGINE_CALL]):
            return found[0], at + found[1]
    return None


def flag_value(words: Sequence[str], flags: Sequence[str]) -> str | None:
    found = None
    for at, word in enumerate(words):
        name, equals, value = word.partition("=")
        if name in flags or name.replace("_", "-") in flags:
            found = value if equals else "".join(words[at + 1 : at + 2])
    return found


def _fraction(text: str | None) -> float | None:
    try:
        value = float(text or "")
    except ValueError:
        return None
    return value if 0 < value <= 1 else None


def read_hints(
    words: Sequence[str], env: Mapping[str, str], settings: ModelSettings, named: Engine = "unknown"
) -> tuple[Engine, EngineArgs]:
    """`named` is what an image's or a service's name suggests."""
    words = loose_words(words)
    if found := _embedded_engine(words):
        engine, start = found
    else:
        scripts = [word for word in words if word.endswith(SCRIPT_ENDINGS)] or words[:1]
        by_name = (engine_of_name(script) for script in scripts)
        engine = next((each for each in by_name if each not in ("unknown", "other")), named)
        start = next((at for at, word in enumerate(words) if word.startswith("--")), len(words))
    engine = settings.engine or engine
    own = [*words[start:], ";"]
    reader = engine_for(engine)
    args = reader.read_arguments(own[: own.index(";")], lambda _: None) if reader.value_flag else EngineArgs()
    if settings.value_env:
        value = env.get(settings.value_env)
    else:
        value = flag_value(words, [settings.value_flag] if settings.value_flag else _FRACTION_FLAGS)
    return engine, structs.replace(
        args,
        tp=whole_number(flag_value(words, _TP_FLAGS) or "") or args.tp,
        utilization=_fraction(value),
        port=whole_number(flag_value(words, ["--port"]) or ""),
        host=args.host if found and "$" not in (args.host or "") else None,
        problem=None,
    )


def with_flag_value(words: Sequence[str], flag: str, value: str) -> list[str]:
    """The words with each use of `flag` given the value, or with one added."""
    changed = list(words)
    uses = [at for at, word in enumerate(words) if word.partition("=")[0] == flag]
    for at in uses:
        if words[at] == flag:
            changed[at + 1 : at + 2] = [value]
        else:
            changed[at] = f"{flag}={value}"
    return changed if uses else [*words, flag, value]
