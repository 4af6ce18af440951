"""A simulated vLLM, started directly and watched from outside."""

import subprocess
from contextlib import contextmanager

from sidecar.core.units import MIB
from sidecar.host.processes import read_process
from tests.support.http import request
from tests.support.processes import free_port, read_log, started, wait_for


class Engine:
    def __init__(self, host, process, port, log_path):
        self.host, self.process, self.port, self._log_path = host, process, port, log_path
        self.url = f"http://127.0.0.1:{port}"

    @property
    def log(self):
        return read_log(self._log_path)

    def serves(self):
        """Waits until it answers or has ended."""
        wait_for(lambda: self.process.poll() is not None or request(f"{self.url}/health")[0] == 200, "the start")
        return self.process.poll() is None

    def held(self, gpu):
        """MiB by process name; the API server is `api`."""
        return {self._name(holding.pid): holding.bytes // MIB for holding in self.host.gpus.holdings(gpu)}

    def _name(self, pid):
        return "api" if pid == self.process.pid else read_process(pid).name.removeprefix("VLLM::")


@contextmanager
def running_engine(host, *arguments, env=None, port=None, program=None):
    port = port or free_port()
    log_path = host.folder / f"engine-{len(list(host.folder.glob('engine-*')))}.log"
    command = [*(program or [host.vllm, "serve"]), *arguments, "--port", port]
    with (
        open(log_path, "wb") as log,
        started(command, env=host.env | (env or {}), stdout=log, stderr=subprocess.STDOUT) as process,
    ):
        yield Engine(host, process, port, log_path)
