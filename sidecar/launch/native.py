"""An engine, or any other server, that the command runs directly."""

import os
from collections.abc import Sequence

from sidecar.core.invocation import find_on_path
from sidecar.core.launches import Changes, Engine, Installation, Launch
from sidecar.core.readings import Gpu
from sidecar.core.settings import ModelSettings
from sidecar.engines.interpreters import interpreter_of, is_python
from sidecar.engines.registry import engine_for
from sidecar.launch.devices import place, place_as_set, rule_out_gpus, stays_on_cpu
from sidecar.launch.guard_env import GuardFiles
from sidecar.launch.options import has_option, read_options
from sidecar.launch.prefixes import InnerCommand, shebang
from sidecar.launch.shape import (
    Rewritten,
    Shape,
    block_guard,
    card_bytes,
    engine_overrides,
    engine_port,
    local_url,
    open_to_changes,
)
from sidecar.launch.uv import pinned_version, uv_python
from sidecar.state.store import Store

IGNORED_PYTHONPATH = (
    "its Python starts with -I or -E, so it ignores the PYTHONPATH that loads the guard",
    "start it as `python -m vllm.entrypoints.cli.main serve ...`, without -I or -E",
)


def python_has_option(words: Sequence[str], *names: str) -> bool:
    if not words or not is_python(words[0]):
        return False
    return has_option(read_options(words, 1, ("-m", "-c", "-W", "-X"), until=("-m", "-c"))[0], *names)


class NativeShape(Shape):
    def __init__(self, inner: InnerCommand, settings: ModelSettings, engine: Engine, arguments: list[str]) -> None:
        super().__init__(inner, settings)
        self.engine = engine
        self.arguments = arguments  # the engine's own, which end the command
        self.python, self.program = self._find_programs()
        python_words = inner.tail if is_python(inner.name) else shebang(self.program)
        self.ignores_pythonpath = python_has_option(python_words, "-I", "-E")

    def describe(self) -> Launch:
        inner, engine = self.inner, self.engine
        args = engine_for(engine).read_arguments(self.arguments, inner.read_file)
        launch = Launch(engine=engine, launcher="native", args=args, env=inner.env)
        launch.url = local_url(args.host, engine_port(engine, args))
        open_to_changes(launch)
        if not inner.takes_env:
            block_guard(launch, "sudo drops the variables that load the guard", "put `env` after `sudo`")
            launch.takes_env = False
        if self.ignores_pythonpath:
            block_guard(launch, *IGNORED_PYTHONPATH)
        rule_out_gpus(launch, self.settings, stays_on_cpu(launch, self.arguments))
        return launch

    def resolve(self, gpus: Sequence[Gpu], store: Store, may_run: bool) -> Launch:
        launch, inner = self.describe(), self.inner
        if self.settings.gpus:
            place_as_set(launch, gpus, self.settings.gpus)
        else:
            place(launch, gpus)
        if engine_for(self.engine).value_flag:
            pinned = pinned_version(inner.uv, self.engine) if inner.uv else None
            launch.installation = self.installation(self.engine, self._find_installation(), pinned)
            launch.size = engine_for(launch.engine).estimate_size(
                self.model_args(launch.args), inner.env, inner.cwd, card_bytes=card_bytes(launch, gpus)
            )
        return launch

    def rewrite(self, launch: Launch, changes: Changes, guard: GuardFiles | None) -> Rewritten:
        words = self.inner.words
        if changes.utilization is not None:
            head = words[: len(words) - len(self.arguments)]
            words = head + engine_for(self.engine).with_value(self.arguments, changes.utilization)
        return self.deliver(words, engine_overrides(launch, changes, guard.folder if guard else None))

    def _find_programs(self) -> tuple[str | None, str | None]:
        """uv's interpreter, if uv runs the command, and the file that the command's first word names."""
        inner = self.inner
        if not inner.uv or "/" in inner.tail[0]:
            return None, inner.program()
        if not (python := uv_python(inner.uv, self.engine, inner.env)):
            return None, None
        return python, find_on_path(inner.tail[0], os.path.dirname(python), inner.cwd) or inner.program()

    def _find_installation(self) -> Installation | None:
        inner = self.inner
        as_module = is_python(inner.name)
        if as_module:
            interpreter = self.python or self.program
        else:
            interpreter = interpreter_of(self.program, inner.env) if self.program else None
        if not interpreter:
            return None
        env = inner.env | {"PYTHONPATH": ""} if self.ignores_pythonpath else inner.env
        from_cwd = as_module and not python_has_option(inner.tail, "-I", "-P")
        return engine_for(self.engine).find_installation(
            interpreter, env, inner.cwd, extra_paths=[inner.cwd] if from_cwd else []
        )
