"""Commands that hide their engine: scripts, shell strings, and programs that the sidecar does not see through.

Their words only hint at the engine and its flags: nothing is evaluated.
"""

import os
import re
from collections.abc import Mapping, Sequence
from functools import partial

from msgspec import structs

from sidecar.core.guard import GuardReport
from sidecar.core.launches import Changes, EngineArgs, EngineName, Launch, Launcher
from sidecar.core.readings import Gpu
from sidecar.core.settings import ModelSettings
from sidecar.engines.registry import ENGINES, engine_for, engine_of_name, find_engine_among
from sidecar.launch.devices import NAME_THE_GPUS, hides_every_card, place, place_as_set, rule_out_gpus, use_no_gpu
from sidecar.launch.guard import WRAP_INSIDE, GuardFiles, ScriptText, guard_env, take_report
from sidecar.launch.options import has_option, name_set, read_options, whole_number
from sidecar.launch.prefixes import InnerCommand
from sidecar.launch.programs import SHELLS, read_small_file
from sidecar.launch.shape import SEVERAL_HOSTS, Rewritten, Shape, block, local_url
from sidecar.state.store import Store
from sidecar.swap.wrapping import unwrap

WITHOUT_GPU = name_set("ssh autossh kubectl socat nc ncat sleep tail cat true echo curl caddy nginx haproxy")
# These ask a service to start the engine, which then has that service's environment and not the command's.
DELEGATING = name_set("docker podman nerdctl systemctl systemd-run supervisorctl wsl wsl.exe")
SCRIPT_ENDINGS = (".sh", ".bash", ".zsh", ".py", ".ps1", ".bat", ".cmd")
_TP_FLAGS = [flag for each in ENGINES for flag in each.tp_spellings]
_FRACTION_FLAGS = [flag for each in ENGINES if each.value_flag for flag in (each.value_flag, *each.value_abbreviations)]
_HIDDEN = "a script or another program starts the engine, and is never rewritten"
_MOST_SCRIPTS, _LONGEST_SCRIPT = 4, 65536


def loose_words(words: Sequence[str]) -> list[str]:
    """The words with any shell string among them cut at spaces, and `;` for whatever ends a command."""
    found = []
    for word in words:
        if len(word.split(None, 1)) < 2 or word.startswith("{"):
            found.append(word)
            continue
        for piece in re.findall(r"""'[^']*'|"[^"]*"|[;&|\n]+|[^\s;&|]+""", word.replace("\\\n", " ")):
            found.append(";" if piece[0] in ";&|\n" else piece.strip("'\""))
    return found


def flag_value(words: Sequence[str], flags: Sequence[str]) -> str | None:
    found = None
    for at, word in enumerate(words):
        name, equals, value = word.partition("=")
        if name in flags or name.replace("_", "-") in flags:
            found = value if equals else "".join(words[at + 1 : at + 2])
    return found


def _fraction(text: str | None) -> float | None:
    try:
        value = float(text or "")
    except ValueError:
        return None
    return value if 0 < value <= 1 else None


def read_hints(
    words: Sequence[str], env: Mapping[str, str], settings: ModelSettings, named: EngineName = "unknown"
) -> tuple[EngineName, EngineArgs]:
    """`named` is what an image's or a service's name suggests."""
    words = loose_words(words)
    if found := find_engine_among(words):
        engine, start = found
    else:
        scripts = [word for word in words if word.endswith(SCRIPT_ENDINGS)] or words[:1]
        by_name = (engine_of_name(script) for script in scripts)
        engine = next((each for each in by_name if each not in ("unknown", "other")), named)
        start = next((at for at, word in enumerate(words) if word.startswith("--")), len(words))
    engine = settings.engine or engine
    own = [*words[start:], ";"]
    reader = engine_for(engine)
    own = own[: own.index(";")]
    # A sum needs all of the flags, so a shell's variable among them spoils it.
    is_readable = reader.value_flag or (found and not any("$" in word for word in own))
    args = reader.read_arguments(own, lambda _: None) if is_readable else EngineArgs()
    if settings.value_env:
        value = env.get(settings.value_env)
    else:
        value = flag_value(words, [settings.value_flag] if settings.value_flag else _FRACTION_FLAGS)
    return engine, structs.replace(
        args,
        tp=whole_number(flag_value(words, _TP_FLAGS) or "") or args.tp,
        utilization=_fraction(value),
        port=whole_number(flag_value(words, ["--port"]) or ""),
        host=args.host if found and "$" not in (args.host or "") else None,
        problem=None,
    )


def with_flag_value(words: Sequence[str], flag: str, value: str) -> list[str]:
    """The words with each use of `flag` given the value, or with one added."""
    changed = list(words)
    uses = [at for at, word in enumerate(words) if word.partition("=")[0] == flag]
    for at in uses:
        if words[at] == flag:
            changed[at + 1 : at + 2] = [value]
        else:
            changed[at] = f"{flag}={value}"
    return changed if uses else [*words, flag, value]


def is_shell_string(words: Sequence[str]) -> bool:
    """True for `bash -lc '...'`, wherever the shell stands. Words added after such a string do not enter it."""
    return any(
        has_option(read_options(words, at + 1, ("-o", "-O", "--rcfile", "--init-file"))[0], "-c")
        for at, word in enumerate(words)
        if word.rpartition("/")[2] in SHELLS
    )


def open_by_settings(launch: Launch, settings: ModelSettings, words: Sequence[str], remedy: str) -> None:
    """A hidden engine takes a value only in the way that the model's settings name."""
    if not settings.value_env and not settings.value_flag:
        if engine_for(launch.engine).may_take_value:
            block(launch, _HIDDEN, remedy)
    elif not engine_for(launch.engine).value_flag:
        block(launch, "it is not known to run vLLM or SGLang", "set the model's `engine` to vllm or sglang")
    elif not settings.value_env and is_shell_string(words):
        block(launch, "a flag cannot be added to a shell string", "use `value_env` in place of `value_flag`")
    elif launch.args.multi_host:
        block(launch, SEVERAL_HOSTS)
    elif launch.args.utilization is None and launch.launcher != "script":
        # Its own default may be far below the engine's. Only a script's is learned from a watched launch.
        name = settings.value_env or settings.value_flag
        block(launch, "the value that it uses by itself is not known", f"give {name} that value in the command")
    else:
        launch.takes_value = True


def open_to_guard(launch: Launch, settings: ModelSettings, script: ScriptText, report: GuardReport | None) -> None:
    """The guard needs to know nothing of a hidden engine to rescue it. A cap needs a report or a description."""
    launch.takes_guard, launch.guard_only = True, not launch.takes_value
    launch.command_stamp, launch.guard_doubt = script.stamp(), script.doubt()
    if not launch.guard_only or settings.guard == "off":
        return
    if report:
        take_report(launch, report)
    if (report or settings.model_path) and engine_for(launch.engine).has_guard:
        if launch.args.problem or launch.args.multi_host:
            launch.obstacle = launch.args.problem or SEVERAL_HOSTS
        else:
            launch.takes_value, launch.obstacle, launch.remedy = True, None, None


def count_ranks_by_gpus(launch: Launch) -> None:
    """Where the command does not show its layout, each of its cards is taken to hold one rank."""
    if launch.gpus and len(launch.gpus) > 1 and launch.args.tp is None and launch.args.ranks == 1:
        launch.args = structs.replace(launch.args, tp=len(launch.gpus))


class ScriptShape(Shape):
    def __init__(self, inner: InnerCommand, settings: ModelSettings, launcher: Launcher) -> None:
        super().__init__(inner, settings)
        self.launcher = launcher

    def describe(self) -> Launch:
        inner, settings = self.inner, self.settings
        engine, args = read_hints(inner.tail, inner.env, settings)
        launch = Launch(engine=engine, launcher=self.launcher, args=args, env=inner.env)
        if inner.name in WITHOUT_GPU and not settings.gpus:
            launch.engine = "other" if engine == "unknown" else engine
            use_no_gpu(launch, "it uses no GPU of this host")
            return launch
        launch.url = local_url(args.host, args.port)
        open_by_settings(launch, settings, inner.tail, f"{WRAP_INSIDE}, or set the model's `value_env` or `value_flag`")
        if settings.value_env and (not inner.takes_env or inner.name in DELEGATING):
            culprit = inner.name if inner.takes_env else "sudo"
            block(
                launch, f"{culprit} does not pass {settings.value_env} on", "use `value_flag` in place of `value_env`"
            )
        script = self._script_text()
        if unwrap(loose_words(inner.tail)).wrapped or (script.has_wrapper() and not launch.takes_value):
            launch.obstacle, launch.has_inner_wrapper = None, True
            block(launch, "the `sidecar exec` inside it makes the changes")
        elif inner.tail and self._may_hide_guarded_engine(launch, script):
            self._open_to_guard(launch, script)
        rule_out_gpus(launch, settings, hides_every_card(inner.env) and not self._delegates())
        return launch

    def resolve(self, gpus: Sequence[Gpu], store: Store, may_run: bool) -> Launch:
        launch, inner = self.describe(), self.inner
        takes_guard = launch.takes_guard
        if self.settings.gpus:
            place_as_set(launch, gpus, self.settings.gpus)
        elif len(gpus) <= 1 or launch.report or ("CUDA_VISIBLE_DEVICES" in inner.env and not self._delegates()):
            place(launch, gpus, ranks_known=launch.args.tp is not None)
        elif launch.gpus is None:
            block(launch, "the command does not show which GPUs it uses", NAME_THE_GPUS)
        launch.takes_guard = takes_guard and launch.gpus != []  # a rescue works on whichever cards it gets
        if engine_for(launch.engine).value_flag:
            count_ranks_by_gpus(launch)
            launch.installation = self.installation(
                launch.engine, None, launch.report.version if launch.report else None
            )
            launch.size = self.size_on_host(launch, gpus)
        self.add_demand(launch, gpus, store, inner.env, partial(os.path.join, inner.cwd))
        return launch

    def rewrite(self, launch: Launch, changes: Changes, guard: GuardFiles | None) -> Rewritten:
        inner, settings, value = self.inner, self.settings, str(changes.utilization)
        env = guard_env(launch, changes, guard.folder) if guard else {}
        if changes.utilization is None:
            return self.deliver(inner.words, env)
        if settings.value_env:
            return self.deliver(inner.words, env | {settings.value_env: value})
        arguments = with_flag_value(inner.words[inner.start :], settings.value_flag or "", value)
        return self.deliver(inner.words[: inner.start] + arguments, env)

    def _script_text(self) -> ScriptText:
        """With the scripts that the command itself names. Those that they call are not followed."""
        inner, words = self.inner, loose_words(self.inner.tail)
        named = [word for word in words if word.endswith(SCRIPT_ENDINGS)]
        first = [inner.program() or "", *(words[1:2] if inner.name in SHELLS else ())]
        paths = dict.fromkeys(os.path.normpath(os.path.join(inner.cwd, path)) for path in [*first, *named])
        contents = (read_small_file(path, _LONGEST_SCRIPT) for path in list(paths)[:_MOST_SCRIPTS])
        return ScriptText(inner.tail, [content for content in contents if content and b"\0" not in content])

    def _may_hide_guarded_engine(self, launch: Launch, script: ScriptText) -> bool:
        named = [each for each in ENGINES if script.mentions(each.name_parts)] if launch.engine == "unknown" else []
        return any(each.may_have_guard for each in named or [engine_for(launch.engine)])

    def _open_to_guard(self, launch: Launch, script: ScriptText) -> None:
        inner = self.inner
        if not inner.takes_env or inner.name in DELEGATING:
            obstacle: str | None = f"{inner.name if inner.takes_env else 'sudo'} does not pass the guard's variables on"
        else:
            obstacle = script.obstacle()
        if not obstacle:
            if launch.obstacle == _HIDDEN and self.settings.guard != "off":
                launch.obstacle = "a script or another program starts the engine, so only the guard can correct it"
            open_to_guard(launch, self.settings, script, self.report)
        elif launch.obstacle:
            launch.obstacle += f"; {obstacle}"

    def arguments_at(self) -> int | None:
        """A script is taken to pass flags on only if the settings say that it does so with the value."""
        return self.inner.start + 1 if self.settings.value_flag and not is_shell_string(self.inner.tail) else None

    def _delegates(self) -> bool:
        """Whether the command's own CUDA_VISIBLE_DEVICES says nothing about the engine's."""
        words = loose_words(self.inner.tail)
        return any(word.rpartition("/")[2] in DELEGATING or word.startswith("CUDA_VISIBLE_DEVICES=") for word in words)
