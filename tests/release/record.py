"""How `tests/data/release` was made. The files are commit f28ba31's own, so never make them with a later commit.

Install that commit in /srv/sidecar, copy `tests/` to an empty folder, and run there, with llama-swap on PATH:

    /srv/sidecar/bin/python -m tests.release.record
"""

import json
import os
import shutil
from pathlib import Path

from sidecar.sim.host import SimHost
from tests.release import surface
from tests.release.hosts import CARDS, DATA, RECORDED_ROOT, STORED, Host, restored
from tests.support.daemon import running_daemon
from tests.support.http import complete, get_json, request
from tests.support.llama_swap import running_llama_swap
from tests.support.processes import free_port

CONFIGS = {
    "desktop": """\
  chat:
    cmd: ${vllm} ${models}/chat --port ${PORT} --gpu-memory-utilization 0.92
    aliases: [gpt-4o-mini]
  small:
    cmd: ${vllm} ${models}/small --port ${PORT} --gpu-memory-utilization 0.4
  huge:
    cmd: ${vllm} ${models}/huge --port ${PORT}
""",
    "eight-cards": """\
  big:
    cmd: ${vllm} ${models}/big --port ${PORT} -tp 8 --gpu-memory-utilization 0.9
    env: [SIM_STEP_SECONDS=1]
""",
    "server": """\
  edge:  # runs out of memory under load
    cmd: ${vllm} ${models}/edge --port ${PORT} --gpu-memory-utilization 0.9889
    env: ["SIM_LOAD_MIB=151,224,454"]
  pair:  # has stray contexts that no guard removes
    cmd: ${vllm} ${models}/pair --port ${PORT} -tp 2 --gpu-memory-utilization 0.98
    env: [SIM_STRAY_MIB=600, SIM_STEP_SECONDS=1]
  clean:
    cmd: ${vllm} ${models}/clean --port ${PORT}
    env: [CUDA_VISIBLE_DEVICES=1]
""",
}
REQUESTS = {  # the last model is running when the status is saved
    "desktop": ["small", "huge", "chat"],
    "eight-cards": ["big", "big"],
    "server": ["clean", "edge", "edge", "pair", "pair"],
}


def write_configs(host):
    macros = f"macros:\n  vllm: {host.sim.vllm} serve\n  models: {host.sim.folder}/models\n"
    (host.root / "llama-swap.yaml").write_text(f"startPort: 24100\n{macros}models:\n{CONFIGS[host.name]}")
    (host.root / "settings.yaml").write_text("sample_interval: 0.5\n")


def use(host):
    """Sends each request through llama-swap, and returns the daemon's status after the last."""
    port, derived = free_port(), host.root / "state/llama-swap.yaml"
    with running_daemon("--swap-url", f"http://127.0.0.1:{port}", env=host.env) as daemon:
        daemon.until(derived.exists)
        with running_llama_swap(shutil.which("llama-swap"), derived, env=host.env, port=port) as swap:
            daemon.until(lambda: daemon.status()["swap"] == "connected")
            for model in REQUESTS[host.name]:
                request(f"{swap.url}/api/models/unload", {})
                field = "served" if complete(swap.url, model)[0] == 200 else "cause"
                daemon.until(lambda model=model, field=field: daemon.model(model)["launch"]["seen"][field])
                print(host.name, model, field, flush=True)
            status = get_json(f"{daemon.url}/status")
            request(f"{swap.url}/api/models/unload", {})
            daemon.until(lambda: all(each["seen"]["ended"] for each in daemon.get("/launches")["launches"]))
            return status, daemon.get("/launches")["launches"], daemon.get("/launches/1")


def save_units(host):
    units = host.root / "root/etc/systemd/system"
    units.mkdir(parents=True)
    command = f"/usr/local/bin/llama-swap -config {host.root}/llama-swap.yaml -listen 127.0.0.1:24099"
    (units / "llama-swap.service").write_text(f"[Service]\nUser=root\nExecStart={command}\n")
    result = host.run("install", "--yes", "--system", "--root", host.root / "root")
    assert result.returncode == 0, result
    shutil.copytree(units, DATA / "units", symlinks=False, ignore=shutil.ignore_patterns("*.wants"))


def record(name):
    root = Path(RECORDED_ROOT)
    root.mkdir()
    os.chdir(root)
    with SimHost(root / "host", CARDS[name]) as sim:
        host = Host(name, root, sim)
        host.stored("state").mkdir(parents=True)
        host.add_holders()
        write_configs(host)
        for file, value in zip(("status", "launches", "first-launch"), use(host), strict=True):
            host.stored(f"{file}.json").write_text(json.dumps(value) + "\n")
        host.run("snapshot", "-o", host.stored("snapshot.json"))
        plans = host.run("plan", "--json", "--snapshot", host.stored("snapshot.json")).stdout
        host.stored("plans.json").write_text(plans)
        assert not (root / "state/state.db-wal").exists()
        for file in STORED:
            shutil.copyfile(root / file, host.stored(file))
        if name == "desktop":
            save_units(host)
    os.chdir("/")
    shutil.rmtree(root)


if __name__ == "__main__":
    for name in CARDS:
        record(name)
    with restored("server") as server:
        offered = {"commands": surface.commands(), "answers": surface.answers(server)}
    (DATA / "surface.json").write_text(json.dumps(offered, indent=0) + "\n")
