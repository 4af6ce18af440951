"""Lists what a program can depend on in the installed product. `record.py` saved this list for the release."""

import json
import re
import shlex
import subprocess
import urllib.request
from contextlib import contextmanager

import yaml

from tests.support.daemon import running_daemon
from tests.support.http import complete, request
from tests.support.mock_servers import MockServer
from tests.support.processes import free_port, read_log, run_sidecar, started, wait_for

# Objects whose keys are data, such as GPU numbers and variables' names.
_MAPS = {"models", "env", "plugins", "strays", "late_strays", "reported_free", "elsewhere", "suspects", "withdrawn"}
# Their contents depend on the moments at which samples fell, or on how a model differs from its last launch.
_UNSTEADY = ("seen.holders", "seen.phases", "last_good.differences")


def commands():
    """Each command's flags, with the choices of those that have any."""
    names = re.findall(r"^    ([a-z]+)\b", run_sidecar("--help").stdout.partition("COMMAND\n")[2], re.MULTILINE)
    found = {}
    for name in ("", *names):
        options = run_sidecar(*name.split(), "--help").stdout.partition("\noptions:")[2]
        heads = " ".join(re.findall(r"^  (-.*?)(?:  |$)", options, re.MULTILINE))
        choices = re.findall(r"(--[\w-]+) \{?(\w+(?:[,|]\w+)+)", heads)
        found[name] = sorted(
            {*re.findall(r"(?<![\w-])--?[a-z][\w-]*", heads)}
            | {f"{flag} {choice}" for flag, listed in choices for choice in re.split("[,|]", listed)}
        )
    return found


def keys_of(value, path=""):
    """Each key's path, and again with its type where it is not null."""
    kinds = {dict: "object", list: "list", str: "text", bool: "boolean", int: "number", float: "number"}
    found = {path} | ({f"{path}: {kinds[type(value)]}"} if value is not None else set())
    if isinstance(value, list):
        found.update(*(keys_of(item, f"{path}[]") for item in value if not path.endswith(_UNSTEADY)))
    elif isinstance(value, dict) and not path.endswith(_UNSTEADY):
        is_map = path.rpartition(".")[2] in _MAPS and "source" not in value
        found.update(*(keys_of(item, f"{path}.{'*' if is_map else key}") for key, item in value.items()))
    return found


def series_of(metrics):
    """Each metric's type, and its name with each of its labels."""
    found = set(re.findall(r"^# TYPE (sidecar_.*)", metrics, re.MULTILINE))
    for name, labels in re.findall(r"^(sidecar_\w+)(\{.*\})? ", metrics, re.MULTILINE):
        found |= {name, *(f"{name}{{{label}}}" for label in re.findall(r'(\w+)="', labels))}
    return found


@contextmanager
def launched(host, model):
    """Runs a model's entry of the stored derived config, as llama-swap would. Yields the engine's URL."""
    config, port = yaml.safe_load((host.root / "state/llama-swap.yaml").read_text()), free_port()
    entry, macros = config["models"][model], config["macros"] | {"PORT": str(port)}
    env = host.env | dict(item.split("=", 1) for item in entry.get("env", [])) | {"SIM_STEP_SECONDS": "0.3"}
    argv = shlex.split(re.sub(r"\$\{(\w+)\}", lambda name: macros[name[1]], entry["cmd"]))
    url = f"http://127.0.0.1:{port}"
    log = host.root / "engine.log"
    with log.open("wb") as file, started(argv, env=env, cwd=host.root, stdout=file, stderr=subprocess.STDOUT) as engine:
        wait_for(lambda: engine.poll() is not None or request(f"{url}/health")[0] == 200, f"{model} to start")
        assert engine.poll() is None, read_log(log)
        yield url


def answers(host):
    """What each source of JSON or metrics holds on the restored server, with one model running and an alert open."""
    host.sim.hold(1, 600, name="Xorg", graphics=True)
    with MockServer() as webhook, MockServer(404) as swap:
        with (host.root / "settings.yaml").open("a") as settings:
            settings.write(f"webhook: {webhook.url}\nswap_url: {swap.url}\nlisten: 127.0.0.1:{(port := free_port())}\n")
        with running_daemon(env=host.env, port=port) as daemon, launched(host, "pair") as engine:
            daemon.until(lambda: daemon.model("pair")["state"] == "ready", "the model to be ready")
            assert complete(engine)[0] == request(f"{engine}/sim/stray?rank=1&device=0&mib=330")[0] == 200
            daemon.until(lambda: daemon.alerts("stray_context") and webhook.bodies, "the alert")
            daemon.until(lambda: daemon.model("pair")["kv_tokens"], "the engine's metrics")
            found = _routes(daemon) | {"webhook": keys_of(webhook.bodies[0])}
            found["sidecar status --json"] = keys_of(json.loads(host.run("status", "--json").stdout))
            found["sidecar doctor --json"] = keys_of(doctor := json.loads(host.run("doctor", "--json").stdout))
            found["doctor's checks"] = {check["name"] for check in doctor["checks"]}
    for command in ("plan", "plan pair", "models", "why pair", "why edge", "probe pair", "probe pair --tune"):
        found[f"sidecar {command} --json"] = keys_of(json.loads(host.run(*command.split(), "--json").stdout))
    found["sidecar snapshot"] = keys_of(json.loads(host.run("snapshot").stdout))
    return {source: sorted(items - {""}) for source, items in found.items()}


def _routes(daemon):
    paths = ("/healthz", "/status", "/launches?model=pair&limit=5", "/launches/1", "/plan/pair")
    found = {f"GET {path}": keys_of(daemon.get(path)) for path in paths}
    found["GET /metrics"] = series_of(request(f"{daemon.url}/metrics")[1])
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{daemon.url}/events") as stream:
        lines = (line.decode().strip() for line in stream)
        name, data = next(line for line in lines if line.startswith("event:")), next(lines)
    found["GET /events"] = {name, *keys_of(json.loads(data.removeprefix("data:")))}
    others = ("/", "/page/icon.svg", "/page/none", "/launches?limit=x", "/launches/9999", "/plan/none")
    found["statuses"] = {f"{path} {request(daemon.url + path)[0]}" for path in others}
    found["an error"] = keys_of(json.loads(request(f"{daemon.url}/plan/none")[1]))
    return found
