"""Parses the programs that only run another one: `env`, `sudo`, `nice`, `uv run`, `vllm-wrapper` and their like."""

import os
import re
from collections.abc import Mapping, Sequence

from msgspec import Struct, structs

from sidecar.core.invocation import find_on_path
from sidecar.core.launches import Command
from sidecar.engines.flags import ReadFile
from sidecar.launch.options import Option, has_option, last_value, name_set, read_options, values_of
from sidecar.launch.programs import find_program, read_small_file

_MOST_PREFIXES = 16
_LONGEST_SHEBANG = 512
_ENV_VALUES = name_set("-u --unset -C --chdir -S --split-string -a --argv0")
_SUDO_VALUES = name_set("-u --user -g --group -D --chdir -p --prompt -C --close-from -T --command-timeout -r -t -R -U")
_UV_VALUES = name_set("""
    --extra --no-extra --group --no-group --only-group --no-editable-package --env-file -w --with --with-editable
    --with-requirements --package --python-platform --index --default-index -i --index-url --extra-index-url -f
    --find-links --index-strategy --keyring-provider -P --upgrade-package --upgrade-group --resolution --prerelease
    --prerelease-package --fork-strategy --exclude-newer --exclude-newer-package --no-sources-package
    --reinstall-package --link-mode -C --config-setting --config-settings-package --no-build-isolation-package
    --no-build-package --no-binary-package --cache-dir --refresh-package -p --python --python-preference --color
    --allow-insecure-host --directory --project --config-file --from -c --constraints -b --build-constraints
    --overrides --torch-backend --preview-features
""")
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


class UvCall(Struct, kw_only=True):
    options: list[Option]
    start: int  # where its command stands
    target: str  # that command's first word, such as `vllm@0.11.0`
    cwd: str
    tool: bool  # `uvx` or `uv tool run`
    module: bool


class InnerCommand(Struct, kw_only=True):
    """The command behind its prefixes, with the environment and the folder that they give it."""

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


def strip_prefixes(command: Command, read_file: ReadFile = read_small_file) -> InnerCommand:
    inner = InnerCommand(command=command, words=command.argv, env=command.env, cwd=command.cwd)
    for _ in range(_MOST_PREFIXES):
        behind = _strip_one(inner, read_file)
        if behind is None or behind.start >= len(behind.words):
            break
        inner = behind
    return inner


def shebang(path: str | None) -> list[str]:
    """A script's interpreter and its options, without any `env` in front."""
    head = read_small_file(path, _LONGEST_SHEBANG) if path else None
    if not head or not head.startswith(b"#!"):
        return []
    return strip_prefixes(Command(argv=os.fsdecode(head[2:].partition(b"\n")[0]).split(), env={}, cwd="/")).tail


def _strip_one(inner: InnerCommand, read_file: ReadFile) -> InnerCommand | None:
    name = inner.name
    if name == "env":
        return _behind_env(inner)
    if name in ("sudo", "doas"):
        return _behind_sudo(inner)
    if name == "vllm-wrapper":
        return _behind_vllm_wrapper(inner)
    if name in ("uv", "uvx") and (call := _read_uv(inner.words, inner.start, inner.env, inner.cwd)):
        env = _uv_env_files(call, inner.env, read_file) | inner.env
        return structs.replace(inner, start=call.start, cwd=call.cwd, env=env, uv=call)
    if name in _TRANSPARENT:
        with_value, operands = _TRANSPARENT[name]
        return structs.replace(
            inner, start=read_options(inner.words, inner.start + 1, with_value.split())[1] + operands
        )
    return None


def _assignments(words: list[str], at: int) -> tuple[dict[str, str], int]:
    assigned = {}
    while at < len(words) and "=" in words[at]:
        name, _, assigned[name] = words[at].partition("=")
        at += 1
    return assigned, at


def _behind_env(inner: InnerCommand) -> InnerCommand | None:
    options, at = read_options(inner.words, inner.start + 1, _ENV_VALUES, until=("-S", "--split-string"))
    if (text := last_value(options, "-S", "--split-string")) is not None:
        if (pieces := _split_env_string(text)) is None:
            return None
        split = options[-1]
        cluster = [option.name for option in options[:-1] if option.at == split.at]
        return structs.replace(inner, words=[*inner.words[: split.at], *cluster, *pieces, *inner.words[split.end :]])
    lone_dash = inner.words[at : at + 1] == ["-"]
    clears = lone_dash or has_option(options, "-i", "--ignore-environment")
    unset = values_of(options, "-u", "--unset")
    assigned, at = _assignments(inner.words, at + lone_dash)
    kept = {} if clears else {name: value for name, value in inner.env.items() if name not in unset}
    folder = last_value(options, "-C", "--chdir")
    return structs.replace(
        inner,
        start=at,
        env=kept | assigned,
        cwd=os.path.join(inner.cwd, folder) if folder else inner.cwd,
        assign_at=at,
        shadowed=inner.shadowed.union(unset, assigned),
        cleared=inner.cleared or clears,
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


def _behind_sudo(inner: InnerCommand) -> InnerCommand | None:
    options, at = read_options(inner.words, inner.start + 1, _SUDO_VALUES)
    if has_option(options, "-i", "--login", "-s", "--shell"):
        return None
    assigned, at = _assignments(inner.words, at)
    named = ",".join(values_of(options, "--preserve-env")).split(",")
    keeps_all = any(option.name in ("-E", "--preserve-env") and option.value is None for option in options)
    kept = {name: value for name, value in inner.env.items() if keeps_all or name in named}
    sudo = [inner.program() or inner.words[inner.start], "-n"]  # -n: fail rather than ask for a password
    for option in options:
        if option.name in ("-u", "--user", "-g", "--group", "-E", "--preserve-env", "-H"):
            sudo += [option.name] if option.value is None else _spelled(option.name, option.value)
    folder = last_value(options, "-D", "--chdir")
    # Whether sudo lets a new variable through is up to its policy, so none is sent.
    return structs.replace(
        inner,
        start=at,
        env=kept | assigned,
        cwd=os.path.join(inner.cwd, folder) if folder else inner.cwd,
        assign_at=None,
        shadowed=frozenset(assigned),
        cleared=True,
        sudo=sudo,
    )


def _spelled(name: str, value: str) -> list[str]:
    return [f"{name}={value}"] if name.startswith("--") else [name, value]


def _read_uv(words: Sequence[str], start: int, env: Mapping[str, str], cwd: str) -> UvCall | None:
    options, at = read_options(words, start + 1, _UV_VALUES)
    tool = os.path.basename(words[start]) == "uvx"
    if not tool:
        tool = list(words[at : at + 2]) == ["tool", "run"]
        if not tool and list(words[at : at + 1]) != ["run"]:
            return None
        more, at = read_options(words, at + 1 + tool, _UV_VALUES)
        options += more
    if at >= len(words):
        return None
    folder = last_value(options, "--directory") or env.get("UV_WORKING_DIR")
    return UvCall(
        options=options,
        start=at,
        target=words[at],
        cwd=os.path.join(cwd, folder) if folder else cwd,
        tool=tool,
        module=has_option(options, "-m", "--module"),
    )


def _uv_env_files(call: UvCall, env: Mapping[str, str], read_file: ReadFile) -> dict[str, str]:
    """What `--env-file` adds. A later file beats an earlier one, and the real environment beats both."""
    if has_option(call.options, "--no-env-file") or env.get("UV_NO_ENV_FILE", "").lower() in ("1", "true"):
        return {}
    found: dict[str, str] = {}
    for path in " ".join(values_of(call.options, "--env-file") or [env.get("UV_ENV_FILE", "")]).split():
        for line in os.fsdecode(read_file(os.path.join(call.cwd, path)) or b"").splitlines():
            if match := re.match(r"""\s*(?:export\s+)?([\w.]+)\s*=\s*(?:'([^']*)'|"([^"]*)"|([^\s#]\S*|))""", line):
                literal, text = match[2], match[3] or match[4] or ""
                found[match[1]] = literal or _substitute(text, {**found, **env})
    return found


def _substitute(text: str, env: Mapping[str, str]) -> str:
    return re.sub(r"\$(?:\{(\w+)\}|([A-Za-z0-9]+))", lambda match: env.get(match[1] or match[2], ""), text)


def _behind_vllm_wrapper(inner: InnerCommand) -> InnerCommand | None:
    """Its flags are Go's: one dash or two, and each takes a value."""
    words, at = inner.words, inner.start + 2
    if words[at - 1 : at] != ["serve"]:
        return None
    flags = {}
    while at < len(words) and words[at].startswith("-") and words[at] != "--":
        name, equals, value = words[at].lstrip("-").partition("=")
        flags[name] = value if equals else "".join(words[at + 1 : at + 2])
        at += 1 if equals else 2
    if not (url := flags.get("vllm-url", "").rstrip("/")) or inner.sleeper_url:
        return None
    at += words[at : at + 1] == ["--"]
    # Older releases take the command as one string, in `--start-cmd`; the wrapper then counts as the program.
    return structs.replace(inner, start=at if at < len(words) else inner.start, sleeper_url=url)
