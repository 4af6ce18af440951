"""A stand-in for vllm-wrapper. `serve` wakes or starts vLLM and proxies to it; `sleep` is for `cmdStop`."""

import argparse
import os
import signal
import subprocess
import threading
import time
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

parser = argparse.ArgumentParser()
parser.add_argument("action", choices=["serve", "sleep"])
parser.add_argument("-vllm-url", "--vllm-url", required=True)
parser.add_argument("-listen", "--listen")
parser.add_argument("-stop-pid", "--stop-pid", type=int)
parser.add_argument("command", nargs="*")
flags = parser.parse_intermixed_args()


def call(path, body=None):
    """vLLM's status and answer. A body makes it a POST."""
    try:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(flags.vllm_url.rstrip("/") + path, body) as answer:
            return answer.status, answer.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()
    except OSError:
        return 502, b""


class Proxy(BaseHTTPRequestHandler):
    def do_GET(self, body=None):
        status, answer = call(self.path, body)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(answer)

    def do_POST(self):
        self.do_GET(self.rfile.read(int(self.headers.get("Content-Length", 0))))

    def log_message(self, *_):
        pass


def serve():
    is_up = call("/health")[0] == 200
    status = call("/wake_up", b"")[0]
    if status != 200 and is_up:
        print(f"/wake_up returned unexpected status {status}", flush=True)
    elif status != 200:
        subprocess.Popen(flags.command)
    while call("/health")[0] != 200:
        time.sleep(0.2)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    host, _, port = flags.listen.rpartition(":")
    threading.Thread(target=ThreadingHTTPServer((host, int(port)), Proxy).serve_forever, daemon=True).start()
    signal.sigwait([signal.SIGTERM])


if flags.action == "serve":
    serve()
call("/sleep", b'{"level": 1}')
if flags.stop_pid:
    os.kill(flags.stop_pid, signal.SIGTERM)
