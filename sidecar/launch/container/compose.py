"""`compose up` and `compose run`. The user's files are Compose's to read, and are never changed."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec import Struct, field, structs

from sidecar.core.errors import InputError
from sidecar.core.launches import Changes, EngineName, Launch
from sidecar.core.settings import ModelSettings
from sidecar.engines.registry import engine_for, engine_of_name
from sidecar.launch.container.client import Client, decode
from sidecar.launch.container.compose_file import add_guard_file, implicit_files
from sidecar.launch.container.images import Image
from sidecar.launch.container.process import ALL, ContainerProcess, ContainerSpec, GpuRequest
from sidecar.launch.container.run import read_env_file, read_shared_options, runtime_options
from sidecar.launch.container.shape import ContainerShape
from sidecar.launch.guard import GuardFiles
from sidecar.launch.options import has_option, last_value, name_set, read_options, values_of
from sidecar.launch.scripts import is_shell_string
from sidecar.launch.shape import Rewritten, block, block_flag

OWN_VALUES = name_set(
    "--ansi --env-file -f --file --parallel --profile --progress --project-directory -p --project-name"
)
_VERB_VALUES = {
    "up": name_set("--attach --exit-code-from --no-attach --pull --scale -t --timeout --wait-timeout"),
    "run": name_set("""
        --cap-add --cap-drop --entrypoint -e --env --env-from-file -l --label --name -p --publish --pull -u --user
        -v --volume -w --workdir
    """),
}
_CONFIG_REMEDY = "run its command with `config` in place of `up` or `run` to see why"
_PODMAN_REMEDY = (
    "podman-compose cannot print a project as JSON, so start the engine with `podman run`, "
    "or with docker-compose and DOCKER_HOST set to Podman's socket"
)
_NVIDIA_CAPABILITIES = name_set("gpu nvidia compute compat32 graphics utility video display")  # as Docker matches them


class Device(Struct):
    driver: str = ""
    count: int | str | None = None
    device_ids: list[str] = []
    capabilities: list[str] = field(default_factory=lambda: ["gpu"])


class Reservations(Struct):
    devices: list[Device] = []


class Resources(Struct):
    reservations: Reservations = field(default_factory=Reservations)


class Deploy(Struct):
    resources: Resources = field(default_factory=Resources)


class Volume(Struct):
    type: str = ""
    source: str = ""
    target: str = ""


class Port(Struct):
    target: int
    published: str | int = ""
    host_ip: str = ""
    protocol: str = "tcp"


class Service(Struct):
    image: str | None = None
    container_name: str | None = None
    entrypoint: list[str] | None = None
    command: list[str] | None = None
    environment: dict[str, str | None] = {}
    working_dir: str | None = None
    user: str | None = None
    volumes: list[Volume] = []
    network_mode: str | None = None
    ports: list[Port] = []
    gpus: list[Device] = []
    deploy: Deploy = field(default_factory=Deploy)
    devices: list[str | dict[str, Any]] = []
    runtime: str | None = None
    privileged: bool = False
    ipc: str | None = None
    shm_size: str | int | None = None
    security_opt: list[str] = []
    pull_policy: str | None = None


class Project(Struct):
    name: str = ""
    services: dict[str, Service] = {}


def _spec_of(project: Project, name: str) -> ContainerSpec:
    service = project.services[name]
    spec = ContainerSpec(
        image=service.image or f"{project.name}-{name}",  # the name that Compose gives to what it builds
        name=service.container_name,
        entrypoint=None if service.entrypoint is None else [_plain(word) for word in service.entrypoint],
        command=[_plain(word) for word in service.command or []],
        env={key: _plain(value) for key, value in service.environment.items() if value is not None},
        workdir=service.working_dir,
        user=service.user,
        network=service.network_mode,
        runtime=service.runtime,
        privileged=service.privileged,
        pulls=service.pull_policy == "always",
    )
    for volume in service.volumes:
        spec.add_mount(_plain(volume.target), _plain(volume.source) if volume.type == "bind" else None)
    for port in service.ports:
        if port.protocol == "tcp":
            spec.publish(port.host_ip, str(port.published), str(port.target))
    _read_gpus(spec, service)
    return spec


def _plain(text: str) -> str:
    """The output is itself a Compose file, so each dollar sign in it is doubled."""
    return text.replace("$$", "$")


def _read_gpus(spec: ContainerSpec, service: Service) -> None:
    nodes = [device if isinstance(device, str) else str(device.get("source")) for device in service.devices]
    for device in service.gpus + service.deploy.resources.reservations.devices:
        if device.driver == "cdi":
            nodes += device.device_ids
        elif device.driver == "nvidia" or (not device.driver and _NVIDIA_CAPABILITIES & set(device.capabilities)):
            count = device.count if isinstance(device.count, int) and device.count >= 0 else None
            ids = tuple(device.device_ids) or (() if count is not None else (ALL,))
            spec.requests.append(GpuRequest(count, ids))
            spec.gpu_options += ["--gpus", f'"device={",".join(ids)}"' if device.device_ids else str(count or ALL)]
    options = [("--device", node) for node in nodes if spec.add_device(node)]
    options += [("--security-opt", option) for option in service.security_opt]
    options += [("--runtime", service.runtime or ""), ("--shm-size", str(service.shm_size or ""))]
    options += [("--ipc", "host" if service.ipc == "host" else "")]
    spec.gpu_options += [word for option in options if option[1] for word in option] + runtime_options(spec)


class ComposeShape(ContainerShape):
    def __init__(self, client: Client, settings: ModelSettings, start: int) -> None:
        """`start` is the index of Compose's first own option. Its verb is `up` or `run`."""
        super().__init__(client, settings)
        words = self.inner.words
        self.own_options, verb_at = read_options(words, start, OWN_VALUES)
        self.call = words[client.verb_at : verb_at]
        self.verb, self.verb_at = words[verb_at], verb_at
        self.options, self.operand_at = read_options(words, verb_at + 1, _VERB_VALUES[self.verb])
        self.named = self._named_services()
        # `run SERVICE COMMAND...` has the engine's words on the command line, as `docker run` has.
        self.written = words[self.operand_at + 1 :] if self.verb == "run" else []
        self.project = self._project({})
        self.service = self._choose_service()
        self.spec = self._spec(self.project)
        command = self.spec.command
        self.takes_service_flags = bool(command) and not self.written and not is_shell_string(command)

    def read(self, process: ContainerProcess) -> Launch:
        launch = super().read(process)
        launch.launcher = "compose"
        if launch.container:
            project = self.project.name if self.project else last_value(self.own_options, "-p", "--project-name")
            launch.container.compose = ["--project-name", project] if project else []
            launch.container.service = self.service
        launch.takes_env &= self.verb == "run"
        if launch.engine == "unknown":
            launch.engine = engine_of_name(self.service or "")
        if not self.project and launch.gpus != []:
            launch.remedy = _PODMAN_REMEDY if self.client.is_podman else _CONFIG_REMEDY
        if self.spec.problem or self.written or not engine_for(launch.engine).value_flag or launch.gpus == []:
            return launch
        if not (launch.args.problem or launch.args.multi_host):
            self._open_by_variable(launch, process)
        return launch

    def rewrite(self, launch: Launch, changes: Changes, guard: GuardFiles | None) -> Rewritten:
        env, words = {}, self.inner.words
        if changes.utilization is not None and not self.written:
            if not (variable := self._value_variable(launch.engine, None)):
                raise InputError(f"the service {self.service} no longer takes its value from a variable")
            env[variable] = str(changes.utilization)
            changes = structs.replace(changes, utilization=None)
        if self.verb == "run":
            words = self.with_run_options(launch, changes, guard)
        elif changes.loads_guard and guard:
            options = add_guard_file(launch, changes, guard, self._own_files(), partial(self._as_json, env))
            words = [*words[: self.verb_at], *options, *words[self.verb_at :]]
        return self.deliver(words, env)

    def _own_files(self) -> Iterator[list[str]]:
        """The files to name, where the command names none: any `-f` stops Compose from looking for them."""
        if self._files():
            return iter([[]])
        lines = os.fsdecode(self._config({}, "--environment") or b"").splitlines()  # this includes `.env`
        start = os.path.join(self.inner.cwd, last_value(self.own_options, "--project-directory") or "")
        return implicit_files(self.inner.env | dict(line.partition("=")[::2] for line in lines), start)

    def _open_by_variable(self, launch: Launch, process: ContainerProcess) -> None:
        if self.verb == "up" and has_option(self.options, "--no-recreate"):
            launch.obstacle = None
            block(launch, "with --no-recreate an old container keeps its old value", "remove --no-recreate")
        elif not (problem := self._problem_with_variable(launch, process.image)):
            if not launch.takes_value:
                launch.takes_value, launch.obstacle, launch.remedy = True, None, None
            launch.guard_only = False
        elif process.inner:
            launch.obstacle = None
            block_flag(launch, self.settings, *problem)
        elif not (launch.guard_only and launch.takes_value):  # a hidden engine, of which there is no report yet
            launch.takes_value, launch.guard_only = False, launch.takes_guard
            launch.obstacle, launch.remedy = problem

    def _problem_with_variable(self, launch: Launch, image: Image | None) -> tuple[str, str] | None:
        """Why no variable can carry a value to the engine, and the remedy."""
        if not self._value_variable(launch.engine, image):
            edit = f"{engine_for(launch.engine).value_flag}=${{GPU_FRACTION:-{launch.args.utilization or 0.9}}}"
            return "its service takes no value from a variable", f"write {edit} in the command of {self.service}"
        if launch.args.utilization is None or launch.report:
            return "the value that it uses by itself is not known", "give its variable a default"
        if not self.inner.takes_env:
            return "sudo drops the variable from which Compose takes the value", "put `env` after `sudo`"
        return None

    def _value_variable(self, engine: EngineName, image: Image | None) -> str | None:
        """A variable that stands where the value does, and that Compose is seen to carry to the engine."""
        written = os.fsdecode(self._config({}, "--no-interpolate") or b"")
        marks = [(engine_for(engine).value_flag or "")[:9].replace("-", "[-_]") + r"[\w-]*", "memory[-_]utilization"]
        marks += [re.escape(name) for name in (self.settings.value_env, self.settings.value_flag) if name]
        found = re.findall(rf"""(?:{"|".join(marks)})[\s"'=:,\\-]*(?<!\$)\$\{{?([A-Za-z_]\w*)""", written)
        names = dict.fromkeys([*found, *filter(None, [self.settings.value_env])])
        if not names:
            return None
        # The text has every service's variables. One trial gives each a value of its own.
        trial = {name: f"0.123{number:04}1" for number, name in enumerate(names)}
        arrived = self.process(image, self._spec(self._project(trial))).launch().args.utilization
        return next((name for name, value in trial.items() if float(value) == arrived), None)

    def _named_services(self) -> list[str]:
        words, at = self.inner.words, self.operand_at
        if self.verb == "run":
            return words[at : at + 1]
        named = []
        while at < len(words):  # `up` takes options between its services too
            named.append(words[at])
            more, at = read_options(words, at + 1, _VERB_VALUES["up"])
            self.options += more
        return named

    def _config(self, extra: Mapping[str, str], *options: str, before: Sequence[str] = ()) -> bytes | None:
        if not all(os.path.isfile(os.path.join(self.inner.cwd, path)) for path in self._files()):
            return None  # a pipe or a remote project is for the launch alone to read
        return self.client.ask_as_written([*self.call, *before, "config", *options, *self.named], extra)

    def _files(self) -> list[str]:
        return values_of(self.own_options, "-f", "--file")

    def _as_json(self, extra: Mapping[str, str], before: Sequence[str] = ()) -> bytes | None:
        return self._config(extra, "--format", "json", before=before)

    def _project(self, extra: Mapping[str, str]) -> Project | None:
        return decode(self._as_json(extra), Project)

    def _choose_service(self) -> str | None:
        """The only one that is started, or the only engine among them."""
        names = self.named or list(self.project.services if self.project else ())
        if len(names) > 1 and (project := self.project):
            specs = {name: _spec_of(project, name) for name in names if name in project.services}
            engines = {
                name: ContainerProcess(spec, None, ModelSettings(), same_files=False) for name, spec in specs.items()
            }
            names = [name for name, process in engines.items() if process.launch().engine not in ("unknown", "other")]
        return names[0] if len(names) == 1 else None

    def _spec(self, project: Project | None) -> ContainerSpec:
        if not project:
            return ContainerSpec(problem="`compose config` could not read its files")
        if not self.service or self.service not in project.services:
            return ContainerSpec(problem="it does not start exactly one engine's service")
        spec = _spec_of(project, self.service)
        spec.command += self.inner.command.service_flags
        spec.pulls |= last_value(self.options, "--pull") == "always"
        if self.verb == "run":
            self._apply_run_options(spec)
        return spec

    def _apply_run_options(self, spec: ContainerSpec) -> None:
        inner = self.inner
        spec.name = None  # `container_name` is for `up`
        if not has_option(self.options, "-P", "--service-ports"):
            spec.published = {}
        if (entrypoint := last_value(self.options, "--entrypoint")) is not None:
            try:
                spec.entrypoint, spec.command = shlex.split(entrypoint), []
            except ValueError:
                spec.problem = "its --entrypoint has an open quote"
        spec.command = self.written or spec.command
        for path in values_of(self.options, "--env-from-file"):
            read_env_file(spec, os.path.join(inner.cwd, path), inner.env)
        read_shared_options(spec, self.options, inner.env, inner.cwd)
