"""Whose llama-swap it is. A derived config works only for the user who rendered it, and who owns its launcher."""

import os
import pwd
from contextlib import suppress

from sidecar.core.errors import InputError
from sidecar.host import processes
from sidecar.preflight.invocation import is_llama_swap
from sidecar.swap.source import ConfigSource, origin_of, original, source_from_arguments


def user_name(uid: int) -> str:
    """As `sudo -u` takes it."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"'#{uid}'"


def other_runner(source: ConfigSource, uid: int) -> str | None:
    """Who runs llama-swap on `source`, if someone does and `uid` does not."""
    owners = set()
    for pid in processes.all_pids():
        argv = processes.command_line(pid)
        if not argv or not is_llama_swap(argv[0]):
            continue
        loaded = source_from_arguments(argv, processes.working_directory(pid))
        if loaded and original(loaded).resolved() == source.resolved():
            with suppress(OSError):
                owners.add(os.stat(f"/proc/{pid}").st_uid)
    return user_name(min(owners)) if owners and uid not in owners else None


def refuse_to_take_over(derived: str) -> None:
    if origin_of(derived) and (owner := os.stat(derived).st_uid) != os.geteuid():
        raise InputError(
            f"{derived} was rendered by {user_name(owner)}, whose llama-swap could start no model from this user's; "
            f"run this with `sudo -u {user_name(owner)}`, or delete that file if llama-swap's user has changed"
        )
