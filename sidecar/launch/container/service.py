"""A service in the output of `compose config`, where files are merged and variables filled in."""

from typing import Any

from msgspec import Struct, field

from sidecar.launch.container.run_flags import runtime_options
from sidecar.launch.container.spec import ALL, ContainerSpec, GpuRequest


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


def spec_of(project: Project, name: str) -> ContainerSpec:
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
        elif device.driver == "nvidia" or (not device.driver and "gpu" in device.capabilities):
            count = device.count if isinstance(device.count, int) and device.count >= 0 else None
            ids = tuple(device.device_ids) or (() if count is not None else (ALL,))
            spec.requests.append(GpuRequest(count, ids))
            spec.gpu_options += ["--gpus", f'"device={",".join(ids)}"' if device.device_ids else str(count or ALL)]
    options = [("--device", node) for node in nodes if spec.add_device(node)]
    options += [("--security-opt", option) for option in service.security_opt]
    options += [("--runtime", service.runtime or ""), ("--shm-size", str(service.shm_size or ""))]
    options += [("--ipc", "host" if service.ipc == "host" else "")]
    spec.gpu_options += [word for option in options if option[1] for word in option] + runtime_options(spec)
