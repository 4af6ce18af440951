"""`sidecar serve`: the daemon."""

import argparse
import asyncio
import os
import threading

from sidecar.core.errors import InputError
from sidecar.daemon.configuration import Options
from sidecar.daemon.logs import start_logging
from sidecar.daemon.service import serve

WORKER_SECONDS = 2.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--listen", metavar="HOST:PORT", help="where to answer HTTP; beyond loopback it needs a token")
    parser.add_argument("--swap-url", metavar="URL", help="llama-swap's address, if its process does not show it")


def run(arguments: argparse.Namespace) -> int:
    if arguments.swap_url is not None and not arguments.swap_url.startswith(("http://", "https://")):
        raise InputError("--swap-url must start with http:// or https://")
    start_logging()
    asyncio.run(serve(Options(arguments.config, arguments.swap_config, arguments.listen, arguments.swap_url)))
    # Python would wait for a worker that is stuck, as on a dead network mount. All has been saved by now.
    leave = threading.Timer(WORKER_SECONDS, os._exit, [0])
    leave.daemon = True
    leave.start()
    return 0
