"""What `run` and Compose have in common, once the container that they ask for is known."""

import os
from collections.abc import Mapping, Sequence

from sidecar.core.launches import Changes, Container, Launch, ModelSize
from sidecar.core.readings import Gpu
from sidecar.core.settings import ModelSettings
from sidecar.engines.registry import engine_for, version_of_image
from sidecar.launch.container.client import Client, on_host_network
from sidecar.launch.container.images import Image, inspect_image, installation_in
from sidecar.launch.container.process import ALL, ContainerProcess, ContainerSpec, GpuRequest
from sidecar.launch.devices import NAME_THE_GPUS, place, place_as_set, use_no_gpu
from sidecar.launch.guard import GuardFiles
from sidecar.launch.options import Option, whole_number
from sidecar.launch.scripts import count_ranks_by_gpus, is_shell_string
from sidecar.launch.shape import (
    Rewritten,
    Shape,
    block,
    block_guard,
    engine_overrides,
    engine_port,
    first_card,
    local_url,
)
from sidecar.state.store import Store

GUARD_MOUNT = "/opt/llama-swap-sidecar-guard"


class ContainerShape(Shape):
    """A subclass sets `spec`; where its command takes `run` options, `options` and `operand_at` too."""

    spec: ContainerSpec
    options: list[Option]
    operand_at: int  # where the image or the service stands

    def __init__(self, client: Client, settings: ModelSettings) -> None:
        super().__init__(client.inner, settings)
        self.client = client
        self.place = client.place()

    def describe(self) -> Launch:
        return self.read(self.process(None))

    def resolve(self, gpus: Sequence[Gpu], store: Store, may_run: bool) -> Launch:
        spec, settings = self.spec, self.settings
        readable = spec.image and not spec.problem and self.place != "remote"
        image = inspect_image(self.client, spec.image or "") if readable else None
        process = self.process(image)
        launch = self.read(process)
        if not image:
            obstacle = "the client does not show the image, whose own PYTHONPATH the guard must keep"
            block_guard(launch, obstacle, f"pull {spec.image}, so that its version can be read and the guard added")
        if settings.gpus:
            place_as_set(launch, gpus, settings.gpus)
        elif self.place == "unknown" and launch.gpus is None:
            block(launch, "the container engine may be on another host", NAME_THE_GPUS)
        elif launch.gpus is None and not spec.problem:
            ranks_known = bool(process.inner) or launch.args.tp is not None or not process.by_settings
            _place_container(launch, spec, self.client, gpus, image_known=bool(image), ranks_known=ranks_known)
        if engine_for(launch.engine).value_flag and launch.gpus != []:
            if process.by_settings:
                count_ranks_by_gpus(launch)
            found = None
            if image:
                found = installation_in(self.client, image, launch.engine, process.python(), launch.env, store, may_run)
            launch.installation = self.installation(launch.engine, found, version_of_image(spec.image or ""))
            launch.size = self._size(launch, process, gpus)
        env, cwd = _surroundings(launch, process)
        self.add_demand(launch, gpus, store, env, lambda path: process.host_path(os.path.join(cwd, path)))
        return launch

    def process(self, image: Image | None, spec: ContainerSpec | None = None) -> ContainerProcess:
        return ContainerProcess(spec or self.spec, image, self.settings, same_files=self.place == "local")

    def read(self, process: ContainerProcess) -> Launch:
        spec, launch = self.spec, process.launch(self.report)
        launch.container = Container(
            client=self.client.words(),
            image=spec.image,
            image_id=process.image.id if process.image else None,
            name=spec.name,
            gpu_options=spec.gpu_options,
        )
        launch.url = self._url(launch)
        if self.place == "unknown":
            block_guard(launch, "the container engine may not see this host's files")
        elif spec.mapped_users:
            block_guard(launch, "the guard is not mounted, since the container's own users may be barred from it")
        elif cause := self.client.cannot_mount_because():
            block_guard(launch, f"the guard is not mounted, since {cause} and may be barred from it")
        if spec.problem:
            launch.obstacle = None
            block(launch, spec.problem)
        if self.place == "remote" and not self.settings.gpus:
            use_no_gpu(launch, "the container runs on another host")
        if spec.pulls:
            launch.notes.append("the image may be replaced by a newer one as it starts")
        if self.place == "sibling" and not self.settings.model_path and engine_for(launch.engine).value_flag:
            launch.notes.append("its mounts name the host's files, which are not read here; `model_path` can name them")
        return launch

    def with_run_options(
        self, launch: Launch, changes: Changes, guard: GuardFiles | None, more: Sequence[str] = ()
    ) -> list[str]:
        """The command with variables and the guard before the image, and any new value in the words after it."""
        words, added = list(self.inner.words), list(more)
        env = engine_overrides(launch, changes, GUARD_MOUNT)
        if changes.loads_guard and guard:
            added += ["-v", f"{guard.host_folder}:{GUARD_MOUNT}:ro"]
        if changes.utilization is not None:
            process = self.process(None)
            words[self.operand_at + 1 :] = process.with_value(launch.engine, changes.utilization)
            if process.by_settings and self.settings.value_env:
                env[self.settings.value_env] = str(changes.utilization)
        for name, value in env.items():
            if not self._replace_variable(words, name, value):
                added += ["-e", f"{name}={value}"]
        at = self.options[-1].end if self.options else self.operand_at - (words[self.operand_at - 1] == "--")
        return [*words[:at], *added, *words[at:]]

    def arguments_at(self) -> int | None:
        written, process = self.inner.words[self.operand_at + 1 :], self.process(None)
        if not written or written != self.spec.command or is_shell_string(process.entrypoint + written):
            return None
        return self.operand_at + 1 + process.arguments_at()

    def with_variables(self, launch: Launch, env: Mapping[str, str]) -> Rewritten | None:
        return (
            self.deliver(self.with_run_options(launch, Changes(env=dict(env)), None), {}) if launch.takes_env else None
        )

    def _replace_variable(self, words: list[str], name: str, value: str) -> bool:
        uses = [use for use in self.options if use.name in ("-e", "--env") and (use.value or "").split("=")[0] == name]
        for use in uses:
            words[use.end - 1] = words[use.end - 1].removesuffix(use.value or "") + f"{name}={value}"
        return bool(uses)

    def _url(self, launch: Launch) -> str | None:
        spec, port = self.spec, engine_port(launch.engine, launch.args)
        if self.place != "local" and not (self.place == "sibling" and on_host_network()):
            # The host's ports are out of reach, but a container that joins another's network may share this loopback.
            shared = self.place == "sibling" and (spec.network or "").startswith("container:")
            return local_url(launch.args.host, port) if shared else None
        if spec.network == "host":
            return local_url(launch.args.host, port)
        if port not in spec.published and len(spec.published) == 1 and not launch.args.port:
            port = next(iter(spec.published))
        return local_url(*spec.published[port]) if port in spec.published else None

    def _size(self, launch: Launch, process: ContainerProcess, gpus: Sequence[Gpu]) -> ModelSize | None:
        if self.settings.model_path:
            return self.size_on_host(launch, gpus)
        (env, cwd), card = _surroundings(launch, process), first_card(launch, gpus)
        return engine_for(launch.engine).estimate_size(
            launch.args, env, cwd, host_path=process.host_path, card=card, installation=launch.installation
        )


def _surroundings(launch: Launch, process: ContainerProcess) -> tuple[dict[str, str], str]:
    """The engine's environment and folder inside the container."""
    user = process.spec.user or (process.image and process.image.config.user) or "root"
    home = "/root" if user.partition(":")[0] in ("root", "0") else f"/home/{user}"
    return {"HOME": home} | launch.env, process.inner.cwd if process.inner else process.workdir


def _place_container(
    launch: Launch, spec: ContainerSpec, client: Client, gpus: Sequence[Gpu], *, image_known: bool, ranks_known: bool
) -> None:
    requests = _requests(spec, client, launch.env, image_known, len(gpus))
    if requests is None:
        block(launch, "it is not certain which GPUs the container is given", NAME_THE_GPUS)
        return
    if not any(request.count or request.ids for request in requests):
        use_no_gpu(launch, "the container is given no GPU")
        return
    asked: list[Gpu] = []
    for request in requests:
        asked += gpus[: request.count or 0]
        for name in request.ids if gpus else ():
            if not (cards := _named(name, gpus)):
                what = "a MIG instance" if name.startswith("MIG-") or ":" in name else "not a card of this host"
                block(launch, f"the container is given GPU {name}, which is {what}")
                return
            asked += cards
    # A privileged container can open every card, whichever it asked for.
    granted = [card for card in gpus if spec.privileged or card in asked]
    place(launch, granted, ranks_known=ranks_known)
    reordered = not spec.privileged and [card.index for card in granted] != [*dict.fromkeys(c.index for c in asked)]
    if reordered and launch.gpus and len(launch.gpus) < len(granted):
        launch.gpus = None
        block(launch, "it uses only some of its cards, whose inner order is not certain", "list them in rising order")


def _requests(
    spec: ContainerSpec, client: Client, env: dict[str, str], image_known: bool, cards: int
) -> list[GpuRequest] | None:
    """None if it cannot be told."""
    if spec.requests:
        return spec.requests
    if spec.device_nodes:
        return [GpuRequest(ids=(ALL,))] if cards == 1 else None
    if spec.runtime:
        by_variable = "nvidia" in spec.runtime
    elif client.is_podman:  # where NVIDIA's hook is installed, it acts on the variable
        by_variable = "NVIDIA_VISIBLE_DEVICES" in spec.env or "--hooks-dir" in spec.gpu_options + client.words()
    elif (runtime := client.ask("info", "--format", "{{.DefaultRuntime}}")) and runtime.strip():
        by_variable = b"nvidia" in runtime
    else:
        return None
    if not by_variable:
        return []
    if "NVIDIA_VISIBLE_DEVICES" not in env and not image_known:
        return None
    setting = env.get("NVIDIA_VISIBLE_DEVICES", ALL if "CUDA_VERSION" in env else "")
    return [] if setting in ("", "none", "void") else [GpuRequest(ids=tuple(setting.split(",")))]


def _named(name: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    name = name.strip().removeprefix("nvidia.com/gpu=")
    return [card for card in gpus if name in (ALL, card.uuid) or whole_number(name) == card.index]
