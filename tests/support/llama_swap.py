"""llama-swap on loopback: the real one where there is one, else its stand-in."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

from tests.support.http import request
from tests.support.processes import free_port, read_log, started, wait_for


def binary():
    return os.environ.get("LLAMA_SWAP") or shutil.which("llama-swap")


@contextmanager
def running_llama_swap(binary, config, *options, env=None, port=None):
    """Yields its `url`, `process` and `log` file."""
    address = f"127.0.0.1:{port or free_port()}"
    url, log = f"http://{address}", config.with_name(f"{config.name}.log")
    command = [binary, "-config", config, "-listen", address, *options]
    with log.open("ab") as output, started(command, env=env, stdout=output, stderr=subprocess.STDOUT) as process:
        wait_for(lambda: process.poll() is not None or request(f"{url}/health")[0] == 200, "llama-swap")
        assert process.poll() is None, read_log(log)
        yield SimpleNamespace(url=url, process=process, log=log)
