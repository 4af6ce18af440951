"""Masking of secrets in commands, environments and log text."""

import re
from collections.abc import Iterable, Mapping, Sequence

from sidecar.core.text import storable

MASK = "***"

_SECRET_WORDS = frozenset(
    ("key", "keys", "apikey", "token", "secret", "secrets", "auth", "authorization", "credential", "credentials", "pat")
)
_SECRET_PARTS = ("password", "passwd", "passphrase", "secret", "apikey", "accesskey")
_SHORTEST_SECRET = 6  # replacing a shorter value everywhere would garble unrelated text

# Compiled on first use, so that the wrapper pays only for the patterns that its command calls for.
_URL_CREDENTIALS = r"(?<=://)[^/\s@]{1,512}(?=@)"
_KNOWN_FORMS = r"(?<![\w/.-])(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{16,}|gh[pousr]_\w{20,})|(?<=Bearer )[^\s\"']+"
_NAME = r"""(?<![\w.-])(?:(--[\w.-]{1,80})\s{1,8}(?!-)|([\w.-]{1,80})\\?["']?(?:=|:\s?))"""
_VALUE = r"""\[[^\]]{0,2000}\]|\\?"[^"]{0,2000}"|'[^']{0,2000}'|[^\s"',&}]+"""


def is_secret_name(name: str) -> bool:
    """True for `HF_TOKEN` and `--api-key`, but not for `--max-num-batched-tokens` or `--tokenizer`."""
    lowered = name.lower().replace("_", "-").replace(".", "-")
    words = lowered.strip("-").split("-")
    return words[-1] in _SECRET_WORDS or words[-1] == "pass" or any(part in lowered for part in _SECRET_PARTS)


def mask_text(text: str, known: Iterable[str] = ()) -> str:
    """Masks named secrets, credentials in URLs, well-known token forms, and each of the `known` values."""
    for secret in known:
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, MASK)
    if "://" in text and "@" in text:
        text = re.sub(_URL_CREDENTIALS, MASK, text)
    if any(prefix in text for prefix in ("hf_", "sk-", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "Bearer ")):
        text = re.sub(_KNOWN_FORMS, MASK, text)
    lowered = text.lower()
    if any(sign in text for sign in "=: \n\t") and any(word in lowered for word in (*_SECRET_WORDS, "pass")):
        text = _mask_named_values(text)
    return storable(text)


def _mask_named_values(text: str) -> str:
    pieces, done = [], 0
    for name in re.finditer(_NAME, text):
        if name.start() < done or not is_secret_name(name[1] or name[2]):
            continue
        if value := re.compile(_VALUE).match(text, name.end()):
            pieces += [text[done : name.end()], MASK]
            done = value.end()
    return "".join(pieces) + text[done:]


def _split_secrets(argv: Sequence[str]) -> Iterable[tuple[str, str]]:
    """Each word as (its public start, its secret rest)."""
    hiding = False
    for word in argv:
        name, equals, value = word.partition("=")
        if hiding and not word.startswith("-"):
            yield "", word  # vLLM's --api-key takes several values
        elif equals and " " not in name and is_secret_name(name):
            hiding = word.startswith("--")
            yield name + equals, value
        else:
            hiding = word.startswith("--") and not equals and " " not in word and is_secret_name(word)
            yield word, ""


def mask_argv(argv: Sequence[str]) -> list[str]:
    return [mask_text(public) + (MASK if secret else "") for public, secret in _split_secrets(argv)]


def mask_env(env: Mapping[str, str]) -> dict[str, str]:
    return {storable(name): MASK if value and is_secret_name(name) else mask_text(value) for name, value in env.items()}


def secret_values(argv: Sequence[str], env: Mapping[str, str]) -> list[str]:
    """The secrets of a launch, to find them again in its log."""
    in_env = [value for name, value in env.items() if value and is_secret_name(name)]
    return [secret for _, secret in _split_secrets(argv) if secret] + in_env
