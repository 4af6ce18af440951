"""What `sidecar install`, `uninstall`, `off` and `on` do on this host."""

import os
import pwd
import shlex
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from sidecar.core import paths
from sidecar.core.errors import InputError
from sidecar.core.invocation import is_llama_swap
from sidecar.core.paths import SYSTEM_STATE, user_name, write_if_changed
from sidecar.host.process_table import command_line
from sidecar.install.derived import DERIVED_NAME
from sidecar.install.discovery import (
    account_of,
    account_without_unit,
    environment_of,
    find_unit,
    group_of,
    is_newer_than_process,
    other_runner,
    source_of,
    supplementary_groups_of,
)
from sidecar.install.systemd import SERVICE, Manager, Unit, run_systemctl
from sidecar.install.units import Site, drop_in_text, service_text
from sidecar.state.signals import set_enabled
from sidecar.survey.swap_lookup import RunningSwap, running_swap
from sidecar.survey.workspace import Workspace
from sidecar.swap.config import load_config
from sidecar.swap.source import ConfigSource, read_flags, source_from_arguments

_RENDER_SECONDS = 120
_START_SECONDS = 60  # the drop-in gives up rendering well before
_RESTARTS = "this stops the loaded models"


class StepError(Exception):
    """A step failed, so the later ones were not taken."""


@dataclass(frozen=True)
class Step:
    summary: str
    run: Callable[[], object]
    detail: str = ""


@dataclass
class Procedure:
    steps: list[Step] = field(default_factory=list)
    closing: list[str] = field(default_factory=list)  # what the user should know or do afterwards
    needs_root: bool = False

    def write(self, path: str, text: str) -> bool:
        """False, and no step, if the file holds the text already."""
        content = text.encode(errors="surrogateescape")
        with suppress(OSError), open(path, "rb") as file:
            if file.read() == content:
                return False

        def run() -> None:
            os.makedirs(os.path.dirname(path), mode=0o755, exist_ok=True)
            # llama-swap's ExecStart is copied into the drop-in, but `systemctl show` tells anyone that already.
            write_if_changed(path, content, 0o644)

        self.steps.append(Step(f"Write {path}", run, text))
        return True

    def remove(self, path: str) -> None:
        def run() -> None:
            os.unlink(path)
            if path.endswith(".conf") and not os.listdir(os.path.dirname(path)):
                os.rmdir(os.path.dirname(path))

        self.steps.append(Step(f"Remove {path}", run))

    def systemctl(self, manager: Manager, *arguments: str, effect: str = "") -> None:
        """Where systemd is not running, as below a staging root, the command is only named."""
        command = manager.command(*arguments)

        def run() -> None:
            began = time.time()
            if problem := run_systemctl(command):
                said = manager.log_since(arguments[-1], began).strip()
                raise StepError(f"{problem}\n{arguments[-1]} said:\n{said}" if said else problem)

        if manager.is_running():
            self.steps.append(Step(f"Run {shlex.join(command)}{effect and f' ({effect})'}", run))
        else:
            self.closing.append(f"Once systemd runs there: {shlex.join(command)}")


def plan_install(workspace: Workspace, managers: list[Manager], unit_name: str | None, *, is_named: bool) -> Procedure:
    """`is_named` says that the user named llama-swap's config, and it was not merely found."""
    has_systemd = managers[0].root != "/" or managers[0].is_running()
    unit = find_unit(managers, unit_name, workspace.source) if has_systemd else None
    source = _source(workspace, unit, is_named)
    manager = unit.manager if unit else managers[0]
    swap = running_swap(source)
    account, group = (account_of(unit), group_of(unit)) if unit else (account_without_unit(swap), None)
    if not unit and (user := other_runner(source, account.pw_uid)):
        raise InputError(f"llama-swap runs as {user}; run this as that user")
    _check_installation(account)
    if account.pw_uid == os.geteuid() and (manager.for_user or not has_systemd):
        site = _site(workspace, source, None, None)
    else:
        site = _site(workspace, source, account.pw_name, group.gr_name if group else None)
    if unit and not manager.for_user:
        groups = [each.gr_name for each in supplementary_groups_of(unit)]
        site = replace(site, supplementary_groups=groups, capabilities=unit.words("AmbientCapabilities"))
    env = environment_of(unit) if unit else {}
    procedure = Procedure(needs_root=has_systemd and manager.root == "/" and not manager.for_user)
    if os.geteuid() == 0 or not procedure.needs_root:  # else this user may not be able to read it
        load_config(source, env | ((swap and swap.env) or {}))  # a broken one is reported before anything changes
    if manager.root == "/" or os.environ.get("SIDECAR_STATE_DIR"):  # else the state would land outside the root
        summary = f"Render {site.derived} from {source}, which is not changed"
        procedure.steps.append(
            Step(summary, partial(_render, site, env, account, group.gr_gid if group else account.pw_gid))
        )
    if has_systemd:
        _add_units(procedure, manager, site, unit, source)
    if not unit:
        procedure.closing += _manual_steps(site, swap, account.pw_name, has_systemd)
    return procedure


def _check_installation(account: pwd.struct_passwd) -> None:
    """Rendering would refuse it too, but only after the questions, and with advice about file modes."""
    if (owner := os.stat(sys.prefix).st_uid) not in (0, account.pw_uid):
        raise InputError(
            f"llama-swap runs as {account.pw_name}, and must not run code that {user_name(owner)} can change. "
            "Install the sidecar as root, from its clone:\n"
            "  sudo python3 -m venv /opt/sidecar\n"
            "  sudo /opt/sidecar/bin/pip install .\n"
            "  sudo /opt/sidecar/bin/sidecar install"
        )


def _manual_steps(site: Site, swap: RunningSwap | None, user: str, has_systemd: bool) -> list[str]:
    reason = "No unit starts llama-swap directly" if has_systemd else "systemd is not running here"
    folder = f" in {swap.cwd}" if swap and swap.cwd else ""
    lines = [f"{reason}. Stop llama-swap, and start it as {user}{folder}:", f"  {_start_command(swap, site.derived)}"]
    if has_systemd:
        return lines
    state = f"SIDECAR_STATE_DIR={shlex.quote(site.state_dir)} " if os.environ.get("SIDECAR_STATE_DIR") else ""
    return [
        *lines,
        f"As {user}, run `sidecar render` after each edit of the config; or keep this running, which also learns:",
        f"  {state}{shlex.join(site.command('serve'))}",
    ]


def _source(workspace: Workspace, unit: Unit | None, is_named: bool) -> ConfigSource:
    in_unit = source_of(unit) if unit else None
    if in_unit and is_named and not os.path.exists(in_unit.file or in_unit.folder or ""):
        in_unit = None  # its path may come from a variable that only systemd knows
    if unit and in_unit and is_named and (named := workspace.source) and named.resolved() != in_unit.resolved():
        raise InputError(f"{unit.name} loads {in_unit}, not {named}; name that config, or another unit with --unit")
    return in_unit or workspace.required_source()


def _site(workspace: Workspace, source: ConfigSource, user: str | None, group: str | None) -> Site:
    """With no `user`, everything is this user's own."""
    state = SYSTEM_STATE if user and not os.environ.get("SIDECAR_STATE_DIR") else workspace.state_dir
    options = ["--config", workspace.settings_path] if workspace.settings_path else []
    options += ["--swap-config", source.argument()]
    derived = workspace.settings.derived_config or os.path.join(state, DERIVED_NAME)
    return Site(user is None, _sidecar_command(), options, state, derived, user, group)


def _sidecar_command() -> list[str]:
    for script in (os.path.abspath(sys.argv[0]), os.path.join(sysconfig.get_path("scripts"), "sidecar")):
        if os.path.basename(script) == "sidecar" and os.path.isfile(script):
            return [script]
    return [sys.executable, "-I", "-m", "sidecar"]


def _render(site: Site, env: dict[str, str], account: pwd.struct_passwd, group: int) -> None:
    """As the units will, so that what would fail there fails here, before llama-swap is touched."""
    is_other = account.pw_uid != os.geteuid()
    if not os.path.isdir(site.state_dir):
        os.makedirs(site.state_dir, mode=0o700)
        if is_other:
            os.chown(site.state_dir, account.pw_uid, group)
    try:
        done = subprocess.run(
            site.render_command(),
            env={"PATH": os.defpath, **env, "SIDECAR_STATE_DIR": site.state_dir},
            cwd="/",
            user=account.pw_uid if is_other else None,
            group=group if is_other else None,
            extra_groups=[*os.getgrouplist(account.pw_name, group), *site.supplementary_groups] if is_other else None,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_RENDER_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise StepError(f"rendering took more than {_RENDER_SECONDS} s") from None
    except OSError as error:
        hint = "install the sidecar where that user can run it, such as in /opt"
        raise StepError(f"{account.pw_name} cannot run {site.sidecar[0]}: {error.strerror}; {hint}") from None
    if done.returncode:
        raise StepError(f"as {account.pw_name}: {done.stderr.strip().removeprefix('sidecar: ')}")


def _add_units(procedure: Procedure, manager: Manager, site: Site, unit: Unit | None, source: ConfigSource) -> None:
    procedure.write(manager.service_path(), service_text(site))
    is_new = unit and procedure.write(manager.drop_in_path(unit.name), drop_in_text(site, unit, bool(source.folder)))
    procedure.systemctl(manager, "daemon-reload")
    procedure.systemctl(manager, "enable", SERVICE)
    procedure.systemctl(manager, "restart", SERVICE)
    pid = manager.main_pid(unit.name) if unit else None
    if unit and (is_new or (pid and not _runs_as_installed(pid, unit, site))):
        procedure.systemctl(manager, "try-restart", unit.name, effect=_RESTARTS)
        if pid:
            summary = f"Check that {unit.name} runs on {site.derived}"
            procedure.steps.append(Step(summary, partial(_check_start, unit, site, time.time())))
    elif pid and unit:
        procedure.closing.append(f"{unit.name} runs on the derived config already, and was not restarted.")
    if unit and not pid and manager.root == "/":
        procedure.closing.append(f"llama-swap is not running: {shlex.join(manager.command('start', unit.name))}")
    if manager.for_user:
        procedure.closing.append("User units start at boot only after `loginctl enable-linger`.")


def _loaded_file(pid: int) -> str | None:
    """None until the process has become llama-swap."""
    argv = command_line(pid)
    starts = [at for at, word in enumerate(argv[:2]) if is_llama_swap(word)]  # a script follows its interpreter
    source = source_from_arguments(argv[starts[0] :], "/") if starts else None
    return (source.file or "") if source else None


def _runs_as_installed(pid: int, unit: Unit, site: Site) -> bool:
    """An earlier install may have stopped halfway, or a start may have fallen back to the user's config."""
    return _loaded_file(pid) == site.derived and not is_newer_than_process(unit.manager.drop_in_path(unit.name), pid)


def _check_start(unit: Unit, site: Site, since: float) -> None:
    deadline, loaded = time.monotonic() + _START_SECONDS, None
    while loaded is None and time.monotonic() < deadline and (pid := unit.manager.main_pid(unit.name)):
        time.sleep(0.2)
        loaded = _loaded_file(pid)
    if loaded != site.derived:
        problem = "did not start" if loaded is None else "started on its own config, so nothing is corrected"
        raise StepError(f"{unit.name} {problem}. It said:\n{unit.manager.log_since(unit.name, since).strip()}")


def _start_command(swap: RunningSwap | None, derived: str) -> str:
    """The running llama-swap's command line, on the derived config."""
    argv = (command_line(swap.pid) if swap else None) or ["llama-swap", "-watch-config"]
    kept = [word for name, _, words in read_flags(argv) if name not in ("config", "config-dir") for word in argv[words]]
    return shlex.join([argv[0], "-config", derived, *kept])


def plan_uninstall(managers: list[Manager]) -> Procedure:
    procedure = Procedure()
    for manager in managers:
        drop_ins, has_service = manager.drop_ins(), os.path.exists(manager.service_path())
        if not drop_ins and not has_service:
            continue
        procedure.needs_root |= manager.root == "/" and not manager.for_user
        if has_service:
            procedure.systemctl(manager, "disable", "--now", SERVICE)
            procedure.remove(manager.service_path())
        for path in drop_ins.values():
            procedure.remove(path)
        procedure.systemctl(manager, "daemon-reload")
        for name in drop_ins:
            if manager.read(name):
                procedure.systemctl(manager, "try-restart", name, effect=_RESTARTS)
    procedure.closing.append(
        "The state folder is kept, with the launch history." if procedure.steps else "No unit is installed."
    )
    procedure.closing.append("If you start llama-swap on the derived config yourself, give it your own config again.")
    return procedure


def switch(enabled: bool) -> bool:
    """Turns the wrapper on or off in each state folder in use. False if the system service's cannot be written."""
    own = paths.state_dir()
    set_enabled(own, enabled)
    if os.environ.get("SIDECAR_STATE_DIR") or own == paths.SYSTEM_STATE or not os.path.isdir(paths.SYSTEM_STATE):
        return True
    if not os.access(paths.SYSTEM_STATE, os.W_OK):
        return not os.path.exists(Manager("/", for_user=False).service_path())
    set_enabled(paths.SYSTEM_STATE, enabled)
    return True
