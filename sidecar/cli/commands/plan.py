"""`sidecar plan`: the dry run."""

import argparse
import sys
from typing import get_args

from sidecar.cli.output import console, print_json, warn
from sidecar.cli.packing_view import capacity_block, matrix_block, show_cards, show_packing
from sidecar.cli.plan_view import show_overview, show_plan
from sidecar.core.errors import InputError
from sidecar.core.plans import Mode
from sidecar.core.readings import Snapshot
from sidecar.core.text import printable
from sidecar.occupancy.holders import Occupancy
from sidecar.survey.cards import survey
from sidecar.survey.dry_run import DryRun, neighbours_in
from sidecar.survey.options import full_plan
from sidecar.survey.packing import Packing, check_packing, recommended_capacities, recommended_sets
from sidecar.survey.planning import masked_plan, storable_plan
from sidecar.survey.workspace import Workspace, load_snapshot, open_workspace


def plan_add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTION...] [MODEL [-- FLAG...] | -- COMMAND...]"
    parser.epilog = (
        "After `--`, give engine flags to add to MODEL or replace in it, as in `sidecar plan qwen -- --max-model-len "
        "65536`; or, with no MODEL, a whole command, as in `sidecar plan -- vllm serve /models/new -tp 2`. "
        "Either may start with variables, as in `CUDA_VISIBLE_DEVICES=1`."
    )
    parser.add_argument("model", metavar="MODEL", nargs="?", help="a model's ID or alias; all models if left out")
    parser.add_argument("--json", action="store_true", help="print the plan as JSON, with its secrets unmasked")
    parser.add_argument("--mode", choices=get_args(Mode), help="in place of the mode in the settings")
    parser.add_argument("--snapshot", metavar="FILE", help="plan for the host that `sidecar snapshot` saved")
    parser.add_argument("--no-probe", action="store_true", help="run no probe; use a cached result, or estimates")
    routing = parser.add_mutually_exclusive_group()
    routing.add_argument("--matrix", action="store_true", help="print a matrix: block of the models that fit together")
    routing.add_argument("--capacity", action="store_true", help="print sizes for llama-swap's capacity router")


def plan_run(arguments: argparse.Namespace) -> int:
    model, words = arguments.model, arguments.words
    block = "--matrix" if arguments.matrix else "--capacity" if arguments.capacity else None
    if block and (model or words or arguments.json):
        raise InputError(f"{block} covers all models and prints YAML, so it takes neither a MODEL nor --json")
    workspace = open_workspace(arguments.config, arguments.swap_config)
    if not model and len(words) == 1 and _is_model(workspace, words[0]):  # an ID may start with a dash
        model, words = words[0], []
    if model or not words:
        model = model and workspace.swap_config().find(model).id
        for warning in workspace.warnings():
            warn(warning)
    occupancy = Occupancy(load_snapshot(arguments.snapshot), []) if arguments.snapshot else survey(workspace)
    if block:
        return _print_routing(workspace, occupancy.snapshot, as_matrix=arguments.matrix)

    may_run = not (arguments.snapshot or arguments.no_probe)
    progress = (lambda step: warn(f"probe: {step}")) if sys.stderr.isatty() else None
    dry_run = DryRun(workspace, occupancy, mode=arguments.mode, may_run=may_run, progress=progress)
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
        if model and not words and dry_run.neighbours:
            packing = check_packing(dry_run.neighbours, dry_run.snapshot, model)
            # The plan's own findings cover its companions.
            strangers = [short for short in packing.shortfalls if not short.companions]
            show_packing(console(), Packing(shortfalls=strangers, problems=packing.problems))
    return int(plan.verdict == "will_not_fit")


def _plan_all(dry_run: DryRun, *, as_json: bool) -> int:
    workspace, terminal = dry_run.workspace, console()
    models = list(workspace.swap_config().models)
    plans = [full_plan(dry_run, models[0])] if len(models) == 1 else [dry_run.plan(model) for model in models]
    packing = check_packing(dry_run.neighbours or neighbours_in(workspace, dry_run.snapshot), dry_run.snapshot)
    if as_json:
        print_json({"models": {plan.model: storable_plan(plan) for plan in plans}, "together": packing})
    elif not plans:
        terminal.print(printable(f"{workspace.source} has no models."))
    else:
        masked = [masked_plan(plan) for plan in plans]
        if len(plans) == 1:
            show_plan(terminal, masked[0])
        else:
            show_overview(terminal, masked)
        show_cards(terminal, packing.cards if len(plans) > 1 else [])
        show_packing(terminal, packing)
    return int(any(plan.verdict == "will_not_fit" for plan in plans) or bool(packing.shortfalls))


def _print_routing(workspace: Workspace, snapshot: Snapshot, *, as_matrix: bool) -> int:
    if snapshot.error or not snapshot.gpus:
        warn(f"cannot read the GPUs: {snapshot.error or 'this host has none'}")
        return 1
    neighbours = neighbours_in(workspace, snapshot)
    models, persistent = neighbours.config.models, neighbours.routing.persistent
    if not neighbours.footprints(models):
        warn("no model's size is known yet; it is learned from a launch that `sidecar serve` watches")
        return 1
    if as_matrix:
        block = matrix_block(*recommended_sets(neighbours, snapshot), models, persistent)
    else:
        block = capacity_block(*recommended_capacities(neighbours, snapshot), persistent)
    sys.stdout.buffer.write(block.encode())
    return 0
