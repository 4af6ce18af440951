import json
import socket
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from sidecar.core.errors import InputError
from sidecar.daemon import access
from tests.support.http import request
from tests.support.processes import free_port, run_sidecar

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def statuses_from(stream):
    return (json.loads(line[len(b"data: ") :]) for line in stream if line.startswith(b"data: "))


def test_status_names_the_holders_and_events_follow_them(site):
    site.add_model("org/m:1")
    daemon = site.serve()
    status = daemon.status()
    assert (status["simulated"], status["stale"], status["error"], status["alerts"]) == (True, False, None, [])
    assert status["models"]["org/m:1"]["state"] == "stopped"
    with DIRECT.open(f"{daemon.url}/events", timeout=60) as stream:
        assert stream.headers["Content-Type"] == "text/event-stream"
        desktop = site.host.hold(1, 700, name="Xorg", graphics=True)
        holders = next(each for status in statuses_from(stream) if (each := status["gpus"][1]["holders"]))
    assert [(each["pid"], each["kind"], each["bytes"]) for each in holders] == [(desktop.pid, "desktop", 700 << 20)]
    assert not any(gpu["holders"] for gpu in daemon.status()["gpus"][:1])  # the daemon itself holds nothing


def test_plan_takes_ids_with_slashes_and_aliases_and_shows_no_secret(site):
    flags = ["--api-key", "plain-engine-word"]
    site.add_model("org/m:1", *flags, value=0.95, HF_TOKEN="plain-hub-word")
    site.models["org/m:1"]["aliases"] = ["short"]
    site.write_config()
    site.host.hold(0, 3000)
    daemon = site.serve()
    for path in ("org/m:1", "org%2Fm%3A1", "short"):
        plan = daemon.get(f"/plan/{path}")
        assert (plan["model"], plan["verdict"]) == ("org/m:1", "corrected")
        assert plan["utilization"]["planned"] < plan["utilization"]["limit"] < 0.95
        assert "plain-" not in json.dumps(plan)

    site.launch("org/m:1")
    daemon.until(lambda: daemon.model("org/m:1")["state"] == "ready", "the launch")
    answers = [request(daemon.url + path)[1] for path in ("/status", "/launches", "/launches/1", "/metrics")]
    assert "--api-key" in answers[1]
    assert "plain-" not in "".join(answers) + daemon.output()


def test_bad_requests_get_a_reason(site):
    site.add_model("qwen")
    daemon = site.serve()
    for path, status, reason in [
        ("/plan/qwn", 404, "qwen"),
        ("/plan/%00%ff", 404, "model"),
        ("/launches?limit=0", 400, "limit"),
        ("/launches?limit=-1", 400, "limit"),
        ("/launches?limit=%C2%B2", 400, "limit"),
        ("/launches/7", 404, "no launch 7"),
        ("/launches/" + "9" * 30, 404, "no launch"),
        ("/launches/seven", 404, "whole number"),
        ("/page/..%2Froutes.py", 404, "nothing"),
        ("/page/%00.js", 404, "nothing"),
        ("/nowhere", 404, "nothing"),
    ]:
        code, text = request(daemon.url + path)
        assert (code, reason in json.loads(text)["error"]) == (status, True), (path, text)
    assert request(f"{daemon.url}/status", body={})[0] == 405
    assert daemon.get(f"/launches?model=%ff'&limit={'9' * 30}") == {"launches": []}


def test_a_token_guards_all_data_and_follows_the_settings(site):
    daemon = site.serve(env={"SIDECAR_TOKEN": "first-word"}, token="first-word")
    for path in ("/status", "/events", "/metrics", "/launches", "/launches/1", "/plan/m"):
        for header in ("", "Bearer first-wor", "Basic first-word", "Bearer é"):
            assert request(daemon.url + path, headers={"Authorization": header})[0] == 401
    assert request(f"{daemon.url}/healthz")[0] == 200
    with DIRECT.open(daemon.url) as page:
        assert page.headers["Content-Type"].startswith("text/html")
        assert "default-src 'none'" in page.headers["Content-Security-Policy"]
        assert "unsafe" not in page.headers["Content-Security-Policy"]

    with DIRECT.open(urllib.request.Request(f"{daemon.url}/events", headers=daemon.headers), timeout=60) as stream:
        site.write_settings(token="second-word")
        stream.read()  # the stream of the old token ends
    assert request(f"{daemon.url}/status", headers=daemon.headers)[0] == 401
    assert request(f"{daemon.url}/status", headers={"Authorization": "bearer second-word"})[0] == 200
    assert "-word" not in daemon.output()


def test_a_foreign_host_header_is_refused(site):
    daemon = site.serve()
    for host in ("localhost", f"LOCALHOST:{daemon.port}", "127.0.0.1:1", "[::1]:9477"):
        assert request(f"{daemon.url}/status", headers={"Host": host})[0] == 200
    for host in ("example.test", "localhost.example.test", "127.0.0.1.example.test", "example.test@localhost"):
        for path in ("/status", "/", "/healthz"):
            assert request(daemon.url + path, headers={"Host": host})[0] == 403


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["--listen", "0.0.0.0:0"], "needs a token"),
        (["--listen", ":0"], "needs a token"),
        (["--swap-url", "x"], "http"),
    ],
)
def test_unsafe_or_bad_options_stop_it_at_once(site, options, reason):
    result = run_sidecar("serve", "--listen", "127.0.0.1:0", *options, env=site.host.env)
    assert (result.returncode, reason in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize("text", ["9477", "localhost:", "localhost:65536", "::1:80", "http://localhost:80", "h:٣"])
def test_bad_addresses_are_refused(text):
    with pytest.raises(InputError, match="HOST:PORT"):
        access.parse_address(text)


def test_a_port_in_use_is_named(site):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        result = run_sidecar("serve", "--listen", address, env=site.host.env)
    assert (result.returncode, f"cannot listen on http://{address}" in result.stderr) == (2, True), result.stderr


def test_a_client_that_never_reads_is_dropped_and_delays_nobody(site):
    entry = {"cmd": "sleep 1", "proxy": f"http://127.0.0.1:{free_port()}"}
    site.models = {f"{'long-name-' * 20}{number}": entry for number in range(500)}
    site.write_config()
    daemon = site.serve()
    with socket.socket() as slow, socket.create_connection(("127.0.0.1", daemon.port)) as unfinished:
        unfinished.sendall(b"GET /status HTTP/1.1\r\nHo")
        slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        slow.connect(("127.0.0.1", daemon.port))
        slow.sendall(b"GET /events HTTP/1.1\r\nHost: localhost\r\n\r\n")
        samples = daemon.metric("sidecar_samples_total")
        with ThreadPoolExecutor(50) as clients:
            assert set(clients.map(lambda _: request(f"{daemon.url}/status")[0], range(100))) == {200}
        daemon.until(lambda: "took nothing" in daemon.output(), "the slow client to be dropped")
        slow.settimeout(30)
        assert sum(map(len, iter(lambda: slow.recv(65536), b""))) < 2**20
    assert daemon.metric("sidecar_samples_total") > samples


def test_a_request_that_is_never_finished_is_dropped_but_a_stream_is_not(site):
    hasty = "from sidecar.daemon import routes; routes.IDLE_SECONDS = 2; import sidecar.__main__ as m; m.main()"
    daemon = site.serve(command=[sys.executable, "-c", hasty])
    with DIRECT.open(f"{daemon.url}/events", timeout=60) as stream:
        with socket.create_connection(("127.0.0.1", daemon.port), timeout=60) as unfinished:
            unfinished.sendall(b"GET /status HTTP/1.1\r\nHo")
            assert unfinished.recv(1) == b""
        site.host.hold(0, 100)
        assert any(status["gpus"][0]["holders"] for status in statuses_from(stream))
