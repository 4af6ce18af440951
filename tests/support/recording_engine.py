"""An installed "engine" that prints what it received, and the calls that lead from a command to it."""

import json
import os
import shlex
import subprocess
import sys
import venv

from sidecar.core.launches import Changes, Command
from sidecar.core.readings import Gpu
from sidecar.core.settings import ModelSettings
from sidecar.launch.guard import GuardFiles
from sidecar.launch.shapes import resolve, rewrite
from sidecar.state.store import Store

RECORDER = "import json, os, sys\nprint(json.dumps({'argv': sys.argv[1:], 'env': dict(os.environ)}))\n"
GUARD = GuardFiles("/state/guard", "/host/state/guard")
EVERYTHING = Changes(utilization=0.8, env={"NCCL_BUFFSIZE": "1024"}, guard="full")


def cards(*names):
    names = ["RTX 3090"] * names[0] if isinstance(names[0], int) else names
    return [
        Gpu(index=index, uuid=f"GPU-{'abcdefgh'[index] * 8}-0", name=name, total=24 << 30, free=24 << 30)
        for index, name in enumerate(names)
    ]


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def install(prefix, version="0.20.2"):
    """A virtual environment with `vllm`, `sglang` and `llama-server`."""
    venv.create(prefix, symlinks=True)
    site = prefix / "lib" / f"python{sys.version_info[0]}.{sys.version_info[1]}" / "site-packages"
    for module in ("vllm/entrypoints/openai/api_server.py", "sglang/launch_server.py"):
        write_program(site / module, RECORDER)
    for name, number in (("vllm", version), ("sglang", "0.5.10")):
        (site / name / "__init__.py").touch()
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {number}\n"
        write_program(site / f"{name}-{number}.dist-info" / "METADATA", metadata)
    for name in ("vllm", "llama-server"):
        write_program(prefix / "bin" / name, f"#!{prefix}/bin/python\n{RECORDER}")
    return prefix


def write_model(folder):
    folder.mkdir(parents=True)
    shape = {"num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 8, "hidden_size": 512}
    (folder / "config.json").write_text(json.dumps({**shape, "vocab_size": 1000, "max_position_embeddings": 4096}))
    (folder / "model.safetensors").write_bytes(bytes(4096))
    return folder


def command(line, cwd="/", *, path=(), **env):
    """`path` holds folders that come before this process's own PATH."""
    argv = shlex.split(line) if isinstance(line, str) else [*map(str, line)]
    env = {"PATH": ":".join([*map(str, path), os.environ["PATH"]])} | {name: str(value) for name, value in env.items()}
    return Command(argv=argv, env=env, cwd=str(cwd))


def resolved(command, gpus=2, store=None, may_run=True, **settings):
    gpus = cards(gpus) if isinstance(gpus, int) else gpus
    settings = ModelSettings(gpus=settings.pop("set_gpus", None), **settings)
    return resolve(command, settings, gpus, store or Store(None), may_run=may_run)


def rewritten(command, changes=EVERYTHING, guard=GUARD, **settings):
    launch = resolved(command, **settings)
    return rewrite(command, ModelSettings(gpus=settings.pop("set_gpus", None), **settings), launch, changes, guard)


def start(command, new):
    return subprocess.run(
        new.argv, env=command.env | new.env, cwd=command.cwd, capture_output=True, text=True, timeout=90
    )


def received(command, changes=EVERYTHING, guard=GUARD, **settings):
    """Runs the rewritten command, and gives the engine's arguments and environment."""
    done = start(command, rewritten(command, changes, guard, **settings))
    assert done.returncode == 0, done.stderr
    answer = json.loads(done.stdout.splitlines()[-1])
    return answer["argv"], answer["env"]


def fractions(argv, flag="--gpu-memory-utilization"):
    """Each value that the flag is given."""
    words = [part for word in argv for part in (word.split("=", 1) if word.startswith(flag) else [word])]
    return [float(words[at + 1]) for at, word in enumerate(words) if word == flag]
