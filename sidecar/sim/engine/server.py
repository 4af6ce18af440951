"""The simulated API server: the process that the user's command starts, and its routes."""

import json
import os
import signal
import socketserver
import sys
import threading
import time
import traceback
from http.server import BaseHTTPRequestHandler
from multiprocessing.connection import wait
from types import SimpleNamespace
from typing import Any, NoReturn
from urllib.parse import parse_qsl, urlsplit

from sidecar.sim.engine import process
from sidecar.sim.engine.core import core_name, run_core
from sidecar.sim.engine.cuda import cuda
from sidecar.sim.engine.options import VERSION, EngineArgs
from sidecar.sim.engine.process import ChildFailed, Children, log, say, setting
from sidecar.sim.engine.rank import BLOCK_TOKENS
from sidecar.sim.gpus import MIB

_LAST_ANSWER_SECONDS = 0.2
_FLOOD_LINE = "Skipping an allocation trace: " + "frame " * 20

Query = dict[str, str]


class Api:
    """Each route gives text, or an object to send as JSON."""

    def __init__(self, config: SimpleNamespace, cores: Children, kv_tokens: int, context: int) -> None:
        self.config, self._cores, self._kv_tokens, self._context = config, cores, kv_tokens, context
        self._name = config.model_config.served_model_name
        self._requests, self._asleep = 0, False
        self._lock = threading.RLock()
        self.routes = {
            "/health": lambda _: "",
            "/metrics": self._metrics,
            "/v1/models": self._models,
            "/v1/completions": self._complete,
            "/v1/chat/completions": self._complete,
            "/sim/grow": self._grow,
            "/sim/stray": self._stray,
        }
        if os.environ.get("VLLM_SERVER_DEV_MODE") == "1":
            self.routes["/sleep"] = lambda _: self._set_asleep(True)
            self.routes["/wake_up"] = lambda _: self._set_asleep(False)
            self.routes["/is_sleeping"] = lambda _: {"is_sleeping": self._asleep}

    def _on_ranks(self, method: str, *arguments: object) -> str:
        with self._lock:
            self._cores.call("on_ranks", method, *arguments)
        return ""

    def _models(self, _: Query) -> object:
        return {"object": "list", "data": [{"id": self._name, "object": "model", "max_model_len": self._context}]}

    def _complete(self, _: Query) -> object:
        with self._lock:
            self._on_ranks("complete")
            self._requests += 1
        return {
            "object": "text_completion",
            "model": self._name,
            "choices": [{"index": 0, "text": "ok", "message": {"role": "assistant", "content": "ok"}}],
            "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
            "argv": sys.argv[1:],
            "gpu_memory_utilization": self.config.cache_config.gpu_memory_utilization,
            "kv_tokens": self._kv_tokens,
            "max_model_len": self._context,
        }

    def _metrics(self, _: Query) -> str:
        labels = f'engine="0",model_name={json.dumps(self._name, ensure_ascii=False)}'
        return (
            "# TYPE vllm:cache_config_info gauge\n"
            f'vllm:cache_config_info{{block_size="{BLOCK_TOKENS}",engine="0",'
            f'gpu_memory_utilization="{self.config.cache_config.gpu_memory_utilization}",'
            f'num_gpu_blocks="{self._kv_tokens // BLOCK_TOKENS}"}} 1.0\n'
            "# TYPE vllm:request_success_total counter\n"
            f'vllm:request_success_total{{{labels},finished_reason="stop"}} {self._requests:.1f}\n'
            "# TYPE vllm:engine_sleep_state gauge\n"
            f'vllm:engine_sleep_state{{{labels},sleep_state="awake"}} {not self._asleep:.1f}\n'
            f'vllm:engine_sleep_state{{{labels},sleep_state="weights_offloaded"}} {self._asleep:.1f}\n'
            f'vllm:engine_sleep_state{{{labels},sleep_state="discard_all"}} 0.0\n'
        )

    def _set_asleep(self, asleep: bool) -> str:
        if not self.config.model_config.enable_sleep_mode:
            raise ValueError("sleeping needs --enable-sleep-mode")
        with self._lock:
            if asleep != self._asleep:
                answers = self._cores.call("on_ranks", "sleep" if asleep else "wake_up")
                if any(False in ranks for ranks in answers):
                    raise ChildFailed("Call to wake_up method failed")
                self._asleep = asleep
        return ""

    def _grow(self, query: Query) -> str:
        return self._on_ranks("grow", int(query.get("rank", 0)), _bytes(query["mib"]))

    def _stray(self, query: Query) -> str:
        device, size = int(query.get("device", 0)), _bytes(query.get("mib", "330"))
        if "rank" in query:
            return self._on_ranks("grow", int(query["rank"]), size, device)
        cuda.take(device, size)
        return ""


def _bytes(mib: str) -> int:
    return int(float(mib) * MIB)


class Handler(BaseHTTPRequestHandler):
    api: Api

    def _answer(self) -> tuple[int, object]:
        url, key = urlsplit(self.path), self.api.config.api_key
        if key and url.path.startswith("/v1") and self.headers.get("Authorization") != f"Bearer {key}":
            return 401, {"error": "Unauthorized"}
        if url.path not in self.api.routes:
            return 404, {"detail": "Not Found"}
        try:
            return 200, self.api.routes[url.path](dict(parse_qsl(url.query)))
        except (KeyError, ValueError) as error:
            return 400, {"error": repr(error)}
        except ChildFailed:
            return 500, {"error": "EngineCore encountered an issue."}

    def do_GET(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length") or 0))
        status, answer = self._answer()
        body = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8" if isinstance(answer, str) else "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_request(self, code: Any = "-", size: Any = "-") -> None:
        host, port = self.client_address[:2]
        say(f'INFO:     {host}:{port} - "{self.requestline}" {code} {self.responses[code][0]}')


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def handle_error(self, *_: object) -> None:
        if not isinstance(sys.exc_info()[1], ConnectionError):
            say(traceback.format_exc())


def _stop(cores: Children) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    say("INFO:     Shutting down")
    for core in cores.processes:
        core.terminate()
    time.sleep(setting("STOP_SECONDS"))
    if not setting("LINGER_SECONDS"):
        for core in cores.processes:
            core.join()
    say(f"INFO:     Finished server process [{os.getpid()}]")
    os._exit(0)


def _flood() -> None:
    for _ in range(int(setting("FLOOD_MIB") * 2**20 / len(_FLOOD_LINE) / 16)):
        say(f"{_FLOOD_LINE}\n" * 16)


def _start_engine(config: SimpleNamespace, cores: Children) -> Api:
    log("model.py:1680", f"Using max model len {config.model_config.max_model_len}")
    _flood()
    process.leave_fixed_stray()
    for replica in range(config.parallel_config.data_parallel_size):
        cores.start(core_name(config, replica), run_core, vllm_config=config, replica=replica)
    try:
        return Api(config, cores, *min(cores.call("initialise")))
    except ChildFailed:
        raise RuntimeError("Engine core initialization failed. See root cause above. Failed core proc(s): {}") from None


def _serve(words: list[str], cores: Children) -> None:
    process.load_plugins()
    args = EngineArgs(words)
    log("utils.py:299", f"  ▄▄ ▄█ █     █     █ ▀▄▀ █  version {VERSION}")
    server = _Server((args.config.host, args.config.port), Handler, bind_and_activate=False)
    server.server_bind()  # as in vLLM, the port is taken early and answers late
    config = args.create_engine_config()
    Handler.api = _start_engine(config, cores)
    log("api_server.py:602", f"Starting vLLM server on http://{config.host}:{config.port}")
    server.server_activate()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    say(f"INFO:     Started server process [{os.getpid()}]\nINFO:     Application startup complete.")
    while not wait(cores.sentinels(), 0.2):  # wakes for a signal that another thread received
        pass
    log("async_llm.py:704", "vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue.", "ERROR")
    time.sleep(_LAST_ANSWER_SECONDS)


def main(subcommand: bool) -> None:
    """`vllm serve ...` has a subcommand, and the module form has none."""
    cuda.gpus.register_engine()
    words = sys.argv[1:]
    if words == ["--version"]:
        print(VERSION)
        return
    if subcommand and words[:1] != ["serve"]:
        sys.exit("the simulated vllm can only `serve`")
    cores = Children()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: _stop(cores))
    try:
        _serve(words[subcommand:], cores)
    except Exception:
        say(traceback.format_exc())
    cores.kill()
    os._exit(1)
