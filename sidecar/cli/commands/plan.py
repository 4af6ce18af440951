"""`sidecar plan`: the dry run."""

import argparse
import re
import sys
from collections.abc import Collection
from typing import get_args

import msgspec
from rich.console import Console
from rich.text import Text

from sidecar.cli.output import console, print_json, warn
from sidecar.cli.plan_view import show_overview, show_plan
from sidecar.core.errors import InputError
from sidecar.core.plans import Mode
from sidecar.core.text import printable
from sidecar.core.units import size_text
from sidecar.occupancy.holders import Occupancy
from sidecar.survey.cards import survey
from sidecar.survey.dry_run import DryRun, Probing
from sidecar.survey.options import full_plan
from sidecar.survey.packing import Packing, check_packing, fitting_combinations
from sidecar.survey.planning import masked_plan, storable_plan
from sidecar.survey.workspace import Workspace, load_snapshot, open_workspace

_MOST_SHOWN = 10
_USABLE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*", re.ASCII)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTION...] [MODEL [-- FLAG...] | -- COMMAND...]"
    parser.epilog = (
        "After `--`, give engine flags to add to MODEL or replace in it, as in `sidecar plan qwen -- --max-model-len "
        "65536`; or, with no MODEL, a whole command, as in `sidecar plan -- vllm serve /models/new -tp 2`."
    )
    parser.add_argument("model", metavar="MODEL", nargs="?", help="a model's ID or alias; all models if left out")
    parser.add_argument("--json", action="store_true", help="print the plan as JSON, with its secrets unmasked")
    parser.add_argument("--mode", choices=get_args(Mode), help="in place of the mode in the settings")
    parser.add_argument("--snapshot", metavar="FILE", help="plan for the host that `sidecar snapshot` saved")
    parser.add_argument("--no-probe", action="store_true", help="run no probe; use a cached result, or estimates")
    parser.add_argument("--matrix", action="store_true", help="print a matrix: block of the models that fit together")


def run(arguments: argparse.Namespace) -> int:
    model, words = arguments.model, arguments.words
    if arguments.matrix and (model or words or arguments.json):
        raise InputError("--matrix covers all models and prints YAML, so it takes neither a MODEL nor --json")
    workspace = open_workspace(arguments.config, arguments.swap_config)
    if not model and len(words) == 1 and _is_model(workspace, words[0]):  # an ID may start with a dash
        model, words = words[0], []
    if model or not words:
        model = model and workspace.swap_config().find(model).id
        for warning in workspace.warnings():
            warn(warning)
    occupancy = Occupancy(load_snapshot(arguments.snapshot), []) if arguments.snapshot else survey(workspace)
    if arguments.matrix:
        return _print_matrix(workspace, occupancy)

    probing: Probing = "cache" if arguments.snapshot or arguments.no_probe else "run"
    progress = (lambda step: warn(f"probe: {step}")) if sys.stderr.isatty() else None
    dry_run = DryRun(workspace, occupancy, mode=arguments.mode, probing=probing, progress=progress)
    if model or words:
        return _plan_one(dry_run, model, words, as_json=arguments.json)
    return _plan_all(dry_run, as_json=arguments.json)


def _is_model(workspace: Workspace, name: str) -> bool:
    try:
        return bool(workspace.swap_config().find(name))
    except InputError:
        return False


def _plan_one(dry_run: DryRun, model: str | None, words: list[str], *, as_json: bool) -> int:
    plan = full_plan(dry_run, model, words)
    if as_json:
        print_json(storable_plan(plan))
    else:
        show_plan(console(), masked_plan(plan))
        if model and not words:
            _show_packing(console(), check_packing(dry_run.workspace, dry_run.snapshot, model))
    return int(plan.verdict == "will_not_fit")


def _plan_all(dry_run: DryRun, *, as_json: bool) -> int:
    workspace, terminal = dry_run.workspace, console()
    models = list(workspace.swap_config().models)
    plans = [full_plan(dry_run, models[0])] if len(models) == 1 else [dry_run.plan(model) for model in models]
    packing = check_packing(workspace, dry_run.snapshot)
    if as_json:
        print_json({"models": {plan.model: storable_plan(plan) for plan in plans}, "together": packing})
    elif not plans:
        terminal.print(printable(f"{workspace.source} has no models."))
    else:
        masked = [masked_plan(plan) for plan in plans]
        show_plan(terminal, masked[0]) if len(plans) == 1 else show_overview(terminal, masked)
        _show_packing(terminal, packing)
    return int(any(plan.verdict == "will_not_fit" for plan in plans) or bool(packing.shortfalls))


def _print_matrix(workspace: Workspace, occupancy: Occupancy) -> int:
    if occupancy.snapshot.error:
        warn(f"cannot read the GPUs: {occupancy.snapshot.error}")
        return 1
    parts, unknown = fitting_combinations(workspace, occupancy.snapshot)
    if not parts:
        warn("no model's size is known yet; it is learned from a launch that `sidecar serve` watches")
        return 1
    sys.stdout.buffer.write(_matrix_block(parts, unknown, workspace.swap_config().models).encode())
    return 0


def _show_packing(terminal: Console, packing: Packing) -> None:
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
        terminal.print(Text("\nRunning together", "bold"))
        terminal.print("\n".join(map(printable, lines)))


def _matrix_block(parts: list[list[list[str]]], unknown: list[str], models: Collection[str]) -> str:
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
