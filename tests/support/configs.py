"""llama-swap configs for tests: the recorded loader cases, and configs given as text."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

from sidecar.swap.config import config_from_texts


def _case(path):
    env = path.with_suffix(".env")
    lines = env.read_text().splitlines() if env.exists() else []
    answer = json.loads(path.with_suffix(".json").read_text(encoding="utf-8"))
    return SimpleNamespace(path=path, env=dict(line.split("=", 1) for line in lines), **{"models": None, **answer})


CASES = {path.stem: _case(path) for path in sorted((Path(__file__).parents[1] / "data/loader").glob("*.yaml"))}
VALID = [name for name, case in CASES.items() if case.models is not None and name != "yaml-numeric-model-id"]


def load(text, **env):
    return config_from_texts({"config.yaml": text}, env)


def answer_of(config):
    return {
        model: {"argv": entry.argv, "env": entry.env, "proxy": entry.proxy, "aliases": entry.aliases}
        for model, entry in config.models.items()
    }


def write_program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!{sys.executable} -I\n{body}")
    path.chmod(0o755)
    return path
