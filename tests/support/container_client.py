"""A stand-in for `docker` and `podman`. It logs each call, and "runs" a container as a plain process.

It is started as a program. `world.json` beside the link that started it holds its images and its behaviour.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path


def install(folder, images=None, **world):
    """Writes `docker`, `podman` and a `sudo` that resets the environment, and returns a reader of the calls."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "world.json").write_text(json.dumps({"images": images or {}, **world}))
    for name in ("docker", "podman", "sudo"):
        (folder / name).write_text(f"#!{sys.executable} -IS\n{Path(__file__).read_text()}")
        (folder / name).chmod(0o755)
    log = folder / "calls"
    log.touch()
    return lambda: [json.loads(line) for line in log.read_text().splitlines()]


def run(words, images):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("-e", "--env", action="append", default=[])
    parser.add_argument("-v", "--volume", action="append", default=[])
    parser.add_argument("--rm", action="store_true")
    for name in ("--entrypoint", "--name", "--label", "--gpus", "--device", "--pull", "--network", "--runtime", "-p"):
        parser.add_argument(name)
    parser.add_argument("image")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    call = parser.parse_args(words)
    config = next(image["Config"] for name, image in images.items() if call.image in (name, image["Id"]))
    entries = [entry if "=" in entry else f"{entry}={os.environ[entry]}" for entry in config["Env"] + call.env]
    env = dict(entry.split("=", 1) for entry in entries) | {"MOUNTS": json.dumps(call.volume)}
    if call.entrypoint:
        argv = [call.entrypoint, *call.command]
    else:
        argv = (config["Entrypoint"] or []) + (call.command or config["Cmd"] or [])
    os.execvpe(argv[0], argv, env)


def main():
    program, words = Path(sys.argv[0]), sys.argv[1:]
    world = json.loads((program.parent / "world.json").read_text())
    with open(program.parent / "calls", "a") as log:
        print(json.dumps([program.name, *words]), file=log)
    if program.name == "sudo":
        words = words[words[0] == "-n" :]
        os.execvpe(words[0], words, {"PATH": os.environ["PATH"]})
    if world.get("hangs"):
        time.sleep(170)
    elif words[:2] == ["image", "inspect"]:
        print(json.dumps([world["images"][words[2]]]))
    elif words[0] == "info":
        print(world["runtime"])
    else:
        run(words[1:], world["images"])


if __name__ == "__main__":
    main()
