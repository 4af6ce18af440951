"""The text of the sidecar's unit and of llama-swap's drop-in."""

import os
import shlex
from dataclasses import dataclass

from sidecar.core.paths import APP, SYSTEM_STATE
from sidecar.install.systemd import Unit, command_line, quote

_RENDER_SECONDS = 30
_PROGRAM_FOLDERS = ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"]
_HANG_UP = command_line(["/bin/sh", "-c", "kill -HUP $MAINPID"])  # not every host has /bin/kill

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
_ROOT_CAPABILITIES = "CAP_DAC_OVERRIDE CAP_KILL CAP_SYS_PTRACE"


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

    def command(self, name: str) -> list[str]:
        return [*self.sidecar, name, *self.options]

    def render_command(self) -> list[str]:
        """It names the file, so that no setting can send it elsewhere than where llama-swap looks."""
        return [*self.command("render"), "--output", self.derived]

    def writable(self) -> list[str]:
        return list(dict.fromkeys((self.state_dir, os.path.dirname(self.derived))))

    def state_setting(self) -> str:
        return f"Environment={quote(f'SIDECAR_STATE_DIR={self.state_dir}')}"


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
        site.state_setting(),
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
                capabilities=_ROOT_CAPABILITIES if site.user in (None, "root", "0") else "",
            ),
        ]
    return "\n".join([*lines, "[Install]", f"WantedBy={'default' if site.for_user else 'multi-user'}.target", ""])


def _optional_paths(paths: list[str]) -> str:
    return " ".join(quote(f"-{path}") for path in dict.fromkeys(paths))


def drop_in_text(site: Site, swap: Unit, has_folder: bool) -> str:
    """llama-swap keeps its own command line. The last `-config` wins, so the derived config is only appended."""
    render = f"timeout {_RENDER_SECONDS} {shlex.join(site.render_command())}"
    derived = shlex.join(["-config", site.derived, *(["-config-dir="] if has_folder else [])])
    start = f'{render} && exec "$@" {derived}; echo "sidecar: cannot render; starting without it" >&2; exec "$@"'
    uses_derived = f'grep -qzxF {shlex.quote(site.derived)} "/proc/$MAINPID/cmdline"'
    reload = f'{render} || ! {uses_derived} || {{ echo "sidecar: cannot render; not reloaded" >&2; exit 1; }}'
    original = swap.value("ExecStart")
    prefix = "-" * original.startswith("-")
    command = _with_full_path(original.removeprefix(prefix), swap)
    lines = [
        "# Made by `sidecar install` from this unit's own ExecStart; run it again after changing that.",
        "[Service]",
        site.state_setting(),
        *([] if swap.value("SyslogIdentifier") else ["SyslogIdentifier=llama-swap"]),
        *([f"ReadWritePaths={_optional_paths(site.writable())}"] if _is_sandboxed(swap) else []),
        "# If the sidecar is missing or fails, llama-swap starts on its own config, never on a stale derived one.",
        "ExecStart=",
        f"ExecStart={prefix}{command_line(['/bin/sh', '-c', start, 'sh'])} {command}",
        "# A reload that cannot render fails, and the models keep running.",
        "ExecReload=",
        f"ExecReload={command_line(['/bin/sh', '-c', reload])}",
        *(f"ExecReload={line}" for line in swap.settings.get("ExecReload") or [_HANG_UP]),
    ]
    return "\n".join([*lines, ""])


def _with_full_path(command: str, swap: Unit) -> str:
    """systemd looks for a bare name in folders of its own, where the shell would look on the unit's PATH."""
    name = command.split()[0]
    folders = swap.value("ExecSearchPath").split(":") if swap.value("ExecSearchPath") else _PROGRAM_FOLDERS
    for folder in [] if "/" in name else folders:
        if os.access(f"{swap.manager.root}/{folder}/{name}", os.X_OK):
            return quote(f"{folder}/{name}") + command.removeprefix(name)
    return command


def _is_sandboxed(swap: Unit) -> bool:
    return swap.is_on("ProtectSystem") or swap.is_on("ProtectHome") or bool(swap.settings.get("ReadOnlyPaths"))
