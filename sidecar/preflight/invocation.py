"""What the wrapper was given. Standard library only, so that it works when all else is broken."""

import os

OPTIONS = ("--model", "--mode", "--config", "--swap-config")


class Invocation:
    def __init__(self, arguments: list[str]) -> None:
        self.options: dict[str, str] = {}
        self.mistake: str | None = None
        at = 0
        while at < len(arguments) and arguments[at].startswith("-") and arguments[at] != "--":
            name, equals, value = arguments[at].partition("=")
            if not equals and arguments[at + 1 : at + 2] not in ([], ["--"]):
                at, value = at + 1, arguments[at + 1]
            if name not in OPTIONS:
                self.mistake = f"`sidecar exec` has no option {name}"
            self.options[name] = value
            at += 1
        if arguments[at : at + 1] != ["--"] and self.mistake and "--" in arguments[at:]:
            at = arguments.index("--", at)
        self.argv = arguments[at + 1 :] if arguments[at : at + 1] == ["--"] else arguments[at:]
        # Not os.environ: under the C locale, Python has added LC_CTYPE to that.
        self.env = _environment("self") or dict(os.environ)
        self.pid = os.getpid()
        self.parent = os.getppid()

    def swap_path(self) -> str | None:
        """llama-swap's own PATH, if it is what started the wrapper."""
        program = _read(f"/proc/{self.parent}/cmdline").partition(b"\0")[0]
        return _environment(str(self.parent)).get("PATH") if is_llama_swap(os.fsdecode(program)) else None

    def program(self, first_path: str | None) -> str | None:
        """The file to run: a bare name is looked for on `first_path`, and then on our own PATH."""
        name = self.argv[0]
        if "/" in name:
            return name
        folders = [*(first_path.split(":") if first_path else ()), *self.env.get("PATH", os.defpath).split(":")]
        paths = (os.path.join(folder or ".", name) for folder in folders)
        return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)


def is_llama_swap(program: str) -> bool:
    """Release builds have names such as llama-swap-linux-amd64."""
    name = os.path.basename(program)
    return name.startswith(("llama-swap", "llama_swap")) and "sidecar" not in name


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _environment(process: str) -> dict[str, str]:
    pairs = (os.fsdecode(entry).partition("=") for entry in _read(f"/proc/{process}/environ").split(b"\0"))
    return {name: value for name, equals, value in pairs if name and equals}
