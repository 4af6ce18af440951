"""A mock of Docker's API on a Unix socket, so that the real clients can show how they read a command."""

import json
import re
import socketserver
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, unquote, urlsplit


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        engine, url = self.server, urlsplit(self.path)
        path, query = re.sub(r"^/v[\d.]+", "", unquote(url.path)), parse_qs(url.query)
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        engine.paths.append(path)
        status, content = 200, {}
        if path == "/containers/create":
            engine.created.append({**json.loads(body), "Name": query.get("name", [None])[0]})
            status, content = 500, {"message": "the mock starts nothing"}
        elif path == "/containers/json":
            filters = json.loads(query.get("filters", ["{}"])[0])
            content = [{"Id": each["Id"]} for each in engine.containers if matches(each, filters)]
        elif found := re.fullmatch("/containers/(.+)/json", path):
            content = next(each for each in engine.containers if each["Id"] == found[1])
        elif found := re.fullmatch("/images/(.+)/json", path):
            status, content = (
                (200, engine.images[found[1]]) if found[1] in engine.images else (404, {"message": "none"})
            )
        elif path == "/networks":
            content = []
        elif path in ("/info", "/version"):
            content = {"DefaultRuntime": engine.runtime, "OSType": "linux", "ApiVersion": "1.47"}
        data = json.dumps(content).encode()
        self.send_response(status)
        for name, value in {
            "Api-Version": "1.47",
            "Content-Type": "application/json",
            "Content-Length": len(data),
        }.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_POST = answer

    def log_message(self, *_):
        pass


def matches(container, filters):
    labels = {f"{name}={value}" for name, value in container["Config"]["Labels"].items()}
    return (
        labels.issuperset(filters.get("label", ()))
        and all(re.search(pattern, container["Name"]) for pattern in filters.get("name", ()))
        and all(image == container["Config"]["Image"] for image in filters.get("ancestor", ()))
    )


@contextmanager
def mock_engine():
    """Has `.address` for DOCKER_HOST, `.images`, `.containers` and `.runtime` to set, and `.created` to read."""
    with (
        tempfile.TemporaryDirectory() as folder,  # a socket's path must be short
        socketserver.ThreadingUnixStreamServer(f"{folder}/socket", Handler) as engine,
    ):
        engine.daemon_threads = True
        engine.address, engine.runtime = f"unix://{folder}/socket", "runc"
        engine.images, engine.containers, engine.created, engine.paths = {}, [], [], []
        threading.Thread(target=engine.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield engine
        finally:
            engine.shutdown()
