"""The whole product on a simulated host: `sidecar serve`, and real llama-swap or the bare wrapper."""

import json
import re
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

from tests.support.daemon import running_daemon
from tests.support.http import get_json, request
from tests.support.llama_swap import running_llama_swap
from tests.support.processes import SIDECAR, free_port, started, wait_for

VALUE = "gpu_memory_utilization"  # in the simulated engine's answer


class Deployment(ExitStack):
    """Add models, then `start`. What it starts ends with its block."""

    def __init__(self, host, folder, find_swap):
        super().__init__()
        self.host, self.folder, self._find_swap = host, folder, find_swap
        self.state, self.derived = folder / "state", folder / "derived.yaml"
        self.config_file, self.settings_file = folder / "llama-swap.yaml", folder / "settings.yaml"
        self.env = host.env | {
            "SIDECAR_STATE_DIR": str(self.state),
            "SIDECAR_CONFIG": str(self.settings_file),
            "SIDECAR_SWAP_CONFIG": str(self.config_file),
        }
        self.models, self.config, self.headers = {}, {}, {}
        self.settings = {"derived_config": str(self.derived), "sample_interval": 0.5}
        self.daemon = self.swap = self.engine = None

    def add(self, name, *flags, value=0.9, tp=1, weights_mib=4000, **env):
        """Returns the model's entry. `weights_mib` is for each rank."""
        port, folder = free_port(), self.host.model(name, weights_mib * tp)
        words = [self.host.vllm, "serve", folder, "--port", port, "-tp", tp, "--gpu-memory-utilization", value, *flags]
        self.models[name] = {
            "cmd": " ".join(map(str, words)),
            "proxy": f"http://127.0.0.1:{port}",
            "env": [f"{variable}={setting}" for variable, setting in env.items()],
        }
        return self.models[name]

    def write(self):
        self.settings_file.write_text(json.dumps(self.settings))
        self.config_file.write_text(json.dumps({"models": self.models, **self.config}))

    def start(self, *, swap=True, wrapped=True, daemon=True):
        self.write()
        port = free_port()
        options = ["--swap-url", f"http://127.0.0.1:{port}"] if swap else []
        if daemon:
            self.daemon = self.enter_context(running_daemon(*options, env=self.env, token=self.settings.get("token")))
        if swap:
            config = self.derived if wrapped else self.config_file
            self.until(config.exists, "the derived config")
            self.swap = self.enter_context(running_llama_swap(self._find_swap(), config, env=self.env, port=port))
            self.until(lambda: self.daemon.status()["swap"] == "connected", "the link to llama-swap")

    def until(self, condition, what="the condition", seconds=90):
        return self.daemon.until(condition, what, seconds) if self.daemon else wait_for(condition, what, seconds)

    def lasts(self, seconds):
        """Returns once the daemon has watched for that long."""
        ends = self.daemon.status()["time"] + seconds
        self.until(lambda: (status := self.daemon.status())["time"] - status["sample_age"] > ends, "the samples")

    def ask(self, name):
        """The answer to a completion, or None if the model did not start or failed it."""
        url = self.swap.url if self.swap else self.start_alone(name)
        status, text = request(f"{url}/v1/completions", {"model": name, "prompt": "Hello"}, self.headers)
        if status == 200:
            return json.loads(text)
        self.until(lambda: self._has_ended(name), "the failed engine to end")
        return None

    def tell(self, name, path):
        """Calls the engine's own port."""
        return request(self.models[name]["proxy"] + path)[0]

    def unload(self):
        if self.swap:
            assert request(f"{self.swap.url}/api/models/unload", {}, self.headers)[0] == 200
        else:
            self.engine.terminate()
            self.engine.wait()

    def reload(self):
        """Which makes llama-swap stop every model."""
        before = self.swap.log.read_text().count("configuration reloaded")
        self.swap.process.send_signal(signal.SIGHUP)
        self.until(lambda: self.swap.log.read_text().count("configuration reloaded") > before, "the reload")

    def launches(self, name):
        """Oldest first."""
        return self.daemon.get(f"/launches?model={name}")["launches"][::-1]

    def seen(self, name, field):
        """Waits until the model's latest launch has that on record."""
        return self.until(lambda: self.launches(name)[-1]["seen"][field], f"{field} of {name}")

    def plan(self, name):
        return self.daemon.get(f"/plan/{name}")

    def alert(self, kind):
        return self.until(lambda: self.daemon.alerts(kind), f"a {kind} alert")[0]

    def opened(self):
        """The kind of every alert that has ever opened."""
        return re.findall(r"Alert \((\w+)\)", self.daemon.output())

    def _has_ended(self, name):
        if not self.swap:
            return self.engine.poll() is not None
        return name not in [each["model"] for each in get_json(f"{self.swap.url}/running", self.headers)["running"]]

    def start_alone(self, name):
        """Through the wrapper, with no llama-swap. Returns its URL once it is up or has ended."""
        entry = self.models[name]
        env = self.env | dict(variable.split("=", 1) for variable in entry["env"])
        command = [*SIDECAR, "exec", "--model", name, "--", *entry["cmd"].split()]
        with Path(self.folder, "engine.log").open("ab") as log:
            self.engine = self.enter_context(started(command, env=env, stdout=log, stderr=subprocess.STDOUT))
        self.until(lambda: self.engine.poll() is not None or self.tell(name, "/health") == 200, "the start")
        return entry["proxy"]
