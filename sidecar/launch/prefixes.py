"""Programs that only run another one: `env`, `sudo`, `nice`, `uv run`, `vllm-wrapper` and their like."""

import os

from msgspec import Struct, structs

from sidecar.core.launches import Command
from sidecar.launch.options import has_option, last_value, name_set, read_options, values_of
from sidecar.launch.programs import ReadFile, find_on_path, find_program, read_small_file
from sidecar.launch.uv import UvCall, env_from_files, read_uv

_MOST_PREFIXES = 16
_ENV_VALUES = name_set("-u --unset -C --chdir -S --split-string -a --argv0")
_SUDO_VALUES = name_set("-u --user -g --group -D --chdir -p --prompt -C --close-from -T --command-timeout -r -t -R -U")
# By program: its options that take a value, and how many operands come before the command.
_TRANSPARENT = {
    "nice": ("-n --adjustment", 0),
    "taskset": ("", 1),
    "numactl": (
        "-i --interleave -w --weighted-interleave -p --preferred -P --preferred-many -m --membind "
        "-N --cpunodebind -c --cpubind -C --physcpubind",
        0,
    ),
    "ionice": ("-c --class -n --classdata", 0),
    "chrt": ("-T --sched-runtime -P --sched-period -D --sched-deadline", 1),
    "stdbuf": ("-i --input -o --output -e --error", 0),
    "timeout": ("-k --kill-after -s --signal", 1),
    "nohup": ("", 0),
    "tini": ("-p -e", 0),
    "dumb-init": ("-r --rewrite", 0),
}


class Stage(Struct, kw_only=True):
    """A command from the point where its prefixes end, with what they did on the way."""

    command: Command
    words: list[str]  # all of the command, with any `env -S` string split
    start: int = 0  # where the program stands
    env: dict[str, str]
    cwd: str
    assign_at: int | None = None  # where `NAME=value` reaches the program; None if only the process's env can
    shadowed: frozenset[str] = frozenset()  # what a prefix sets or unsets
    cleared: bool = False  # a prefix drops the whole environment
    sudo: list[str] = []  # the sudo in front, with the options that choose its user and environment
    uv: UvCall | None = None
    sleeper_url: str | None = None  # the engine behind vllm-wrapper

    @property
    def tail(self) -> list[str]:
        """The program and its arguments."""
        tail = self.words[self.start :]
        if self.uv and self.uv.module:
            return ["python", "-m", *tail]
        if self.uv and self.uv.tool and tail:
            return [tail[0].partition("@")[0].partition("==")[0], *tail[1:]]
        return tail

    @property
    def name(self) -> str:
        return os.path.basename(next(iter(self.tail), ""))

    @property
    def takes_env(self) -> bool:
        return not self.cleared or self.assign_at is not None

    def program(self) -> str | None:
        if not self.tail:
            return None
        if self.start == 0:
            return find_program(self.tail[0], self.command)
        return find_on_path(self.tail[0], self.env.get("PATH", os.defpath), self.cwd)

    def read_file(self, path: str) -> bytes | None:
        return read_small_file(os.path.join(self.cwd, path))


def strip_prefixes(command: Command, read_file: ReadFile = read_small_file) -> Stage:
    stage = Stage(command=command, words=command.argv, env=command.env, cwd=command.cwd)
    for _ in range(_MOST_PREFIXES):
        inner = _step(stage, read_file)
        if inner is None or inner.start >= len(inner.words):
            break
        stage = inner
    return stage


def _step(stage: Stage, read_file: ReadFile) -> Stage | None:
    name = stage.name
    if name == "env":
        return _behind_env(stage)
    if name in ("sudo", "doas"):
        return _behind_sudo(stage)
    if name == "vllm-wrapper":
        return _behind_vllm_wrapper(stage)
    if name in ("uv", "uvx") and (call := read_uv(stage.words, stage.start, stage.env, stage.cwd)):
        env = env_from_files(call, stage.env, read_file) | stage.env
        return structs.replace(stage, start=call.start, cwd=call.cwd, env=env, uv=call)
    if name in _TRANSPARENT:
        with_value, operands = _TRANSPARENT[name]
        return structs.replace(
            stage, start=read_options(stage.words, stage.start + 1, with_value.split())[1] + operands
        )
    return None


def _assignments(words: list[str], at: int) -> tuple[dict[str, str], int]:
    assigned = {}
    while at < len(words) and "=" in words[at]:
        name, _, assigned[name] = words[at].partition("=")
        at += 1
    return assigned, at


def _behind_env(stage: Stage) -> Stage | None:
    options, at = read_options(stage.words, stage.start + 1, _ENV_VALUES, until=("-S", "--split-string"))
    if (text := last_value(options, "-S", "--split-string")) is not None:
        if (pieces := _split_env_string(text)) is None:
            return None
        split = options[-1]
        cluster = [option.name for option in options[:-1] if option.at == split.at]
        return structs.replace(stage, words=[*stage.words[: split.at], *cluster, *pieces, *stage.words[split.end :]])
    lone_dash = stage.words[at : at + 1] == ["-"]
    clears = lone_dash or has_option(options, "-i", "--ignore-environment")
    unset = values_of(options, "-u", "--unset")
    assigned, at = _assignments(stage.words, at + lone_dash)
    kept = {} if clears else {name: value for name, value in stage.env.items() if name not in unset}
    folder = last_value(options, "-C", "--chdir")
    return structs.replace(
        stage,
        start=at,
        env=kept | assigned,
        cwd=os.path.join(stage.cwd, folder) if folder else stage.cwd,
        assign_at=at,
        shadowed=stage.shadowed.union(unset, assigned),
        cleared=stage.cleared or clears,
    )


def _split_env_string(text: str) -> list[str] | None:
    """None where `env` would do more than split at spaces and remove quotes."""
    import shlex

    if any(char in text for char in "\\$#\v\f"):
        return None
    try:
        return shlex.split(text)
    except ValueError:
        return None


def _behind_sudo(stage: Stage) -> Stage | None:
    options, at = read_options(stage.words, stage.start + 1, _SUDO_VALUES)
    if has_option(options, "-i", "--login", "-s", "--shell"):
        return None
    assigned, at = _assignments(stage.words, at)
    named = ",".join(values_of(options, "--preserve-env")).split(",")
    keeps_all = any(option.name in ("-E", "--preserve-env") and option.value is None for option in options)
    kept = {name: value for name, value in stage.env.items() if keeps_all or name in named}
    sudo = [stage.program() or stage.words[stage.start], "-n"]  # -n: fail rather than ask for a password
    for option in options:
        if option.name in ("-u", "--user", "-g", "--group", "-E", "--preserve-env", "-H"):
            sudo += [option.name] if option.value is None else _spelled(option.name, option.value)
    folder = last_value(options, "-D", "--chdir")
    # Whether sudo lets a new variable through is up to its policy, so none is sent.
    return structs.replace(
        stage,
        start=at,
        env=kept | assigned,
        cwd=os.path.join(stage.cwd, folder) if folder else stage.cwd,
        assign_at=None,
        shadowed=frozenset(assigned),
        cleared=True,
        sudo=sudo,
    )


def _spelled(name: str, value: str) -> list[str]:
    return [f"{name}={value}"] if name.startswith("--") else [name, value]


def _behind_vllm_wrapper(stage: Stage) -> Stage | None:
    """Its flags are Go's: one dash or two, and each takes a value."""
    words, at = stage.words, stage.start + 2
    if words[at - 1 : at] != ["serve"]:
        return None
    flags = {}
    while at < len(words) and words[at].startswith("-") and words[at] != "--":
        name, equals, value = words[at].lstrip("-").partition("=")
        flags[name] = value if equals else "".join(words[at + 1 : at + 2])
        at += 1 if equals else 2
    if not (url := flags.get("vllm-url", "").rstrip("/")) or stage.sleeper_url:
        return None
    at += words[at : at + 1] == ["--"]
    # Older releases take the command as one string, in `--start-cmd`; the stage then stays at the wrapper.
    return structs.replace(stage, start=at if at < len(words) else stage.start, sleeper_url=url)
