"""Small servers on loopback that misbehave on request: a llama-swap, and anything that takes plain requests."""

import json
import queue
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class MockServer:
    """Answers with the next of `statuses`, and with the last for good. None never answers."""

    def __init__(self, *statuses, port=0, headers=None, body=b""):
        self.statuses, self.headers, self.body = list(statuses or [200]), headers or {}, body
        self.paths, self.bodies = [], []
        self.closed = threading.Event()
        mock = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                mock.paths.append(unquote(self.path))
                with suppress(OSError):
                    mock.answer(self)

            def do_POST(self):
                mock.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                self.do_GET()

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.closed.set()
        self._server.shutdown()
        self._server.server_close()

    def answer(self, request):
        status = self.statuses.pop(0) if len(self.statuses) > 1 else self.statuses[0]
        if status is None:
            self.closed.wait()
        else:
            self.begin(request, status)
            request.wfile.write(self.body)

    def begin(self, request, status):
        request.send_response(status)
        for name, value in self.headers.items():
            request.send_header(name, value)
        request.end_headers()


class MockSwap(MockServer):
    """llama-swap's event and log streams. Unlike the real one, it never drops a chunk of log."""

    def __init__(self, states=None, *, key=None, port=0):
        super().__init__(port=port)
        self.key, self.is_silent = key, False
        self._states, self._history = dict(states or {}), {}
        self._streams = []  # (the model, or None for events; its queue)
        self._lock = threading.Lock()

    def __exit__(self, *error):
        super().__exit__(*error)
        self.end_streams()

    def set_state(self, model, state):
        with self._lock:
            self._states[model] = state
            self._send(None, self._event())

    def write_log(self, model, data):
        with self._lock:
            self._history[model] = (self._history.get(model, b"") + data)[-100 * 1024 :]
            self._send(model, data)

    def end_streams(self):
        """As a reload does."""
        with self._lock:
            for _, chunks in self._streams:
                chunks.put(None)
            self._streams = []

    def is_streaming(self, model):
        return any(name == model for name, _ in self._streams)

    def answer(self, request):
        path = unquote(request.path)
        if self.is_silent:
            self.closed.wait()
        elif self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            self.begin(request, 401)
        elif path == "/api/events":
            self._stream(request, None)
        elif path.startswith("/logs/stream/"):
            self._stream(request, path.removeprefix("/logs/stream/"))
        else:
            self.begin(request, 404)

    def _stream(self, request, model):
        chunks = queue.SimpleQueue()
        with self._lock:
            chunks.put(self._event() if model is None else self._history.get(model, b""))
            self._streams.append((model, chunks))
        self.begin(request, 200)
        while (chunk := chunks.get()) is not None:
            request.wfile.write(chunk)

    def _send(self, model, data):
        for name, chunks in self._streams:
            if name == model:
                chunks.put(data)

    def _event(self):
        models = json.dumps([{"id": model, "state": state} for model, state in self._states.items()])
        return f"event:message\ndata:{json.dumps({'type': 'modelStatus', 'data': models})}\n\n".encode()
