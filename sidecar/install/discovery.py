"""Finds llama-swap's unit, and from it the account and the config that it runs with."""

import grp
import os
import pwd
import re
import time
from contextlib import suppress

from sidecar.core.clock import uptime
from sidecar.core.errors import InputError
from sidecar.core.invocation import is_llama_swap
from sidecar.core.paths import user_name
from sidecar.host import process_table
from sidecar.host.processes import identify
from sidecar.install.systemd import Manager, Unit, split_words
from sidecar.survey.swap_lookup import RunningSwap
from sidecar.swap.source import ConfigSource, leads_to, origin_of, original, read_flags, source_from_arguments


def other_runner(source: ConfigSource, uid: int) -> str | None:
    """Who runs llama-swap on `source`, if someone does and `uid` does not."""
    owners = set()
    for pid in process_table.all_pids():
        argv = process_table.command_line(pid)
        if not argv or not is_llama_swap(argv[0]):
            continue
        loaded = source_from_arguments(argv, process_table.working_directory(pid))
        if loaded and leads_to(loaded, source):
            owners.add(process_table.owner(pid))
    known = {owner for owner in owners if owner is not None}
    return user_name(min(known)) if known and uid not in known else None


def is_newer_than_process(path: str, pid: int, by: float = 0.0) -> bool:
    process = identify(pid)
    return process is not None and os.path.getmtime(path) > time.time() - (uptime() - process.start) + by


def refuse_to_take_over(derived: str) -> None:
    if origin_of(derived) and (owner := os.stat(derived).st_uid) != os.geteuid():
        raise InputError(
            f"{derived} was rendered by {user_name(owner)}, whose llama-swap could start no model from this user's; "
            f"run this with `sudo -u {user_name(owner)}`, or delete that file if llama-swap's user has changed"
        )


def find_unit(managers: list[Manager], name: str | None, source: ConfigSource | None) -> Unit | None:
    """The named unit, else the one that runs llama-swap; among several, the one that loads `source`."""
    if name:
        name = name if name.endswith(".service") else f"{name}.service"
        unit = None if "/" in name else next(filter(None, (manager.read(name) for manager in managers)), None)
        if not unit:
            raise InputError(f"found no unit {name}")
        if not swap_arguments(unit):
            raise InputError(f"{name} does not start llama-swap directly; run `sidecar install` without --unit")
        return unit
    found = (manager.read(each) for manager in managers for each in manager.service_names())
    units = [unit for unit in found if unit and swap_arguments(unit) and not _is_alias(unit)]
    if len(units) > 1 and source:
        units = [unit for unit in units if (own := source_of(unit)) and own.resolved() == source.resolved()] or units
    if len(units) > 1:
        names = ", ".join(f"{unit.name} (--{'user' if unit.manager.for_user else 'system'})" for unit in units)
        raise InputError(f"several units start llama-swap: {names}; choose with --unit, --user or --system")
    return units[0] if units else None


def _is_alias(unit: Unit) -> bool:
    target = os.path.basename(os.path.realpath(unit.path))
    return target != unit.name and not target.endswith("@.service") and unit.manager.read(target) is not None


def account_of(unit: Unit) -> pwd.struct_passwd:
    if unit.is_on("DynamicUser"):
        raise InputError(f"{unit.name} has DynamicUser=, so the sidecar cannot share its state; give it a fixed User=")
    return _account(str(os.geteuid()) if unit.manager.for_user else _with_instance(unit.value("User"), unit) or "0")


def account_without_unit(swap: RunningSwap | None) -> pwd.struct_passwd:
    """Root acts for whoever runs llama-swap, who must be able to read what is rendered."""
    if os.geteuid() != 0:
        return _account(str(os.geteuid()))
    owner = process_table.owner(swap.pid) if swap else None
    return _account(str(owner) if owner is not None else os.environ.get("SUDO_UID", "0"))


def _account(user: str) -> pwd.struct_passwd:
    try:
        return pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)
    except KeyError:
        raise InputError(f"llama-swap's user, {user}, has no account on this host") from None


def group_of(unit: Unit) -> grp.struct_group | None:
    """None if the unit names none."""
    return _group(name) if (name := _with_instance(unit.value("Group"), unit)) else None


def supplementary_groups_of(unit: Unit) -> list[grp.struct_group]:
    return [_group(_with_instance(name, unit)) for name in unit.words("SupplementaryGroups")]


def _group(name: str) -> grp.struct_group:
    try:
        return grp.getgrgid(int(name)) if name.isdecimal() else grp.getgrnam(name)
    except KeyError:
        raise InputError(f"llama-swap's group, {name}, does not exist on this host") from None


def _with_instance(text: str, unit: Unit) -> str:
    return text.replace("%i", unit.name.removesuffix(".service").partition("@")[2])


def _specifiers(unit: Unit) -> dict[str, str]:
    """In a system unit they name root, whatever User= says."""
    owner = pwd.getpwuid(os.geteuid() if unit.manager.for_user else 0)
    home, name = owner.pw_dir, unit.name.removesuffix(".service")
    prefix, _, instance = name.partition("@")
    known = {"%": "%", "h": home, "u": owner.pw_name, "U": str(owner.pw_uid), "n": unit.name, "N": name, "p": prefix}
    known |= {"i": instance, "I": instance.replace("-", "/").replace("\\x2d", "-")}
    if not unit.manager.for_user:
        return known | {"E": "/etc", "S": "/var/lib", "C": "/var/cache", "t": "/run"}
    folders = {"E": f"{home}/.config", "S": f"{home}/.local/state", "C": f"{home}/.cache"}
    return known | folders | {"t": f"/run/user/{owner.pw_uid}"}


def _with_specifiers(text: str, unit: Unit) -> str:
    return re.sub(r"%(.)", lambda found: _specifiers(unit).get(found[1], found[0]), text)


def _given_by_systemd(unit: Unit) -> dict[str, str]:
    """The variables that a unit has without setting them."""
    env = dict(unit.manager.environment)
    if unit.manager.for_user or unit.value("User"):
        with suppress(InputError):
            account = account_of(unit)
            env |= {"HOME": account.pw_dir, "USER": account.pw_name, "LOGNAME": account.pw_name}
    for kind, specifier in (("Configuration", "%E"), ("State", "%S"), ("Cache", "%C"), ("Runtime", "%t")):
        if names := unit.words(f"{kind}Directory"):
            folders = (_with_specifiers(f"{specifier}/{name.partition(':')[0]}", unit) for name in names)
            env[f"{kind.upper()}_DIRECTORY"] = ":".join(folders)
    return env


def environment_of(unit: Unit) -> dict[str, str]:
    """As far as this user may read it."""
    items = (item.partition("=") for item in unit.words("Environment"))
    env = _given_by_systemd(unit) | {name: _with_specifiers(value, unit) for name, _, value in items}
    for written in unit.settings.get("EnvironmentFile", []):
        path = os.path.join(unit.manager.root, _with_specifiers(written.removeprefix("-"), unit).lstrip("/"))
        with suppress(OSError), open(path, encoding="utf-8", errors="surrogateescape") as file:
            pairs = (line.strip().partition("=") for line in file if not line.startswith(("#", ";")))
            env |= {name: " ".join(split_words(value)) for name, equals, value in pairs if equals}
    return env


def swap_arguments(unit: Unit) -> list[str] | None:
    """llama-swap's command line, if the unit runs it directly, so that a flag can be appended."""
    words = split_words(unit.value("ExecStart").removeprefix("-"))
    if not words or words[0].startswith(tuple("@:+!|")):  # these prefixes would apply to the rendering too
        return None
    if unit.value("RootDirectory") or unit.value("RootImage"):  # there may be no shell in there
        return None
    if os.path.basename(words[0]) == "env":
        words = words[next((at for at, word in enumerate(words) if at and "=" not in word), 0) :]
    if not is_llama_swap(words[0]) or words[0].endswith(".sh"):
        return None
    env, argv = environment_of(unit), []
    for word in (_with_specifiers(word, unit) for word in words):
        if re.fullmatch(r"\$\w+", word):
            argv += split_words(env.get(word[1:], ""))
        else:
            argv.append(re.sub(r"\$\{(\w+)\}|\$\$", lambda found: env.get(found[1], "") if found[1] else "$", word))
    flags = read_flags(argv)
    return argv if (flags[-1][2].stop if flags else 1) == len(argv) else None  # Go ignores flags after a plain word


def source_of(unit: Unit) -> ConfigSource | None:
    folder = _with_specifiers(unit.value("WorkingDirectory").removeprefix("-"), unit)
    if folder == "~" or (not folder and unit.manager.for_user):
        folder = account_of(unit).pw_dir
    source = source_from_arguments(swap_arguments(unit) or [], folder or "/")
    return source and original(source)
