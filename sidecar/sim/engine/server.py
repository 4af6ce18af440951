"""The simulated API server: the process that the user's command starts."""

import os
import signal
import socketserver
import sys
import threading
import time
import traceback
from multiprocessing.connection import wait
from types import SimpleNamespace
from typing import NoReturn

from sidecar.sim.engine import process
from sidecar.sim.engine.core import core_name, run_core
from sidecar.sim.engine.cuda import cuda
from sidecar.sim.engine.options import VERSION, measure_model, read_config
from sidecar.sim.engine.process import ChildFailed, Children, log, say, setting
from sidecar.sim.engine.routes import Api, Handler

_LAST_ANSWER_SECONDS = 0.2
_FLOOD_LINE = "Skipping an allocation trace: " + "frame " * 20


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
    measure_model(config)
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
    config = read_config(words)
    log("utils.py:299", f"  ▄▄ ▄█ █     █     █ ▀▄▀ █  version {VERSION}")
    server = _Server((config.host, config.port), Handler, bind_and_activate=False)
    server.server_bind()  # as in vLLM, the port is taken early and answers late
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
    cuda.ledger.register_engine()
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
