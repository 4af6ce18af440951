"""No secret leaves the config, whatever becomes of the launch."""

import http.client
from contextlib import closing

from tests.support.http import request
from tests.support.mock_servers import MockServer
from tests.support.processes import read_log, run_sidecar

# None has a form that gives it away: each must be known from where it is written.
SECRETS = {
    name: f"{name}0pensesame" for name in ("hub", "engine", "mirror", "proxy", "inherited", "swap", "own", "hook")
}
TELLTALE = """import os, sys

def register():
    if os.environ.get("FAIL"):
        mirror = os.environ["HF_ENDPOINT"]
        password = mirror.split(":")[2].partition("@")[0]
        raise OSError(f"{password} {os.environ['HF_TOKEN']} {os.environ['WANDB_API_KEY']} {mirror} {sys.argv[-1]}")
"""


def first_event(daemon):
    with closing(http.client.HTTPConnection("127.0.0.1", daemon.port, timeout=60)) as connection:
        connection.request("GET", "/events", headers=daemon.headers)
        return next(line for line in connection.getresponse() if line.startswith(b"data:")).decode()


def test_no_secret_is_in_an_answer_a_log_or_the_database(deploy):
    site = deploy()
    hook = site.enter(MockServer(404))
    site.host.plugin("telltale", source=TELLTALE)
    site.host.hold(0, 3000, name="Xorg", graphics=True)
    env = {"HF_TOKEN": SECRETS["hub"], "HF_ENDPOINT": f"http://me:{SECRETS['mirror']}@127.0.0.1:1"}
    site.add_model("works", "--api-key", SECRETS["engine"], **env)
    entry = site.models["works"]
    entry["proxy"] = entry["proxy"].replace("//", f"//me:{SECRETS['proxy']}@")
    site.add_model("fails", "--api-key", SECRETS["engine"], FAIL=1, **env)
    site.env["WANDB_API_KEY"] = SECRETS["inherited"]
    site.config["apiKeys"] = [SECRETS["swap"]]
    site.headers = {"Authorization": f"Bearer {SECRETS['swap']}"}
    site.settings |= {"token": SECRETS["own"], "webhook": f"{hook.url}/hooks/{SECRETS['hook']}"}
    site.start()
    assert request(f"{site.swap.url}/upstream/works/health", headers=site.headers)[0] == 200
    site.seen("works", "kv_tokens")
    assert site.ask("fails") is None
    assert "OSError: " in site.alert("launch_failed")["message"]
    site.until(lambda: hook.paths and "webhook" in site.daemon.output(), "the webhook's refusal")
    site.seen("fails", "ended")

    paths = ["/status", "/metrics", "/healthz", "/launches", "/launches/1", "/launches/2", "/plan/works", "/plan/fails"]
    answers = {path: request(site.daemon.url + path, headers=site.daemon.headers) for path in paths}
    assert {status for status, _ in answers.values()} == {200}
    places = {path: text for path, (_, text) in answers.items()} | {"/events": first_event(site.daemon)}
    places["log"] = site.daemon.output()
    for model in site.models:
        places[f"why {model}"] = run_sidecar("why", model, "--json", env=site.env).stdout
        places[f"report {model}"] = run_sidecar("report", model, env=site.env).stdout
    site.start_alone("fails")
    lines = read_log(site.folder / "engine.log").splitlines()
    places["wrapper"] = "\n".join(line for line in lines if line.startswith("sidecar: "))
    files = [path for path in site.state.rglob("*") if path.is_file() and path.stat().st_size]
    places |= {path.name: path.read_bytes().decode(errors="replace") for path in files}
    assert all(places.values())
    assert any(".db" in name or "sqlite" in name for name in places)
    assert [(place, name) for place, text in places.items() for name in SECRETS if SECRETS[name] in text] == []
