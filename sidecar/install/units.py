"""The text of the sidecar's unit and of llama-swap's drop-in."""

import os
import shlex
from dataclasses import dataclass, field

from sidecar.core.clock import BOOT_VARIABLE
from sidecar.core.paths import APP, SYSTEM_STATE
from sidecar.install.systemd import Unit, command_line, quote

_RENDER_SECONDS = 30
_PROGRAM_FOLDERS = ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"]
_HANG_UP = command_line(["/bin/sh", "-c", "kill -HUP $MAINPID"])  # not every host has /bin/kill
# llama-swap starts with SIGHUP ignored, since one before its handler is set would end it. This waits for the handler.
_UNTIL_HANDLED = (
    'n=0; while [ $((n += 1)) -le 400 ] && grep -qs "^SigCgt:.*[02468ace]$" "/proc/$MAINPID/status"; do sleep 0.1; done'
)
BOOT_SETTING = f"Environment={BOOT_VARIABLE}=%b"

_SANDBOX = """\
# The probe inherits all of this. PrivateDevices, DeviceAllow, ProtectClock, ProtectProc, ProcSubset, PrivateUsers,
# PrivateNetwork and MemoryDenyWriteExecute would each hide the GPUs or their processes, or break NCCL.
NoNewPrivileges=yes
ProtectSystem=strict
ProtectHome=read-only
ReadWritePaths={writable}
CapabilityBoundingSet={capabilities}
ProtectControlGroups=yes
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
LockPersonality=yes
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6 AF_NETLINK
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
SystemCallArchitectures=native
SystemCallFilter=~@clock @cpu-emulation @module @mount @obsolete @raw-io @reboot @swap
SystemCallErrorNumber=EPERM
"""
# As root it still has to read llama-swap's environment and other users' files, and to end orphans when asked to.
_ROOT_CAPABILITIES = ["CAP_DAC_OVERRIDE", "CAP_KILL", "CAP_SYS_PTRACE"]


@dataclass(frozen=True)
class Site:
    """One host's user and paths."""

    for_user: bool
    sidecar: list[str]  # the words that start it
    options: list[str]  # such as --swap-config FILE
    state_dir: str
    derived: str
    user: str | None = None
    group: str | None = None
    supplementary_groups: list[str] = field(default_factory=list)
    capabilities: list[str] = field(default_factory=list)  # a process with fewer may not read llama-swap's environment

    def command(self, name: str) -> list[str]:
        return [*self.sidecar, name, *self.options]

    def render_command(self) -> list[str]:
        """It names the file, so that no setting can send it elsewhere than where llama-swap looks."""
        return [*self.command("render"), "--output", self.derived]

    def writable(self) -> list[str]:
        return [self.state_dir, os.path.dirname(self.derived)]


def state_setting(state_dir: str) -> str:
    return f"Environment={quote(f'SIDECAR_STATE_DIR={state_dir}')}"


def access_settings(groups: list[str], capabilities: list[str]) -> list[str]:
    """What lets the daemon read all that llama-swap can."""
    lists = {"SupplementaryGroups": groups, "AmbientCapabilities": capabilities}
    return [f"{key}={' '.join(words)}" for key, words in lists.items() if words]


def service_text(site: Site) -> str:
    lines = [
        "[Unit]",
        "Description=llama-swap-sidecar: fits launches to free GPU memory and watches for drift",
        "StartLimitIntervalSec=0",
        "",
        "[Service]",
        "Type=notify",
        *([f"User={site.user}"] if site.user else []),
        *([f"Group={site.group}"] if site.group else []),
        *access_settings(site.supplementary_groups, site.capabilities),
        state_setting(site.state_dir),
        BOOT_SETTING,
        *([f"StateDirectory={APP}", "StateDirectoryMode=0700"] if site.state_dir == SYSTEM_STATE else []),
        f"ExecStart={command_line(site.command('serve'))}",
        f"ExecReload={_HANG_UP}",
        "WatchdogSec=60",
        "Restart=always",
        "RestartSec=5",
        "UMask=0077",
        "LimitCORE=0",
    ]
    if site.for_user:
        lines += ["# A user unit's sandbox needs PrivateUsers, which would hide who holds a GPU's memory.", ""]
    else:
        lines += [
            "# NoNewPrivileges keeps CUDA from making /dev/nvidia-uvm itself after a boot.",
            "ExecStartPre=-+/bin/sh -c 'command -v nvidia-modprobe >/dev/null && nvidia-modprobe -u -c 0'",
            _SANDBOX.format(
                writable=_optional_paths([*site.writable(), "/tmp"]),
                capabilities=_bounding_set(site),
            ),
        ]
    return "\n".join([*lines, "[Install]", f"WantedBy={'default' if site.for_user else 'multi-user'}.target", ""])


def _bounding_set(site: Site) -> str:
    if site.capabilities and site.capabilities[0].startswith("~"):  # all but those named
        return "~"
    return " ".join([*(_ROOT_CAPABILITIES if site.user in (None, "root", "0") else []), *site.capabilities])


def _optional_paths(paths: list[str]) -> str:
    return " ".join(quote(f"-{path}") for path in dict.fromkeys(paths))


def drop_in_text(site: Site, swap: Unit, has_folder: bool) -> str:
    """llama-swap keeps its own command line. The last `-config` wins, so the derived config is only appended."""
    render = f"timeout {_RENDER_SECONDS} {shlex.join(site.render_command())}"
    derived = shlex.join(["-config", site.derived, *(["-config-dir="] if has_folder else [])])
    fall_back = 'echo "sidecar: cannot render; starting without it" >&2; exec "$@"'
    start = f'trap "" HUP; {render} && exec "$@" {derived}; {fall_back}'
    uses_derived = f'grep -qzxF {shlex.quote(site.derived)} "/proc/$MAINPID/cmdline"'
    reload = f'{render} || ! {uses_derived} || {{ echo "sidecar: cannot render; not reloaded" >&2; exit 1; }}'
    prefix = "-" * swap.value("ExecStart").startswith("-")
    lines = [
        "# Made by `sidecar install` from this unit's own ExecStart; run it again after changing that.",
        "[Service]",
        state_setting(site.state_dir),
        BOOT_SETTING,
        *([] if swap.value("SyslogIdentifier") else ["SyslogIdentifier=llama-swap"]),
        *([f"ReadWritePaths={_optional_paths(site.writable())}"] if _is_sandboxed(swap) else []),
        "# If the sidecar is missing or fails, llama-swap starts on its own config, never on a stale derived one.",
        "ExecStart=",
        f"ExecStart={prefix}{command_line(['/bin/sh', '-c', start, 'sh'])} {_own_command(swap)}",
        "# A reload that cannot render fails, and the models keep running.",
        "ExecReload=",
        f"ExecReload={command_line(['/bin/sh', '-c', f'{_UNTIL_HANDLED}; {reload}'])}",
        *(f"ExecReload={line}" for line in _own_reloads(swap)),
    ]
    return "\n".join([*lines, ""])


def has_current_copy(drop_in: str, swap: Unit) -> bool:
    """Whether the drop-in's text still has the commands that the unit itself names."""
    lines = drop_in.splitlines()
    reloads = [line.removeprefix("ExecReload=") for line in lines if line.startswith("ExecReload=")]
    starts = (line for line in lines if line.startswith("ExecStart="))
    return any(line.endswith(f" sh {_own_command(swap)}") for line in starts) and reloads[2:] == _own_reloads(swap)


def _own_reloads(swap: Unit) -> list[str]:
    return swap.settings.get("ExecReload") or [_HANG_UP]


def _own_command(swap: Unit) -> str:
    """systemd looks for a bare name in folders of its own, where the shell would look on the unit's PATH."""
    command = swap.value("ExecStart").removeprefix("-")
    name = command.partition(" ")[0]
    if "/" in name:
        return command
    folders = swap.value("ExecSearchPath").split(":") if swap.value("ExecSearchPath") else _PROGRAM_FOLDERS
    for folder in folders:
        if os.access(f"{swap.manager.root}/{folder}/{name}", os.X_OK):
            return quote(f"{folder}/{name}") + command.removeprefix(name)
    return command


def _is_sandboxed(swap: Unit) -> bool:
    return swap.is_on("ProtectSystem") or swap.is_on("ProtectHome") or bool(swap.settings.get("ReadOnlyPaths"))
