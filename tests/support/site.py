"""The `site` fixture: a simulated host on which the wrapper and the daemon can be started."""

import json
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.daemon import running_daemon
from tests.support.processes import SIDECAR, free_port, started


class Site:
    """A simulated host with both config files. What it starts ends with the test."""

    def __init__(self, host, stack):
        self.host, self._stack = host, stack
        self.state = Path(os.environ["SIDECAR_STATE_DIR"])
        self.settings_file = Path(os.environ["SIDECAR_CONFIG"])
        self.config_file = Path(os.environ["SIDECAR_SWAP_CONFIG"])
        self.models = {}
        self.first_port = free_port()
        self.write_settings()

    def enter(self, context):
        return self._stack.enter_context(context)

    def write_settings(self, **settings):
        self.save(self.settings_file, {"sample_interval": 0.2, "probe": False, **settings})

    def write_config(self, **top):
        self.save(self.config_file, {"models": self.models, **top})

    def save(self, path, content):
        """By rename, as editors do."""
        scratch = path.with_suffix(".new")
        scratch.write_text(content if isinstance(content, str) else json.dumps(content))
        scratch.replace(path)

    def add_model(self, name, *flags, env=()):
        port = free_port()
        folder = self.host.model(f"model{len(self.models)}", 4000)
        command = [self.host.vllm, "serve", folder, "--port", port, *flags]
        url = f"http://127.0.0.1:{port}"
        self.models[name] = {"cmd": " ".join(map(str, command)), "proxy": url, "env": list(env)}
        self.write_config()
        return url

    def launch(self, name, *, mode="fit", output=subprocess.DEVNULL):
        """Starts a model through the wrapper, as llama-swap would."""
        entry = self.models[name]
        env = self.host.env | dict(variable.split("=", 1) for variable in entry["env"])
        command = [*SIDECAR, "exec", "--model", name, "--mode", mode, "--", *entry["cmd"].split()]
        return self.enter(started(command, env=env, stdout=output, stderr=subprocess.STDOUT))

    def serve(self, *options, env=None, **more):
        return self.enter(running_daemon(*options, env=self.host.env | (env or {}), **more))


@pytest.fixture
def site(sim, monkeypatch):
    for name in ("SIDECAR_TOKEN", "NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"):
        monkeypatch.delenv(name, raising=False)
    with ExitStack() as stack:
        yield Site(sim(2), stack)
