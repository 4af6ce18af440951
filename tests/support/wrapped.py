"""Launches through `sidecar exec` on a simulated host, started as llama-swap starts them."""

import json
import os
import shlex
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from sidecar.host.processes import all_pids, read_process
from sidecar.state.store import Store
from tests.support.http import complete, request
from tests.support.processes import SIDECAR, free_port, read_log, started, wait_for

EXEC = [*SIDECAR, "exec"]
SHORTEST_TIMEOUT = 15  # llama-swap's; the waits then get a quarter of it
LONG_TIMEOUT = 600

# Stands in for llama.cpp: it takes its memory at once, and says 503 until its `gate` file exists.
_SERVER = """\
import http.server, os, sys
from sidecar.sim.gpus import SimGpus
option = lambda name: sys.argv[sys.argv.index(name) + 1]
SimGpus().allocate(SimGpus().visible()[0], int(option("--mib")) << 20)
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if os.path.exists(option("--gate")) else 503)
        self.end_headers()
    def log_message(self, *_):
        pass
http.server.HTTPServer(("127.0.0.1", int(option("--port"))), Handler).serve_forever()
"""


def shell_words(words):
    return shlex.join(map(str, words))


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def children_of(pid):
    processes = filter(None, map(read_process, all_pids()))
    return [each.id for each in processes if [parent.pid for parent in each.ancestors[:1]] == [pid]]


def port_of(command):
    return command[command.index("--port") + 1] if "--port" in command else None


def url_of(command):
    return f"http://127.0.0.1:{port_of(command)}"


class Running:
    def __init__(self, process, url, log_path):
        self.process, self.url, self._log_path = process, url, log_path

    @property
    def log(self):
        return read_log(self._log_path)

    @property
    def said(self):
        """The wrapper's own lines."""
        return "\n".join(line for line in self.log.splitlines() if line.startswith("sidecar: "))

    def says(self, text):
        wait_for(lambda: text in self.said or self.process.poll() is not None, repr(text))
        assert text in self.said, self.log

    def serves(self):
        wait_for(lambda: self.process.poll() is not None or request(f"{self.url}/health")[0] == 200, "the start")
        assert self.process.poll() is None, self.log
        return self

    def answer(self):
        status, text = complete(self.serves().url)
        assert status == 200, self.log
        return json.loads(text)

    @property
    def fraction(self):
        return self.answer()["gpu_memory_utilization"]


class Site(ExitStack):
    """A host with the files around it. Probing is off unless a test turns it on."""

    def __init__(self, host):
        super().__init__()
        self.host, self.folder = host, host.folder
        self.state = Path(os.environ["SIDECAR_STATE_DIR"])
        self.config = Path(os.environ["SIDECAR_SWAP_CONFIG"])
        self.store = self.enter_context(closing(Store(str(self.state))))
        self.model = host.model("small", weights_mib=1024)
        self.settings("probe: false")
        self.configure()

    def settings(self, text):
        Path(os.environ["SIDECAR_CONFIG"]).write_text(text)

    def configure(self, timeout=LONG_TIMEOUT, **rest):
        self.config.write_text(json.dumps({"healthCheckTimeout": timeout, **rest}))

    def vllm(self, fraction, *options, port=None):
        value = ("--gpu-memory-utilization", fraction)
        return [self.host.vllm, "serve", self.model, *value, *options, "--port", port or free_port()]

    def llama_cpp(self, mib, gate):
        server = write_program(self.folder / "server.py", _SERVER)
        program = self.folder / "llama-server"
        if not program.exists():
            write_program(program, f'#!/bin/sh\nexec {shell_words([sys.executable, server])} "$@"\n')
        return [program, "--mib", mib, "--gate", gate, "--port", free_port()]

    def script(self, *lines):
        return write_program(self.folder / f"start-{os.urandom(4).hex()}.sh", "\n".join(["#!/bin/sh", *lines, ""]))

    def start(self, command, url=None, **env):
        log_path = self.folder / f"{os.urandom(4).hex()}.log"
        with log_path.open("wb") as log:
            env = self.host.env | {name: str(value) for name, value in env.items()}
            process = self.enter_context(started(command, env=env, stdout=log, stderr=subprocess.STDOUT))
        self.callback(_kill_group, process)
        return Running(process, url or url_of(command), log_path)

    def launch(self, model, command, url=None, **env):
        return self.start([*EXEC, "--model", model, "--", *command], url, **env)

    def record(self, model):
        return next(iter(self.store.launches(model)), None)

    def launched(self, model):
        """Waits until the model's wrapper has let it go."""
        return wait_for(lambda: (record := self.record(model)) and record.launched and record, f"{model}'s launch")

    def holders(self, model, gpu=0):
        return self.launched(model).plan.gpus[gpu].holders


def _kill_group(process):
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, 9)
