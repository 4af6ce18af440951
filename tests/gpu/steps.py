"""What the tests on one card do with a machine."""

import json
import re
import shlex
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

from tests.support.daemon import running_daemon
from tests.support.http import request
from tests.support.llama_swap import running_llama_swap
from tests.support.processes import SIDECAR, free_port, free_ports, read_log, run_sidecar, started, wait_for


def write_config(machine, **commands):
    models = {
        name: {"cmd": shlex.join(argv), "useModelName": "m", "proxy": "http://127.0.0.1:${PORT}"}
        for name, argv in commands.items()
    }
    machine.config.write_text(json.dumps({"healthCheckTimeout": 300, "startPort": free_ports(2), "models": models}))


@contextmanager
def launched(machine, *arguments, wrapped=True):
    port = free_port()
    url, log = f"http://127.0.0.1:{port}", machine.config.with_name(f"engine-{port}.log")
    command = [*([*SIDECAR, "exec", "--model", "m", "--"] if wrapped else []), *machine.command(port, *arguments)]
    with (
        log.open("wb") as output,
        started(command, env=machine.env, stdout=output, stderr=subprocess.STDOUT) as process,
    ):
        wait_for(lambda: process.poll() is not None or request(f"{url}/health")[0] == 200, "the start", 300)
        yield SimpleNamespace(url=url, process=process, serves=process.poll() is None, log=lambda: read_log(log))
    wait_for(lambda: not machine.gpu().holders, "the memory to come back")


def kv_tokens(log):
    return int(re.findall(r"KV cache size: ([\d,]+) tokens", log)[-1].replace(",", ""))


def show(text, pattern="sidecar"):
    print("", *(line[:400] for line in text.splitlines() if re.search(pattern, line)), sep="\n")


def plan_of(machine, *options):
    return json.loads(run_sidecar("plan", "m", "--json", *options, env=machine.env).stdout)


def unload(swap, daemon):
    assert request(f"{swap.url}/api/models/unload/m", {})[0] == 200
    daemon.until(lambda: daemon.model("m")["launch"]["seen"]["ended"], "the end of the launch")


@contextmanager
def under_the_daemon(machine, binary):
    derived = machine.config.with_name("derived.yaml")
    assert run_sidecar("render", "-o", derived, env=machine.env).returncode == 0
    with (
        running_llama_swap(binary, derived, env=machine.env) as swap,
        running_daemon("--swap-url", swap.url, env=machine.env) as daemon,
    ):
        daemon.until(lambda: daemon.status()["swap"] == "connected", "llama-swap")
        try:
            yield swap, daemon
        finally:
            show(daemon.output(), "")
            print(run_sidecar("why", "m", env=machine.env).stdout)
