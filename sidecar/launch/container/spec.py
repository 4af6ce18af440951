"""A container as its launch asks for it, whether in flags or in a Compose service."""

import os

from msgspec import Struct

from sidecar.launch.options import whole_number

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
