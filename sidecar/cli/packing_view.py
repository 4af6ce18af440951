"""What fits together, as text and as a `matrix:` block for llama-swap."""

import re
from collections.abc import Collection

import msgspec
from rich.console import Console
from rich.text import Text

from sidecar.core.text import printable
from sidecar.core.units import size_text
from sidecar.survey.packing import Packing

_MOST_SHOWN = 10
_USABLE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*", re.ASCII)


def show_packing(console: Console, packing: Packing) -> None:
    lines = []
    for short in packing.shortfalls[:_MOST_SHOWN]:
        order = f" when {short.last} starts last" if short.last else ""
        lines.append(
            f"{' + '.join(short.models)} may run together, but at their own values GPU{short.gpu} is "
            f"{size_text(short.bytes)} short{order} ({short.source})."
        )
    if (more := len(packing.shortfalls) - _MOST_SHOWN) > 0:
        lines.append(f"{more:,} more combinations do not fit.")
    if lines:
        lines.append("`sidecar plan --matrix` prints the combinations that do fit.")
    if packing.unknown:
        lines.append(f"Not checked until a launch has been watched: {', '.join(packing.unknown)}.")
    if lines:
        console.print(Text("\nRunning together", "bold"))
        console.print("\n".join(map(printable, lines)))


def matrix_block(parts: list[list[list[str]]], unknown: list[str], models: Collection[str]) -> str:
    """One set: any combination from each part. A model that is left out runs alone."""
    known = sorted({model for part in parts for chosen in part for model in chosen})
    spare = (f"m{number}" for number in range(1, 2 * len(models) + 1) if f"m{number}" not in models)
    variables = {model: next(spare) for model in known if not _USABLE_NAME.fullmatch(model)}
    lines = ["# Replaces `groups:` or `matrix:` in llama-swap's config."]
    if unknown:
        lines.append(f"# Of unknown size, and so left to run alone: {_quoted(', '.join(unknown))}")
    lines.append("matrix:")
    if variables:
        lines += ["  vars:", *(f"    {name}: {_quoted(model)}" for model, name in variables.items())]
    lines.append("  sets:")
    names = [[" & ".join(variables.get(model, model) for model in chosen) for chosen in part] for part in parts]
    if len(names) == 1:
        lines += [f"    fits{number}: {_quoted(chosen)}" for number, chosen in enumerate(names[0], 1)]
    else:
        whole = " & ".join(f"({' | '.join(part)})" if len(part) > 1 else part[0] for part in names)
        lines.append(f"    fits: {_quoted(whole)}")
    return "\n".join(lines) + "\n"


def _quoted(text: str) -> str:
    return msgspec.json.encode(text).decode()
