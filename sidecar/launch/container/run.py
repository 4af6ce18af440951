"""`docker run` and `podman run`. To find the image among the words, one must know which flags take a value."""

import csv
import os
import zlib
from collections.abc import Mapping, Sequence

from sidecar.core.launches import Changes, Launch
from sidecar.core.settings import ModelSettings
from sidecar.launch.container.client import Client, decode
from sidecar.launch.container.process import ALL, ContainerSpec, GpuRequest
from sidecar.launch.container.shape import ContainerShape
from sidecar.launch.guard import GuardFiles
from sidecar.launch.options import Option, has_option, last_value, name_set, read_options, values_of, whole_number
from sidecar.launch.programs import read_small_file
from sidecar.launch.shape import Rewritten

LABEL = "sidecar.launch"
SWITCHES = name_set("""
    -d --detach -i --interactive -t --tty -P --publish-all -q --quiet --disable-content-trust --help --init
    --no-healthcheck --oom-kill-disable --privileged --read-only --rm --sig-proxy --use-api-socket
    --env-host --http-proxy --no-hostname --no-hosts --passwd --read-only-tmpfs --replace --rmi --rootfs --tls-verify
    --unsetenv-all
""")
WITH_VALUE = name_set("""
    --add-host --annotation -a --attach --blkio-weight --blkio-weight-device --cap-add --cap-drop --cgroup-parent
    --cgroupns --cidfile --cpu-count --cpu-percent --cpu-period --cpu-quota --cpu-rt-period --cpu-rt-runtime -c
    --cpu-shares --cpus --cpuset-cpus --cpuset-mems --detach-keys --device --device-cgroup-rule --device-read-bps
    --device-read-iops --device-write-bps --device-write-iops --dns --dns-opt --dns-option --dns-search --domainname
    --entrypoint -e --env --env-file --expose --gpus --group-add --health-cmd --health-interval --health-retries
    --health-start-interval --health-start-period --health-timeout -h --hostname --io-maxbandwidth --io-maxiops --ip
    --ip6 --ipc --isolation --kernel-memory -l --label --label-file --link --link-local-ip --log-driver --log-opt
    --mac-address -m --memory --memory-reservation --memory-swap --memory-swappiness --mount --name --net --net-alias
    --network --network-alias --oom-score-adj --pid --pids-limit --platform -p --publish --pull --restart --runtime
    --security-opt --shm-size --stop-signal --stop-timeout --storage-opt --sysctl --tmpfs --ulimit -u --user --userns
    --uts -v --volume --volume-driver --volumes-from -w --workdir
    --arch --authfile --cert-dir --cgroup-conf --cgroup-manager --cgroups --chrootdirs --conmon-pidfile --creds
    --decryption-key --env-merge --gidmap --group-entry --health-log-destination --health-max-log-count
    --health-max-log-size --health-on-failure --health-startup-cmd --health-startup-interval --health-startup-retries
    --health-startup-success --health-startup-timeout --hooks-dir --hosts-file --hostuser --image-volume --init-path
    --log-level --os --passwd-entry --personality --pidfile --pod --pod-id-file --preserve-fd --preserve-fds
    --rdt-class --requires --retry --retry-delay --sdnotify --seccomp-policy --secret --shm-size-systemd --subgidname
    --subuidname --systemd --timeout --tz --uidmap --umask --unsetenv --variant
""")
# What a second container needs in order to see the same cards in the same way.
_FOR_THE_SAME_GPUS = name_set("--gpus --runtime --shm-size --security-opt --group-add --ulimit --hooks-dir --platform")
_RUNTIME_VARIABLES = ("NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES", "NVIDIA_DISABLE_REQUIRE")
_NOT_FOLLOWED = ("--env-host", "--env-merge", "--unsetenv", "--unsetenv-all", "--rootfs")


class RunShape(ContainerShape):
    def __init__(self, client: Client, settings: ModelSettings, start: int) -> None:
        """`start` is the index of the first word after `run`."""
        super().__init__(client, settings)
        inner = self.inner
        self.spec, self.options, self.operand_at = read_run(
            inner.words, start, inner.env, inner.cwd, podman=client.is_podman
        )

    def rewrite(self, launch: Launch, changes: Changes, guard: GuardFiles | None) -> Rewritten:
        # The label is the same at each launch of a command, so that a dry run shows what will be run.
        mark = zlib.crc32(os.fsencode("\0".join(self.inner.command.argv)))
        label = [] if self.spec.name else ["--label", f"{LABEL}={mark:08x}"]
        return self.deliver(self.with_run_options(launch, changes, guard, label), {})


def read_run(
    words: Sequence[str], start: int, env: Mapping[str, str], cwd: str, *, podman: bool = False
) -> tuple[ContainerSpec, list[Option], int]:
    """The container, the flags from `start` on, and the index of the image. `env` and `cwd` are the client's."""
    options, image_at = read_options(words, start, WITH_VALUE)
    spec = ContainerSpec(
        image=words[image_at] if image_at < len(words) else None,
        command=list(words[image_at + 1 :]),
        network=last_value(options, "--network", "--net"),
        runtime=last_value(options, "--runtime"),
        privileged=has_option(options, "--privileged"),
        pulls=last_value(options, "--pull") in ("always", "newer"),
        mapped_users=has_option(options, "--uidmap", "--subuidname")
        or not (last_value(options, "--userns") or "host").startswith(("host", "keep-id")),
    )
    if (entrypoint := last_value(options, "--entrypoint")) is not None:
        listed = decode(os.fsencode(entrypoint), list[str]) if podman else None
        spec.entrypoint = listed if listed is not None else [entrypoint] if entrypoint else []
    for path in values_of(options, "--env-file"):
        read_env_file(spec, os.path.join(cwd, path), env)
    read_shared_options(spec, options, env, cwd)
    _read_gpu_options(spec, options, podman)
    for option in options:
        if option.name in _NOT_FOLLOWED:
            spec.problem = f"the effect of {option.name} is not followed"
        elif option.name not in SWITCHES and option.name not in WITH_VALUE and option.value is None:
            spec.problem = f"{option.name} is not a known flag, so it is not certain which word is the image"
            break
    if not spec.image:
        spec.problem = "the command names no image"
    return spec, options, image_at


def read_shared_options(spec: ContainerSpec, options: Sequence[Option], env: Mapping[str, str], cwd: str) -> None:
    """The flags that `compose run` has too."""
    spec.name = last_value(options, "--name") or spec.name
    spec.workdir = last_value(options, "-w", "--workdir") or spec.workdir
    spec.user = last_value(options, "-u", "--user") or spec.user
    for entry in values_of(options, "-e", "--env"):
        _set_variable(spec, entry, env)
    for volume in values_of(options, "-v", "--volume"):
        source, target = [*volume.split(":"), ""][:2] if ":" in volume else ("", volume)
        spec.add_mount(target, os.path.join(cwd, source) if source.startswith(("/", ".")) else None)
    for mount in values_of(options, "--mount"):
        fields = dict(field.partition("=")[::2] for field in _csv_fields(mount))
        source = fields.get("source") or fields.get("src") or ""
        target = fields.get("target") or fields.get("destination") or fields.get("dst") or ""
        spec.add_mount(target, os.path.join(cwd, source) if fields.get("type") == "bind" else None)
    for ports in values_of(options, "-p", "--publish"):
        if not ports.endswith("/udp"):
            address, outer, inner = ["", "", *ports.partition("/")[0].rsplit(":", 2)][-3:]
            spec.publish(address, outer, inner)


def read_env_file(spec: ContainerSpec, path: str, env: Mapping[str, str]) -> None:
    if (content := read_small_file(path)) is None:
        spec.problem = f"its env file {path} cannot be read"
    for line in os.fsdecode(content or b"").removeprefix("\ufeff").split("\n"):
        if (entry := line.lstrip().removesuffix("\r")) and not entry.startswith("#"):
            _set_variable(spec, entry, env)


def _set_variable(spec: ContainerSpec, entry: str, env: Mapping[str, str]) -> None:
    """A bare name copies the client's value; Podman's `NAME*` copies all that begin so."""
    name, equals, value = entry.partition("=")
    if equals:
        spec.env[name] = value
    elif name.endswith("*"):
        spec.env |= {key: value for key, value in env.items() if key.startswith(name[:-1])}
    elif name in env:
        spec.env[name] = env[name]


def _read_gpu_options(spec: ContainerSpec, options: Sequence[Option], podman: bool) -> None:
    for option in options:
        value = option.value or ""
        if option.name == "--gpus":
            if request := GpuRequest(ids=tuple(value.split(","))) if podman and "=" not in value else _request(value):
                spec.requests.append(request)
            else:
                spec.problem = f"--gpus {value} is not a valid request; a list is written '\"device=0,1\"'"
        is_card = option.name == "--device" and spec.add_device(value)
        if is_card or option.name in _FOR_THE_SAME_GPUS or (option.name, value) == ("--ipc", "host"):
            spec.gpu_options += [option.name, value]
    spec.gpu_options += runtime_options(spec)


def runtime_options(spec: ContainerSpec) -> list[str]:
    variables = [word for name in _RUNTIME_VARIABLES if name in spec.env for word in ("-e", f"{name}={spec.env[name]}")]
    return variables + ["--privileged"] * spec.privileged


def _request(text: str) -> GpuRequest | None:
    """Docker's `--gpus`: one CSV record, in which a bare number is a count."""
    fields = {}
    for field in _csv_fields(text):
        key, equals, value = field.partition("=")
        fields[key if equals else "count"] = value if equals else key
    if not fields or fields.keys() - {"count", "device", "driver", "capabilities", "options"}:
        return None
    if "device" in fields:
        return None if "count" in fields else GpuRequest(ids=tuple(fields["device"].split(",")))
    if (count := fields.get("count", "1")) in (ALL, "-1"):
        return GpuRequest(ids=(ALL,))
    return None if whole_number(count) is None else GpuRequest(count=whole_number(count))


def _csv_fields(text: str) -> list[str]:
    try:
        return next(csv.reader([text], strict=True), [])
    except csv.Error:
        return []
