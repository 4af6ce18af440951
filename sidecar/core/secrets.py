"""Masking of secrets in commands, environments and log text."""

import re
from collections.abc import Iterable, Mapping, Sequence

from sidecar.core.text import storable

MASK = "***"

_SECRET_WORDS = frozenset(("key", "keys", "token", "auth", "authorization", "pat", "pass", "pwd", "signature", "sig"))
_SECRET_PARTS = ("password", "passwd", "passphrase", "secret", "apikey", "accesskey", "credential")
_HARMLESS = ("PWD", "OLDPWD", "SSH_AUTH_SOCK", "XAUTHORITY")
_SHORT_FLAGS = ("-hft", "--api-k", "--api-ke", "--hf-t", "--hf-to", "--hf-tok", "--hf-toke")
_NAME_SIGNS = (*_SECRET_WORDS, *_SECRET_PARTS, *_SHORT_FLAGS)
_SHORTEST_SECRET = 6  # replacing a shorter value everywhere would garble unrelated text

# A quote in the middle of a word may be the end of the string around it, so it counts only if the line closes it.
_QUOTED = r"""\\?"[^"]{0,2000}"|'[^']{0,2000}'"""
_SHELL_WORD = rf"""(?:{_QUOTED}|[^\s"';&|<>])(?:"[^"\n]{{0,200}}"|'[^'\n]{{0,200}}'|[^\s"';&|<>])*"""

# Each is (text without which it cannot match, pattern). They are compiled on first use, so that the wrapper pays only
# for those that its command calls for. A pattern's first group is public, and the rest of the match is masked.
_FORMS = (
    (("@",), r"(://)(?:[^/\s@:]{1,200}:(?!\d{1,5}/)\S{1,512}|[^/\s@]{1,512})(?=@)"),
    (("hf_", "sk-", "ghp_", "gho_", "ghs_"), r"()(?<![\w/.-])(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{16,}|gh[pos]_\w{20,})"),
    (("bearer ", "basic "), r"(?i)(\bbearer |authorization: ?basic )[^\s\"']+"),
    (("-u ", "--user "), r"((?<!\S)(?:-u|--user) [\"']?(?!\d+:|\$|root:)[^\s:]{1,200}:)[^\s\"']+"),
    (("sshpass",), rf"(\bsshpass -p ?){_SHELL_WORD}"),
    (("login",), rf"(\blogin\b[^;&|\n]{{0,400}}?\s-p[ =]?){_SHELL_WORD}"),
    (
        ("--password-stdin",),
        rf"(\b(?:echo|printf)(?: -n| ['\"]?%s(?:\\n)?['\"]?)? ){_SHELL_WORD}(?=\s*\|[^|]{{0,400}}--password-stdin)",
    ),
)
_NAME = r"""(?<![\w.-])(?:(--?[\w.-]{1,80})\s{1,8}(?!--)|([\w.-]{1,80})\\?["']?(?:=|:\s?))"""
_LIST = r"\[[^\]]{0,2000}\]"
_VALUE = _QUOTED + r"""|[^\s"',&}]+(?:,[^\s"',&}=]+(?![^\s"',&}]))*"""
_MORE_KEYS = r"""(?: +(?:"[^"]{0,2000}"|'[^']{0,2000}'|[^\s"';&|<>-][^\s"';&|<>]*))*"""


def is_secret_name(name: str) -> bool:
    """True for `HF_TOKEN_2` and `--api-key`, but not for `--max-num-batched-tokens` or `--tokenizer`."""
    lowered = name.lower().replace("_", "-").replace(".", "-")
    words = [word.rstrip("0123456789") for word in lowered.strip("-").split("-")]
    if name in _HARMLESS:
        return False
    is_variable = name.isupper() and not name.startswith(("VLLM_", "SGLANG_"))  # engines have switches about tokens
    has_word = not _SECRET_WORDS.isdisjoint(words if is_variable else words[-1:]) or "api-key" in lowered
    return (
        has_word or lowered in _SHORT_FLAGS or words[-1].endswith("token") or any(p in lowered for p in _SECRET_PARTS)
    )


def mask_text(text: str, known: Iterable[str] = ()) -> str:
    """Masks named secrets, credentials in URLs, well-known token forms, and each of the `known` values."""
    for secret in known:
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, MASK)
    lowered = text.lower()
    for signs, pattern in _FORMS:
        if any(sign in lowered for sign in signs):
            text = re.sub(pattern, rf"\1{MASK}", text)
    if any(sign in text for sign in "=: \n\t") and any(word in lowered for word in _NAME_SIGNS):
        text = _mask_named_values(text)
    return storable(text)


def _mask_named_values(text: str) -> str:
    pieces, done = [], 0
    for name in re.finditer(_NAME, text):
        if name.start() < done or not is_secret_name(name[1] or name[2]):
            continue
        # After a flag or a variable of the shell, a comma or a brace is part of the value. Elsewhere it may end it.
        is_shell = name[0].startswith("-") or (name[0].endswith("=") and name[2].isupper())
        more = _MORE_KEYS if name[0].startswith("--api") else ""
        if value := re.compile(f"(?:{_LIST}|{_SHELL_WORD if is_shell else _VALUE}){more}").match(text, name.end()):
            pieces += [text[done : name.end()], MASK]
            done = value.end()
    return "".join(pieces) + text[done:]


def _split_secrets(argv: Sequence[str]) -> Iterable[tuple[str, str]]:
    """Each word as (its public start, its secret rest)."""
    hidden: int | None = None  # how many words have followed a secret's flag; vLLM's --api-key takes several
    for at, word in enumerate(argv):
        name, equals, value = word.partition("=")
        if hidden is not None and not word.startswith("-" if hidden else "--"):
            hidden += 1
            yield "", word
        elif equals and " " not in name and is_secret_name(name):
            hidden = 1 if word.startswith("--api") else None
            yield name + equals, value
        elif at > 1 and argv[at - 1] == "-p" and (argv[at - 2].endswith("sshpass") or "login" in argv[:at]):
            yield "", word
        else:
            is_flag = word.startswith("-") and not equals and " " not in word
            hidden = 0 if is_flag and is_secret_name(word) else None
            yield word, ""


def mask_argv(argv: Sequence[str]) -> list[str]:
    return [mask_text(public) + (MASK if secret else "") for public, secret in _split_secrets(argv)]


def mask_env(env: Mapping[str, str]) -> dict[str, str]:
    return {storable(name): MASK if value and is_secret_name(name) else mask_text(value) for name, value in env.items()}


def secret_values(argv: Sequence[str], env: Mapping[str, str]) -> list[str]:
    """The secrets of a launch, to find them again in its log."""
    in_env = [value for name, value in env.items() if value and is_secret_name(name)]
    return [secret for _, secret in _split_secrets(argv) if secret] + in_env
