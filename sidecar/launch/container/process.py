"""A container as its launch asks for it, in flags or in a Compose service, and the engine inside it."""

import os
from collections.abc import Sequence

from msgspec import Struct

from sidecar.core.guard import GuardReport
from sidecar.core.launches import Command, EngineName, Launch
from sidecar.core.settings import ModelSettings
from sidecar.engines.interpreters import is_python
from sidecar.engines.registry import (
    ENGINES,
    engine_for,
    engine_of_name,
    find_engine,
    image_entrypoint,
    is_engine_program,
)
from sidecar.launch.container.images import Image
from sidecar.launch.devices import rule_out_gpus, stays_on_cpu
from sidecar.launch.guard import ScriptText
from sidecar.launch.native import IGNORED_PYTHONPATH, python_has_option
from sidecar.launch.options import whole_number
from sidecar.launch.prefixes import InnerCommand, strip_prefixes
from sidecar.launch.programs import SHELLS, read_small_file
from sidecar.launch.scripts import (
    SCRIPT_ENDINGS,
    flag_value,
    is_shell_string,
    open_by_settings,
    open_to_guard,
    read_hints,
    with_flag_value,
)
from sidecar.launch.shape import block, block_flag, block_guard, open_to_changes

ALL = "all"


class Mount(Struct, frozen=True):
    target: str
    source: str | None  # None for a named volume or a tmpfs


class GpuRequest(Struct, frozen=True):
    count: int | None = None
    ids: tuple[str, ...] = ()  # indexes, UUIDs or "all"


class ContainerSpec(Struct, kw_only=True):
    image: str | None = None
    name: str | None = None
    entrypoint: list[str] | None = None  # None: the image's
    command: list[str] = []
    env: dict[str, str] = {}
    workdir: str | None = None
    user: str | None = None
    mounts: list[Mount] = []
    network: str | None = None
    published: dict[int, tuple[str, int]] = {}  # by inner port: the host's address and port
    requests: list[GpuRequest] = []
    device_nodes: bool = False  # it is handed /dev/nvidiaN, where N is no NVML index
    runtime: str | None = None
    privileged: bool = False
    mapped_users: bool = False  # its users are not the host's, so it may be barred from the sidecar's files
    pulls: bool = False  # the image may be replaced as it starts
    gpu_options: list[str] = []
    problem: str | None = None  # why it could not be read

    def host_path(self, path: str, workdir: str) -> str | None:
        """Where a path of the container lies on the host, if it is under a bind mount."""
        path = os.path.normpath(os.path.join(workdir, path))
        holding = [mount for mount in self.mounts if (path + "/").startswith(mount.target.rstrip("/") + "/")]
        mount = max(holding, key=lambda each: len(each.target), default=None)
        if not mount or not mount.source:
            return None
        return os.path.normpath(os.path.join(mount.source, os.path.relpath(path, mount.target)))

    def add_mount(self, target: str, source: str | None) -> None:
        if target.startswith("/"):
            self.mounts.append(Mount(os.path.normpath(target), source))

    def add_device(self, device: str) -> bool:
        """Takes note of a `--device`, and tells whether it has to do with NVIDIA's cards."""
        kind, equals, name = device.partition("=")
        if equals and kind == "nvidia.com/gpu":
            self.requests.append(GpuRequest(ids=(name,)))
        elif device.startswith("/dev/nvidia"):
            self.device_nodes |= device.removeprefix("/dev/nvidia")[:1].isdigit()
        else:
            return False
        return True

    def publish(self, address: str, outer: str, inner: str) -> None:
        """`outer` and `inner` are ports, or ranges of the same length."""
        outer_ports, inner_ports = _ports(outer), _ports(inner)
        if len(outer_ports) == len(inner_ports):
            self.published |= {port: (address, on_host) for port, on_host in zip(inner_ports, outer_ports, strict=True)}


def _ports(text: str) -> range:
    first, _, last = text.partition("-")
    low, high = whole_number(first), whole_number(last or first)
    return range(low, high + 1) if low and high and high < 65536 else range(0)


class ContainerProcess:
    """A container's process. With no image to ask, only the engines' own images have a known entrypoint."""

    def __init__(self, spec: ContainerSpec, image: Image | None, settings: ModelSettings, *, same_files: bool) -> None:
        self.spec, self.image, self.settings, self.same_files = spec, image, settings, same_files
        self.env = (image.variables() if image else {}) | spec.env
        self.workdir = spec.workdir or (image and image.config.working_dir) or "/"
        self.command = spec.command or (image and spec.entrypoint is None and image.config.cmd) or []
        self.entrypoint = self._entrypoint()
        self.by_settings = bool(settings.value_env or settings.value_flag) and not self._written_engine()
        self.inner = None if self.by_settings else self._engine_command(self.entrypoint + self.command)
        # An entrypoint such as NVIDIA's sets things up, then runs the command.
        if not self.inner and not self.by_settings and not is_shell_string(self.entrypoint):
            self.inner = self._engine_command(self.command)

    def launch(self, report: GuardReport | None = None) -> Launch:
        launch = self._direct(self.inner) if self.inner else self._hidden(report)
        rule_out_gpus(launch, self.settings, stays_on_cpu(launch, self.command))
        return launch

    def host_path(self, path: str) -> str | None:
        return self.spec.host_path(path, self.workdir) if self.same_files else None

    def python(self) -> str:
        """The interpreter that has the engine."""
        program = self.inner.tail[0] if self.inner else ""
        return program if is_python(program) else os.path.join(os.path.dirname(program), "python3")

    def with_value(self, engine: EngineName, value: float) -> list[str]:
        """The command as written, with the new fraction. `value_env` is the caller's to set."""
        command = self.spec.command
        if self.by_settings:
            flag = None if self.settings.value_env else self.settings.value_flag
            return with_flag_value(command, flag, str(value)) if flag else command
        start = self.arguments_at()
        return command[:start] + engine_for(engine).with_value(command[start:], value)

    def arguments_at(self) -> int:
        """Where the engine's own arguments begin in the command as written."""
        inner = self._written_engine()
        return max(0, len(self.spec.command) - len(_arguments(inner))) if inner else 0

    def _entrypoint(self) -> list[str]:
        if self.spec.entrypoint is not None:
            return self.spec.entrypoint
        if self.image:
            return self.image.config.entrypoint or []
        return [] if self._runs_a_program() else image_entrypoint(self.spec.image or "")

    def _runs_a_program(self) -> bool:
        first = os.path.basename(next(iter(self.command), ""))
        is_known = first in SHELLS or first in ("env", "uv") or is_python(first) or is_engine_program(first)
        return is_known or first.endswith(SCRIPT_ENDINGS)

    def _written_engine(self) -> InnerCommand | None:
        command = self.spec.command
        return self._engine_command((self.spec.entrypoint or []) + command) or self._engine_command(command)

    def _engine_command(self, words: list[str]) -> InnerCommand | None:
        inner = strip_prefixes(Command(argv=words, env=self.env, cwd=self.workdir), self._read_file)
        return inner if find_engine(inner.tail) and inner.words == words else None

    def _read_file(self, path: str) -> bytes | None:
        on_host = self.host_path(path)
        return read_small_file(on_host) if on_host else None

    def _direct(self, inner: InnerCommand) -> Launch:
        engine = (find_engine(inner.tail) or ("unknown", 0))[0]
        args = engine_for(engine).read_arguments(
            _arguments(inner), lambda path: self._read_file(os.path.join(inner.cwd, path))
        )
        launch = Launch(engine=engine, launcher="container", args=args, env=inner.env)
        open_to_changes(launch)
        if inner.cleared or inner.shadowed & {"PYTHONPATH", "VLLM_PLUGINS"}:
            block_guard(launch, "the container's command resets the guard's variables", "set its variables with -e")
        launch.takes_env &= not inner.cleared and inner.shadowed <= inner.env.keys()  # nothing is unset
        if python_has_option(inner.tail, "-I", "-E"):
            block_guard(launch, *IGNORED_PYTHONPATH)
        self._keep_default_command(launch)
        return launch

    def _hidden(self, report: GuardReport | None) -> Launch:
        words = self.entrypoint + self.command
        named = engine_of_name(self.spec.image or "")
        if named == "unknown":
            named = next(
                (each.name for each in ENGINES if each.value_flag and flag_value(words, [each.value_flag])), named
            )
        engine, args = read_hints(words, self.env, self.settings, named)
        launch = Launch(engine=engine, launcher="container", args=args, env=self.env)
        if self.by_settings or is_shell_string(words) or self._runs_a_program() or engine == "unknown":
            remedy = "make the engine the container's command, or set the model's `value_env` or `value_flag`"
            open_by_settings(launch, self.settings, words, remedy)
            if not self.settings.value_env:
                self._keep_default_command(launch)
            self._open_to_guard(launch, report)
            return launch
        # The command holds the engine's arguments, for an entrypoint that is taken to pass them on.
        launch.args = engine_for(engine).read_arguments(self.command, self._read_file)
        open_to_changes(launch)
        block_guard(launch, "an unknown entrypoint starts the engine", "start the engine with --entrypoint")
        launch.takes_env = False
        if (flag := engine_for(engine).value_flag) and not flag_value(self.spec.command, [flag]):
            block(launch, "it is not known whether the entrypoint passes flags on", f"add {flag} to the command")
            self._open_to_guard(launch, report)
        return launch

    def _open_to_guard(self, launch: Launch, report: GuardReport | None) -> None:
        script = ScriptText([self.spec.image or "", *self.entrypoint, *self.command])
        if engine_for(launch.engine).has_guard and not script.obstacle():
            open_to_guard(launch, self.settings, script, report)

    def _keep_default_command(self, launch: Launch) -> None:
        by_default = not self.spec.command and self.spec.entrypoint is None and (self.command or not self.image)
        if launch.takes_value and by_default:
            obstacle = "a new flag would replace the image's own command"
            block_flag(launch, self.settings, obstacle, "write that command after the image")


def _arguments(inner: InnerCommand) -> Sequence[str]:
    found = find_engine(inner.tail)
    return inner.tail[found[1] :] if found else []
