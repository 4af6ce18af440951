"""The arguments and the environment of `sidecar exec`. Standard library only, so it works when all else is broken."""

import os

OPTIONS = ("--model", "--mode", "--config", "--swap-config")

_GLOBAL_OPTIONS = ("--config", "--swap-config")
_CHILD_FAULTS_FIELD = 8


def exec_arguments(words: list[str]) -> list[str] | None:
    """The words that follow `sidecar`, without `exec`. None if they are another command."""
    at = 0
    while at < len(words) and words[at].partition("=")[0] in _GLOBAL_OPTIONS:
        at += 1 if "=" in words[at] else 2
    return words[:at] + words[at + 1 :] if words[at : at + 1] == ["exec"] else None


def read_exec_options(words: list[str], path: str) -> tuple[dict[str, str], list[str]]:
    """The options, known or not, and the command. The `--` between them may be left out. `path` is a PATH."""
    options: dict[str, str] = {}
    at, name = 0, None
    while at < len(words) and words[at] != "--":
        word, at = words[at], at + 1
        if word.startswith("-"):
            name, equals, value = word.partition("=")
            if not equals and words[at : at + 1] not in ([], ["--"]):
                at, value = at + 1, words[at]
            options[name] = value
        elif name and "--" in words[at:] and (options.keys() - OPTIONS or not find_on_path(word, path)):
            options[name] += f" {word}"  # ${MODEL_ID} is not quoted, and an ID may hold spaces
        else:
            return options, words[at - 1 :]
    return options, words[at + 1 :]


class Invocation:
    def __init__(self, arguments: list[str]) -> None:
        # Not os.environ: under the C locale, Python has added LC_CTYPE to that.
        received = _environment("self")
        self.env = dict(os.environ) if received is None else received
        self.pid = os.getpid()
        self.parent = os.getppid()
        self.reaped_by_parent = reaped_by(self.parent)
        self.options, self.argv = read_exec_options(arguments, self._own_path())
        unknown = [name for name in self.options if name not in OPTIONS]
        self.mistake = f"`sidecar exec` has no option {unknown[-1]}" if unknown else None

    def swap_path(self) -> str | None:
        """llama-swap's own PATH, if it is what started the wrapper."""
        program = (_read(f"/proc/{self.parent}/cmdline") or b"").partition(b"\0")[0]
        env = _environment(str(self.parent)) if is_llama_swap(os.fsdecode(program)) else None
        return env.get("PATH") if env else None

    def program(self, first_path: str | None) -> str | None:
        """The file to run: a bare name is looked for on `first_path`, and then on our own PATH."""
        name = self.argv[0]
        if "/" in name:
            return name
        return (find_on_path(name, first_path) if first_path else None) or find_on_path(name, self._own_path())

    def _own_path(self) -> str:
        return self.env.get("PATH", os.defpath)


def is_llama_swap(program: str) -> bool:
    """Release builds have names such as llama-swap-linux-amd64."""
    name = os.path.basename(program)
    return name.startswith(("llama-swap", "llama_swap")) and "sidecar" not in name


def reaped_by(pid: int) -> bytes | None:
    """The page faults of a process's finished children, which rise with each one, however briefly it ran."""
    fields = (_read(f"/proc/{pid}/stat") or b"").rpartition(b")")[2].split()
    return fields[_CHILD_FAULTS_FIELD] if len(fields) > _CHILD_FAULTS_FIELD else None


def find_on_path(name: str, path: str, cwd: str = ".") -> str | None:
    """The executable file that `name` stands for in the folder `cwd`."""
    files = (os.path.join(cwd, folder, name) for folder in ([""] if "/" in name else path.split(":")))
    return next((file for file in files if os.path.isfile(file) and os.access(file, os.X_OK)), None)


def _read(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return None


def _environment(process: str) -> dict[str, str] | None:
    if (raw := _read(f"/proc/{process}/environ")) is None:
        return None
    env: dict[str, str] = {}
    for entry in map(os.fsdecode, raw.split(b"\0")):
        if (at := entry.find("=", 1)) > 0:
            env.setdefault(entry[:at], entry[at + 1 :])  # of two with one name, `getenv` finds the first
    return env
