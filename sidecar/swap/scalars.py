"""What a YAML scalar means to go-yaml, and how Go prints it again."""

import math
import re
from contextlib import suppress
from datetime import date
from decimal import Decimal

Value = str | int | float | bool | date | None

_WORDS: dict[str, Value] = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
    **dict.fromkeys((".nan", ".NaN", ".NAN"), math.nan),
    **{sign + word: float(f"{sign}inf") for sign in ("", "+", "-") for word in (".inf", ".Inf", ".INF")},
}
_TYPED_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool", "null", "timestamp")}
_DATE = re.compile(r"(\d{4})-(\d\d?)-(\d\d?)(?:[Tt][\d:.,]{5,}(?:Z|[-+]\d\d:\d\d)| [\d:.,]{5,})?", re.ASCII)
_INTEGER = re.compile(r"[-+]?(?:0[xX][0-9a-fA-F]+|0[oO][0-7]+|0[bB][01]+|(0[0-7]*)|[1-9][0-9]{0,19})")
_FLOAT = re.compile(r"[-+]?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?")
_LINE_BEFORE_INDENTED = re.compile(r"^[^ \t\n].*\n(?=\n*[ \t])", re.MULTILINE)
_FORBIDS_BLOCK_STYLE = re.compile(r" \n| \Z|[^\t\n\x20-\x7e\xa0-\ud7ff\ue000-\ufffd]")


def resolve(text: str, style: str, tag: str | None) -> Value:
    """`style` is empty for a plain scalar, else its first character."""
    if tag in _TYPED_TAGS or not (style or tag):
        return _resolve_plain(text)
    if style == ">" and "\n" in text and not _FORBIDS_BLOCK_STYLE.search(text):
        # llama-swap writes the document out and reads it again, and go-yaml's writer adds these lines.
        return _LINE_BEFORE_INDENTED.sub("\\g<0>\n", text)
    return text


def _resolve_plain(text: str) -> Value:
    if text in _WORDS:
        return _WORDS[text]
    if text[0] not in "+-.0123456789":
        return text
    if day := _DATE.fullmatch(text):
        with suppress(ValueError):
            return date(*map(int, day.groups()))
    digits = text if text[0] == "." else text.replace("_", "")
    if integer := _INTEGER.fullmatch(digits):
        number = int(digits, 8 if integer[1] else 0)
        if -(2**63) <= number < 2**64:
            return number
    if _FLOAT.fullmatch(digits) and math.isfinite(float(digits)):
        return float(digits)
    return text


def go_text(value: Value) -> str:
    """The value as it appears in a command."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):
        return _float_text(value)
    if isinstance(value, date):
        return f"{value}T00:00:00Z"
    return "" if value is None else str(value)


def _float_text(number: float) -> str:
    if not math.isfinite(number):
        return "NaN" if math.isnan(number) else "+Inf" if number > 0 else "-Inf"
    shortest = Decimal(repr(number)).normalize()
    exponent = shortest.adjusted()
    return f"{shortest:f}" if -4 <= exponent < 6 else f"{shortest.scaleb(-exponent):f}e{exponent:+03d}"
