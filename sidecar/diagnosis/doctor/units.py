"""Checks that what `sidecar install` copied from llama-swap's unit is still what that unit says."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sidecar.diagnosis.doctor.setup import Check, Setup
from sidecar.install.discovery import supplementary_groups_of
from sidecar.install.systemd import SERVICE, Manager, Unit, managers
from sidecar.install.units import BOOT_SETTING, access_settings, has_current_copy, state_setting

_INSTALL = "Run `sidecar install` again. If it restarts llama-swap, that stops the loaded models."


def _text(path: str) -> str:
    with suppress(OSError):
        return Path(path).read_text(encoding="utf-8", errors="surrogateescape")
    return ""


def installed_managers(setup: Setup) -> list[Manager]:
    """Those that have the sidecar's unit for this state folder."""
    setting = state_setting(setup.state_dir)
    return [each for each in managers("/", None) if setting in _text(each.service_path()).splitlines()]


def check_units(setup: Setup) -> Iterator[Check]:
    for manager in installed_managers(setup):
        for name, path in manager.drop_ins().items():
            if unit := manager.read(name):
                yield _compare(unit, _text(path), _text(manager.service_path()))


def _compare(unit: Unit, drop_in: str, service: str) -> Check:
    if not has_current_copy(drop_in, unit):
        text = f"{unit.name} has a new ExecStart= or ExecReload=, but the sidecar's drop-in still runs the old one."
        return Check("units", "failed", text, _INSTALL)
    if BOOT_SETTING not in service or BOOT_SETTING not in drop_in:
        return Check("units", "note", "The units are those of an earlier release.", _INSTALL)
    groups = [each.gr_name for each in supplementary_groups_of(unit)]
    needed = [] if unit.manager.for_user else access_settings(groups, unit.words("AmbientCapabilities"))
    if lacking := [line for line in needed if line not in service.splitlines()]:
        return Check("units", "failed", f"{unit.name} has {' and '.join(lacking)}, which {SERVICE} lacks.", _INSTALL)
    return Check("units", "ok", f"The drop-in matches {unit.name}.")
