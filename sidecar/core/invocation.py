"""What the wrapper was given. Standard library only, so that it works when all else is broken."""

import os

OPTIONS = ("--model", "--mode", "--config", "--swap-config")

_CHILD_FAULTS_FIELD = 8


class Invocation:
    def __init__(self, arguments: list[str]) -> None:
        # Not os.environ: under the C locale, Python has added LC_CTYPE to that.
        received = _environment("self")
        self.env = dict(os.environ) if received is None else received
        self.pid = os.getpid()
        self.parent = os.getppid()
        self.reaped_by_parent = reaped_by(self.parent)
        self.options: dict[str, str] = {}
        self.mistake: str | None = None
        self.argv = self._read_options(arguments)

    def _read_options(self, words: list[str]) -> list[str]:
        """Returns the command. The `--` before it may be left out."""
        at, name = 0, None
        while at < len(words) and words[at] != "--":
            word, at = words[at], at + 1
            if word.startswith("-"):
                name, equals, value = word.partition("=")
                if not equals and words[at : at + 1] not in ([], ["--"]):
                    at, value = at + 1, words[at]
                self.options[name] = value
                if name not in OPTIONS:
                    self.mistake = f"`sidecar exec` has no option {name}"
            elif name and "--" in words[at:] and (self.mistake or not _on_path(word, self._own_path())):
                self.options[name] += f" {word}"  # ${MODEL_ID} is not quoted, and an ID may hold spaces
            else:
                return words[at - 1 :]
        return words[at + 1 :]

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
        return (_on_path(name, first_path) if first_path else None) or _on_path(name, self._own_path())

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


def _on_path(name: str, path: str) -> str | None:
    files = [name] if "/" in name else (os.path.join(folder or ".", name) for folder in path.split(":"))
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
