"""llama-swap as a service of the guest, and what its owner does with it."""

import json

from tests.systemd.guest import GPUS, MODEL, USER, VLLM

SWAP_PORT, DAEMON_PORT = 18080, 19477
ENGINE = f"{VLLM} serve {MODEL} --gpu-memory-utilization 0.9"  # too much beside the guest's desktop

_CLEAR = f"""
for scope in --system "--user --machine={USER}@.host"; do
    systemctl $scope stop 'llama-swap*' 'test-*'
done
rm -rf /etc/systemd/system/llama-swap* /etc/systemd/system/*.wants/llama-swap* /etc/llama-swap* /srv/swap
rm -rf /var/lib/llama-swap-sidecar /home/{USER}/.config /home/*/.local/state /root/.local/state
for scope in --system "--user --machine={USER}@.host"; do
    systemctl $scope daemon-reload
    systemctl $scope reset-failed
done
chmod a+rwx {GPUS}
"""


class Service:
    def __init__(self, guest, for_user):
        self.guest, self.for_user = guest, for_user
        self.owner = USER if for_user else None  # who manages the units
        self.units = f"/home/{USER}/.config/systemd/user" if for_user else "/etc/systemd/system"
        self.name, self.config = "llama-swap.service", "/srv/swap/config.yaml"
        self.url, self.key = f"http://127.0.0.1:{SWAP_PORT}", None

    def clear(self):
        self.guest.sh(_CLEAR)

    def write_config(self, models=None, **top):
        commands = models or {"m": f"{ENGINE} --port ${{PORT}}"}
        entries = {name: {"cmd": command, "proxy": "http://127.0.0.1:${PORT}"} for name, command in commands.items()}
        self.guest.write(self.config, json.dumps({"models": entries, **top}))

    def write_settings(self, **settings):
        settings = {"listen": f"127.0.0.1:{DAEMON_PORT}", "sample_interval": 0.5, **settings}
        self.guest.write("/etc/llama-swap-sidecar/config.yaml", json.dumps(settings))

    def write_unit(self, *lines, config=None, flags="", port=SWAP_PORT, file=None, program="/usr/local/bin/llama-swap"):
        start = f"{program} -config {config or self.config} -listen 127.0.0.1:{port} {flags}"
        account, target = ([], "default") if self.for_user else ([f"User={USER}"], "multi-user")
        text = ["[Service]", *account, *lines, f"ExecStart={start}", "[Install]", f"WantedBy={target}.target", ""]
        self.guest.write(f"{self.units}/{file or self.name}", "\n".join(text))
        self.guest.sh(f"chown -R {USER}: /home/{USER}/.config" if self.for_user else "true")
        self.systemctl("daemon-reload")

    def start(self, *lines, **unit):
        """As it runs before the sidecar comes. `lines` go into its unit."""
        if not self.guest.path(self.config).exists():
            self.write_config()
        self.write_settings()
        self.write_unit(*lines, **unit)
        self.systemctl(f"enable --now {self.name}")
        self.models()

    def systemctl(self, arguments):
        return self.guest.sh(f"systemctl {'--user' * self.for_user} {arguments}", self.owner)

    def sidecar(self, arguments):
        """As the one who manages the units."""
        return self.guest.sh(f"sidecar {arguments}", self.owner)

    def install(self):
        said = self.sidecar("install --yes")
        self.models()
        return said

    def models(self):
        """Waits until llama-swap answers."""
        listing = self.guest.until(lambda: self.guest.json(f"{self.url}/v1/models", key=self.key), "llama-swap")
        return [model["id"] for model in listing["data"]]

    def ask(self, model="m"):
        """The value that the engine runs with, or None if it did not start."""
        answer = self.guest.json(f"{self.url}/v1/completions", {"model": model, "prompt": "Hello"}, self.key)
        return answer and answer["gpu_memory_utilization"]

    def daemon(self, path="/status"):
        return self.guest.until(lambda: self.guest.json(f"http://127.0.0.1:{DAEMON_PORT}{path}"), "the daemon")

    def failures(self):
        """What `doctor` finds wrong, by the check's name."""
        done = self.guest.run("sidecar doctor --json", USER)
        failed = [check for check in json.loads(done.stdout)["checks"] if check["status"] == "failed"]
        assert done.returncode == bool(failed)
        return {check["name"]: f"{check['text']} {check['fix']}" for check in failed}

    def until_recognised(self, model="m"):
        """The daemon follows the wrapper's own record, and all memory but the desktop's is the model's."""

        def is_recognised():
            status = self.daemon()
            launch = status["models"].get(model, {}).get("launch")
            owners = {holder["launch"] for holder in status["gpus"][0]["holders"] if holder["kind"] != "desktop"}
            is_ready = status["swap"] == "connected" and launch and status["models"][model]["state"] == "ready"
            return is_ready and launch["wrapped"] and owners == {launch["id"]} and launch

        return self.guest.until(is_recognised, f"the daemon to recognise {model}")

    def works(self, model="m"):
        """A launch is corrected and recognised, and `doctor` agrees. Returns its record."""
        value = self.ask(model)
        assert value and value < 0.9, self.guest.journal()
        launch = self.until_recognised(model)
        assert self.failures() == {}
        return launch
