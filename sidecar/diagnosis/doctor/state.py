"""Checks of the state folder, and that the wrapper and the daemon both use it."""

import os
import shlex
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path

from sidecar.core.paths import SYSTEM_STATE, state_dir_of, user_name, writable_by_others
from sidecar.core.text import listed
from sidecar.diagnosis.doctor.setup import Check, Setup, in_other_namespace, launcher_in
from sidecar.diagnosis.doctor.units import installed_managers
from sidecar.host import process_table
from sidecar.install.discovery import other_runner
from sidecar.install.systemd import SERVICE
from sidecar.state import database, signals
from sidecar.state.store import unless_broken
from sidecar.survey.fingerprint import entry_env
from sidecar.swap.config import Entry
from sidecar.swap.source import leads_to, source_at

_VARIABLE = "SIDECAR_STATE_DIR"


def check_state(setup: Setup) -> Iterator[Check]:
    folder = Path(setup.state_dir)
    if problem := _folder_problem(folder):
        yield Check("state", "failed", *problem)
    if setup.state_problem:
        yield Check("state", "failed", *setup.state_problem)
    if not (problem or setup.state_problem):
        state = "can be written, and by no other user" if folder.exists() else "will be made at the first launch"
        yield Check("state", "ok", f"{folder} {state}.")
    if damaged := unless_broken(setup.store.find_damage):
        text = f"Some rows of the state are damaged, and are skipped: {listed(damaged)}."
        yield Check("state", "note", text, "Check the disk. All else in the state is still used.")
    if names := sorted(database.set_aside_in(setup.state_dir)):
        text = f"A corrupt database was set aside, and what it had learned is not used: {listed(names)}."
        yield Check("state", "note", text, f"Check the disk, then delete {folder / database.FILE_NAME}.corrupt-*.")
    if not signals.is_enabled(setup.state_dir):
        yield Check("switch", "note", "The sidecar is off: launches run as written.", "`sidecar on` undoes that.")


def _folder_problem(folder: Path) -> tuple[str, str] | None:
    nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    if not nearest.is_dir():
        return f"{nearest} is not a folder.", f"Move it away, or set {_VARIABLE}."
    if nearest == folder and (owner := folder.stat().st_uid) != os.geteuid():
        user = user_name(owner)
        return f"{folder} belongs to {user}.", f"Run this as {user}, or give the folder to llama-swap's user."
    if not os.access(nearest, os.W_OK | os.X_OK) or not os.statvfs(nearest).f_bavail:
        return f"{nearest} is read-only or full, so nothing is recorded.", f"Make it writable, or set {_VARIABLE}."
    if part := writable_by_others(str(folder)):
        text = f"Another user can write to {part}, so neither the guard nor the launcher can be kept in {folder}."
        return text, f"Run `chmod go-w {shlex.quote(part)}`, or set {_VARIABLE} to a private folder."
    return None


def check_wrapper(setup: Setup) -> Iterator[Check]:
    swap = setup.workspace.swap
    name = _other_user(setup)
    if setup.config and not setup.wrapped and not name:  # a config that cannot be read may be the other user's
        return
    if swap and in_other_namespace(swap.pid, "mnt") and in_other_namespace(swap.pid, "pid"):
        yield Check("wrapper", "note", "llama-swap runs in a container.", "Run `sidecar doctor` in there too.")
        return
    if name:
        text = f"llama-swap runs as {name}, and so does the wrapper, whose records this user does not share."
        yield Check("wrapper", "failed", text, f"Run the daemon and these commands as {name}: sudo -u {name} ...")
        return
    folders: dict[str | None, list[str]] = {}
    for model, entry in setup.wrapped.items():
        folders.setdefault(_wrapper_folder(setup, entry), []).append(model)
    others = {folder: names for folder, names in folders.items() if folder and not _is_same(folder, setup.state_dir)}
    for folder, names in others.items():
        text = f"The wrapper keeps its state in {folder}, not in {setup.state_dir}, for: {listed(names)}."
        yield Check("wrapper", "failed", text, f"Give llama-swap, the daemon and your shell the same {_VARIABLE}.")
    if folders and not others and None not in folders:
        yield Check("wrapper", "ok", "The wrapper uses this state folder.")


def _other_user(setup: Setup) -> str | None:
    """Who runs llama-swap, if this user does not. Where its process says nothing, the service's state folder may."""
    swap, source = setup.workspace.swap, setup.workspace.source
    if not swap and source and (name := other_runner(source, os.geteuid())):
        return name
    owner = process_table.owner(swap.pid) if swap else None
    if not swap and _VARIABLE not in os.environ and os.path.isdir(SYSTEM_STATE):
        owner = os.stat(SYSTEM_STATE).st_uid
    return None if owner is None or owner == os.geteuid() else user_name(owner)


def _wrapper_folder(setup: Setup, entry: Entry) -> str | None:
    """None if it cannot be told."""
    if launcher := launcher_in(entry):
        return os.path.dirname(launcher)
    swap, own = setup.workspace.swap, entry_env(entry.env)
    if _VARIABLE in own or (swap and swap.env is not None):
        return state_dir_of(os.geteuid(), ((swap and swap.env) or {}) | own, (swap and swap.cwd) or "/")
    return None


def check_daemon(setup: Setup) -> Iterator[Check]:
    fifo = os.path.join(setup.state_dir, signals.WAKEUP_FIFO)
    if os.path.exists(fifo) and not Path(fifo).is_fifo():
        text = f"{fifo} is not a pipe, so a daemon does not hear of launches as they begin."
        yield Check("daemon", "failed", text, "Delete it; the daemon makes it again.")
        return
    daemons = dict(_daemons(setup))
    if setup.has_daemon:
        yield Check("daemon", "ok", "A daemon listens in this state folder.")
        swap = setup.workspace.swap
        for pid, folder in daemons.items():
            is_apart = in_other_namespace(pid, "pid") and not (swap and in_other_namespace(swap.pid, "pid"))
            if is_apart and _is_same(folder, setup.state_dir):
                text = f"The daemon (pid {pid}) has a PID namespace of its own, so it cannot see the engines."
                yield Check("daemon", "failed", text, "Run it on the host, or start its container with `--pid=host`.")
        return
    for pid, folder in daemons.items():
        if _is_same(folder, setup.state_dir):
            text = f"A daemon (pid {pid}) runs, but does not listen in {folder}."
            yield Check("daemon", "failed", text, "Read its log, and restart it as llama-swap's user.")
        else:
            text = f"A daemon (pid {pid}) keeps its state in {folder}, not in {setup.state_dir}."
            yield Check("daemon", "failed", text, f"Run it as llama-swap's user, with the same {_VARIABLE}.")
    if not daemons and (manager := next(iter(installed_managers(setup)), None)):
        log = f"journalctl {'--user ' * manager.for_user}-u {SERVICE}"
        text = f"{SERVICE} is installed, but no daemon runs, so launches are not watched or learned from."
        yield Check("daemon", "failed", text, f"Put right what `{log}` says, and run `sidecar install` again.")
    elif not daemons:
        text = "No daemon listens in this state folder, so launches are not watched or learned from."
        yield Check("daemon", "note", text, "Run `sidecar install`, or keep `sidecar serve` running.")


def _daemons(setup: Setup) -> Iterator[tuple[int, str]]:
    """Each `sidecar serve` for this llama-swap whose environment can be read, with its state folder."""
    for pid in process_table.all_pids():
        argv = process_table.command_line(pid)
        is_ours = any(os.path.basename(word) == "sidecar" for word in argv[:4]) and "serve" in argv
        if not is_ours or {"exec", "--"} & set(argv):
            continue
        env, cwd, user = process_table.environment(pid), process_table.working_directory(pid), process_table.owner(pid)
        if env is not None and cwd and user is not None and _has_our_config(setup, argv, env, cwd):
            yield pid, state_dir_of(user, env, cwd)


def _has_our_config(setup: Setup, argv: list[str], env: Mapping[str, str], cwd: str) -> bool:
    options = dict(pairwise(argv)) | entry_env(argv)
    source, path = setup.workspace.source, setup.workspace.settings_path
    if named := options.get("--swap-config") or env.get("SIDECAR_SWAP_CONFIG"):
        return source is not None and leads_to(source_at(os.path.join(cwd, named)), source)
    if named := options.get("--config") or env.get("SIDECAR_CONFIG"):
        return path is not None and _is_same(os.path.join(cwd, named), path)
    return not os.environ.get("SIDECAR_CONFIG")


def _is_same(path: str, other: str) -> bool:
    return os.path.realpath(path) == os.path.realpath(other)
