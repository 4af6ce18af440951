"""Checks that the derived config and its launcher are current, and in use."""

import os
import re
import shlex
import sys
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from sidecar.core.clock import date_text
from sidecar.core.paths import writable_by_others
from sidecar.diagnosis.doctor.running import reload_text
from sidecar.diagnosis.doctor.setup import Check, Setup, launcher_in
from sidecar.host.process_table import command_line
from sidecar.install.derived import STATIC_NOTE, derived_path
from sidecar.install.discovery import is_newer_than_process
from sidecar.install.launcher import launcher_text, package_folders
from sidecar.survey.swap_lookup import RunningSwap
from sidecar.swap.deriving import Derivation, Prefix
from sidecar.swap.source import flag_values
from sidecar.swap.wrapping import unwrap

_RENDER_SLACK = 1.0  # seconds


def check_derived(setup: Setup) -> Iterator[Check]:
    path, swap = setup.derived, setup.workspace.swap
    if not path:
        yield Check("derived", "note", "There is no derived config. Entries that are wrapped by hand need none.")
        return
    if not setup.loaded_derived and setup.is_wrapped_by_hand:
        yield Check("derived", "note", f"{path} is not in use, and not needed: you start the wrapper yourself.")
        return
    if not setup.loaded_derived and not setup.config:
        yield Check("derived", "note", f"{path} is not in use, and cannot be checked until its source loads.")
        return
    yield from _check_up_to_date(setup, path)
    if _is_ours(path) and (part := writable_by_others(path)):
        yield Check("derived", "failed", f"Another user can write to {part}.", f"chmod go-w {shlex.quote(part)}")
    entries = setup.derived_config.models.values() if setup.derived_config else ()
    launchers = sorted(set(filter(None, map(launcher_in, entries))))
    if swap and setup.loaded_derived:
        yield _in_use(setup, swap, path)
    elif swap and launchers:
        text = f"llama-swap (pid {swap.pid}) runs on {swap.source}, not on {path}, so nothing is corrected."
        fix = f"Run `sidecar install`, or restart llama-swap with `-config {shlex.quote(path)}`."
        yield Check("derived", "failed", text, fix)
    for launcher in launchers:
        yield _launcher(launcher, _render_command(setup, path))


def _render_command(setup: Setup, path: str, *options: str) -> str:
    place = [] if path == derived_path(setup.workspace) else ["-o", path]
    return f"`{shlex.join(['sidecar', 'render', *options, *place])}`"


def _check_up_to_date(setup: Setup, path: str) -> Iterator[Check]:
    source, text = setup.workspace.source, Path(path).read_bytes().decode(errors="replace")
    is_static = STATIC_NOTE in text
    options = ["--static"] if is_static else []
    fix = f"Run {_render_command(setup, path, *options)}. {reload_text(setup)}"
    if not setup.derived_config:
        yield Check("derived", "failed", f"{path} does not load.", fix)
        return
    if not source or not setup.config:
        yield Check("derived", "note", f"{path} cannot be compared with its source until that loads.")
        return
    if is_static:
        is_current = all(os.path.getmtime(file) <= os.path.getmtime(path) for file in setup.config.files)
    else:  # deriving it again with the prefixes that it has shows any change in the source
        prefixes = {
            model: Prefix(list(takewhile(lambda word: word.partition("=")[0] != "--model", entry.argv)))
            for model, entry in setup.derived_config.models.items()
            if launcher_in(entry) and unwrap(entry.argv).model and model in setup.config.models
        }
        is_current = _body(Derivation(source, setup.workspace.config_env).text(prefixes)[0]) == _body(text)
    if not is_current:
        yield Check("derived", "failed", f"{path} is out of date: it no longer matches {source}.", fix)
    elif is_static:
        day = date_text(os.path.getmtime(path))
        yield Check("derived", "note", f"{path} has the fixed values of {day}, which may have gone stale.", fix)
    else:
        yield Check("derived", "ok", f"{path} is current.")


def _body(text: str) -> str:
    """The head may name the same source by another path."""
    return re.sub(r"\A(?:#.*\n)*", "", text)


def _in_use(setup: Setup, swap: RunningSwap, path: str) -> Check:
    is_newer = is_newer_than_process(path, swap.pid, by=_RENDER_SLACK)
    flags = flag_values(command_line(swap.pid))
    if is_newer and flags.get("watch-config", "false") in ("false", "0"):
        text = f"It changed after llama-swap (pid {swap.pid}) started on it, without -watch-config."
        return Check("derived", "note", text, f"Unless that was done since: {reload_text(setup)}")
    return Check("derived", "ok", f"llama-swap (pid {swap.pid}) runs on it.")


def _is_ours(path: str) -> bool:
    return os.path.exists(path) and os.stat(path).st_uid == os.geteuid()


def _launcher(path: str, render: str) -> Check:
    fix = f"Run {render}, which writes it again."
    try:
        text = os.fsdecode(Path(path).read_bytes())
    except PermissionError:
        text = ""
    except OSError as error:
        return Check("launcher", "failed", f"{path}: {error.strerror}. No wrapped model can start.", fix)
    if not _is_ours(path):
        return Check("launcher", "note", f"{path} is another user's.", "To check it, run this as llama-swap's user.")
    if part := writable_by_others(path):
        return Check("launcher", "failed", f"Another user can write to {part}.", f"chmod go-w {shlex.quote(part)}")
    written = re.search(r"^sidecar_launch_python=(.+)$", text, re.MULTILINE)
    python = "".join(shlex.split(written[1])) if written else sys.executable
    if not os.access(python, os.X_OK):
        return Check("launcher", "failed", f"{path} needs {python}, which is gone, so launches run as written.", fix)
    if os.path.dirname(python) != os.path.dirname(sys.executable):
        text = f"{path} runs another installation of the sidecar, in {python}."
        return Check("launcher", "note", text, f"To use this one, run {render}.")
    if text != launcher_text(os.path.dirname(path), python, package_folders()):
        return Check("launcher", "failed", f"{path} is not what this release writes.", fix)
    if not os.stat(path).st_mode & 0o100:
        return Check("launcher", "failed", f"{path} is not executable.", fix)
    return Check("launcher", "ok", f"{path} is current.")
