"""Checks of the two config files, and of llama-swap's entries."""

import math
import os
from collections.abc import Iterator

from sidecar.core.errors import InputError
from sidecar.core.text import listed, sentence
from sidecar.diagnosis.doctor.setup import Check, Setup, in_other_namespace, launcher_in
from sidecar.diagnosis.entries import EntrySummary, summary_of
from sidecar.launch.programs import find_program
from sidecar.planner.explain import shortfall_text
from sidecar.survey.cards import survey
from sidecar.survey.dry_run import neighbours_in
from sidecar.survey.inputs import START_TIME_FACTOR, last_start_seconds, would_time_out_again
from sidecar.survey.packing import check_packing
from sidecar.swap.capacity import CapacityRouting
from sidecar.swap.config import Entry
from sidecar.swap.wrapping import unwrap

_TIME_TO_WAIT = 30  # seconds: as long as an earlier model may take to leave
_DEFAULT_TIMEOUT = 120
_WRAP = "Run `sidecar install`, or put `sidecar exec --model ${MODEL_ID} --` in front of each `cmd`."


def check_settings(setup: Setup) -> Iterator[Check]:
    if setup.settings_error:
        fix = "Correct the file. Until then launches run as written, and the checks below assume the defaults."
        yield Check("settings", "failed", sentence(setup.settings_error), fix)
    else:
        path = setup.workspace.settings_path
        yield Check("settings", "ok", f"{path} is valid." if path else "There is no settings file; none is needed.")


def check_swap_config(setup: Setup) -> Iterator[Check]:
    workspace = setup.workspace
    if workspace.source is None:
        fix = "Name it with --swap-config FILE, or with `swap_config` in the settings."
        yield Check("swap_config", "failed", "Found no llama-swap config.", fix)
        return
    try:
        count = len(workspace.swap_config().models)
    except InputError as error:
        if _only_the_service_reads(setup):
            text = f"This login cannot read {workspace.source}, but the daemon has loaded it."
            yield Check("swap_config", "note", text, "To check it here too, join the group that may read it.")
            return
        fix = "Correct the file, or name another with --swap-config FILE. Its entries cannot be checked until then."
        yield Check("swap_config", "failed", sentence(error), fix)
        return
    yield Check("swap_config", "ok", f"{workspace.source} is valid, with {count} model{'s' * (count != 1)}.")
    for warning in workspace.warnings():
        yield Check("swap_config", "note", sentence(warning))


def _only_the_service_reads(setup: Setup) -> bool:
    source, status = setup.workspace.source, setup.status
    is_barred = source and not all(os.access(path, os.R_OK) for path in source.paths())
    return bool(is_barred and status and status.models and all(each.kind != "config_invalid" for each in status.alerts))


def check_entries(setup: Setup) -> Iterator[Check]:
    models = {model: summary_of(setup.workspace, entry) for model, entry in setup.entries.items()}
    correctable = [model for model, each in models.items() if each.handling == "corrected"]
    if wrapped := [model for model in correctable if models[model].wrapped]:
        yield Check("entries", "ok", f"Wrapped, and can be corrected: {listed(wrapped)}.")
    if bare := [model for model in correctable if not models[model].wrapped]:
        yield Check("entries", "note", f"Could be corrected, but not wrapped: {listed(bare)}.", _WRAP)
    yield from _only_watched(models)
    if models and all(each.handling == "untouched" for each in models.values()):
        yield Check("entries", "note", "No entry uses a GPU, so there is nothing to correct.")
    yield from _broken_wrappers(setup)


def _only_watched(models: dict[str, EntrySummary]) -> Iterator[Check]:
    groups: dict[tuple[bool, str | None, str | None], list[str]] = {}
    for model, each in models.items():
        if each.handling == "watched only":
            groups.setdefault((each.wrapped, each.limit, each.remedy), []).append(model)
    for (is_wrapped, obstacle, remedy), names in groups.items():
        state = "Wrapped, but" if is_wrapped else "Not wrapped, and"
        text = f"{state} cannot be corrected: {listed(names)} ({obstacle})."
        yield Check("entries", "note", text, remedy and f"To improve: {sentence(remedy)}")


def _broken_wrappers(setup: Setup) -> Iterator[Check]:
    """Of those written by hand. Where llama-swap has other files or its PATH is not known, nothing can be told."""
    swap = setup.workspace.swap
    missing: dict[str, list[str]] = {}
    for model, entry in setup.wrapped.items():
        program, named = entry.argv[0], unwrap(entry.argv).model
        if named not in (None, model):
            text = f"The wrapper of {model} has `--model {named}`, so its launches are taken for another model's."
            yield Check("entries", "failed", text, f"Write `--model ${{MODEL_ID}}` at {entry.file}:{entry.line}.")
        is_known = not in_other_namespace(swap.pid, "mnt") and swap.env if swap else os.path.isabs(program)
        if is_known and not launcher_in(entry) and not _can_start(setup, entry):
            missing.setdefault(program, []).append(model)
    for program, names in missing.items():
        text = f"llama-swap cannot find {program}, and so cannot start: {listed(names)}."
        yield Check("entries", "failed", text, "Write the full path in `cmd`; `command -v sidecar` shows it.")


def _can_start(setup: Setup, entry: Entry) -> bool:
    command = setup.workspace.command_for(entry)
    if swap := setup.workspace.swap:  # today's PATH, not that of the last launch
        command.swap_path = command.env["PATH"] = (swap.env or {}).get("PATH", "")
    return find_program(entry.argv[0], command) is not None


def check_capacity(setup: Setup) -> Iterator[Check]:
    """A size that is only estimated may be the one that is wrong, so nothing here is a failure."""
    if not setup.config or not isinstance(setup.config.routing, CapacityRouting) or setup.reading.error:
        return
    snapshot = survey(setup.workspace, setup.reading).snapshot
    packing = check_packing(neighbours_in(setup.workspace, snapshot), snapshot)
    problems = [*packing.problems, *map(shortfall_text, packing.shortfalls[:3])]
    for problem in problems:
        yield Check("capacity", "note", problem, "`sidecar plan --capacity` prints capacities that fit.")
    if packing.unknown:
        yield Check("capacity", "note", f"Not checked until a launch has been watched: {listed(packing.unknown)}.")
    elif not problems:
        yield Check("capacity", "ok", "What the declared capacities let run together fits on the cards.")


def check_timeout(setup: Setup) -> Iterator[Check]:
    if not setup.config or not setup.config.models:
        return
    timeout = setup.config.health_timeout
    histories = {model: setup.store.history(model) for model in setup.config.models}
    starts = {model: start for model, history in histories.items() if (start := last_start_seconds(history))}
    has = f"healthCheckTimeout is {timeout} s"
    if late := [model for model, history in histories.items() if would_time_out_again(history, timeout)]:
        fix = f"Raise it in llama-swap's config; try {max(2 * timeout, 300)}."
        yield Check("timeout", "failed", f"{has}, and the last start timed out: {listed(late)}.", fix)
    elif starts:
        model = max(starts, key=starts.__getitem__)
        spare = timeout - START_TIME_FACTOR * starts[model]
        text = f"{has}, and the slowest start ({model}) took {starts[model]:.0f} s"
        fix = f"Raise it to {math.ceil((timeout - spare + _TIME_TO_WAIT) / 10) * 10} or more in llama-swap's config."
        if spare <= 0:
            yield Check("timeout", "failed", f"{text}, which leaves no margin and no time to wait for memory.", fix)
        elif spare < _TIME_TO_WAIT:
            yield Check("timeout", "note", f"{text}, which leaves only about {spare:.0f} s to wait for memory.", fix)
        else:
            yield Check("timeout", "ok", f"{text}, which leaves about {spare:.0f} s to wait for memory.")
    else:
        hint = "A large model in vLLM can take minutes; raise it if starts time out."
        text = f"{has}. No start has been watched, so it is not known whether that is enough."
        yield Check("timeout", "note", text, hint if timeout <= _DEFAULT_TIMEOUT else None)
