"""The whole product on a simulated host: both config files, the wrapper, the daemon and llama-swap."""

import json
import os
import re
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

from tests.support.daemon import running_daemon
from tests.support.http import get_json, request
from tests.support.llama_swap import binary, running_llama_swap
from tests.support.processes import SIDECAR, free_port, read_log, started, wait_for

VALUE = "gpu_memory_utilization"  # in the simulated engine's answer


class Site:
    """Add models, then `start` everything, or `serve`, `run_swap` and `launch` one by one. All ends with the block."""

    def __init__(self, host, **settings):
        self.host, self.folder, self.env = host, host.folder, host.env
        self._stack = ExitStack()
        self.state = Path(os.environ["SIDECAR_STATE_DIR"])
        self.settings_file = Path(os.environ["SIDECAR_CONFIG"])
        self.config_file = Path(os.environ["SIDECAR_SWAP_CONFIG"])
        self.settings, self.config, self.models, self.headers = settings, {}, {}, {}
        self.daemon = self.swap = self.engine = None
        self.first_port = free_port()
        self.write_settings()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        return self._stack.__exit__(*error)

    def enter(self, context):
        return self._stack.enter_context(context)

    @property
    def derived(self):
        return Path(self.settings.get("derived_config") or self.state / "llama-swap.yaml")

    def write_settings(self, **more):
        self.save(self.settings_file, self.settings | more)

    def write_config(self, **more):
        self.save(self.config_file, {"models": self.models, **self.config, **more})

    def save(self, path, content):
        """By rename, as editors do."""
        scratch = path.with_suffix(".new")
        scratch.write_text(content if isinstance(content, str) else json.dumps(content))
        scratch.replace(path)

    def add_model(self, name, *flags, value=0.9, tp=1, weights_mib=4000, **env):
        """Returns the engine's URL. `weights_mib` is for each rank, and with no `value` the flag is left out."""
        port, folder = free_port(), self.host.model(f"model{len(self.models)}", weights_mib * tp)
        words = [self.host.vllm, "serve", folder, "--port", port, "-tp", tp]
        words += ["--gpu-memory-utilization", value] if value else []
        self.models[name] = {
            "cmd": " ".join(map(str, [*words, *flags])),
            "proxy": f"http://127.0.0.1:{port}",
            "env": [f"{variable}={setting}" for variable, setting in env.items()],
        }
        self.write_config()
        return self.models[name]["proxy"]

    def launch(self, name, *, mode=None, output=subprocess.DEVNULL):
        """Starts a model through the wrapper, as llama-swap would."""
        entry = self.models[name]
        env = self.env | dict(variable.split("=", 1) for variable in entry["env"])
        command = [*SIDECAR, "exec", "--model", name, *(["--mode", mode] if mode else []), "--", *entry["cmd"].split()]
        self.engine = self.enter(started(command, env=env, stdout=output, stderr=subprocess.STDOUT))
        return self.engine

    def serve(self, *options, env=None, **more):
        self.daemon = self.enter(running_daemon(*options, env=self.env | (env or {}), **more))
        return self.daemon

    def run_swap(self, config, *options, env=None, port=None):
        self.swap = self.enter(running_llama_swap(binary(), config, *options, env=self.env | (env or {}), port=port))
        return self.swap

    def start(self, *, swap=True, wrapped=True, daemon=True):
        self.write_settings()
        self.write_config()
        port = free_port()
        if daemon:
            self.serve(*["--swap-url", f"http://127.0.0.1:{port}"] * swap, token=self.settings.get("token"))
        if swap:
            config = self.derived if wrapped else self.config_file
            self.until(config.exists, "the derived config")
            self.run_swap(config, port=port)
            self.until(lambda: self.daemon.status()["swap"] == "connected", "the link to llama-swap")

    def start_alone(self, name):
        """With no llama-swap, and its output in engine.log. Returns its URL once it is up or has ended."""
        with (self.folder / "engine.log").open("ab") as log:
            engine = self.launch(name, output=log)
        self.until(lambda: engine.poll() is not None or self.tell(name, "/health") == 200, "the start")
        return self.models[name]["proxy"]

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

    def _has_ended(self, name):
        if not self.swap:
            return self.engine.poll() is not None
        return name not in [each["model"] for each in get_json(f"{self.swap.url}/running", self.headers)["running"]]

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
        """Reloads llama-swap, which stops every model."""
        before = read_log(self.swap.log).count("configuration reloaded")
        self.swap.process.send_signal(signal.SIGHUP)
        self.until(lambda: read_log(self.swap.log).count("configuration reloaded") > before, "the reload")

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
