"""`sidecar serve`: the daemon, and the format of its log."""

import argparse
import asyncio
import logging
import os
import threading
import traceback

from sidecar.core.errors import InputError
from sidecar.core.secrets import mask_text
from sidecar.core.text import printable
from sidecar.daemon.configuration import Options
from sidecar.daemon.service import serve

WORKER_SECONDS = 2.0
_JOURNAL_LEVELS = {logging.CRITICAL: 2, logging.ERROR: 3, logging.WARNING: 4}
_JOURNAL_INFO = 6


def serve_add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--listen", metavar="HOST:PORT", help="where to answer HTTP; beyond loopback it needs a token")
    parser.add_argument("--swap-url", metavar="URL", help="llama-swap's address, if its process does not show it")


def serve_run(arguments: argparse.Namespace) -> int:
    if arguments.swap_url is not None and not arguments.swap_url.startswith(("http://", "https://")):
        raise InputError("--swap-url must start with http:// or https://")
    _start_logging()
    asyncio.run(serve(Options(arguments.config, arguments.swap_config, arguments.listen, arguments.swap_url)))
    # Python would wait for a worker that is stuck, as on a dead network mount. All has been saved by now.
    leave = threading.Timer(WORKER_SECONDS, os._exit, [0])
    leave.daemon = True
    leave.start()
    return 0


class _Formatter(logging.Formatter):
    """Masks secrets and control characters."""

    def format(self, record: logging.LogRecord) -> str:
        lines = [record.getMessage()]
        if record.exc_info:
            lines += "".join(traceback.format_exception(record.exc_info[1])).splitlines()
        if _writes_to_journal():
            prefix = f"<{_JOURNAL_LEVELS.get(record.levelno, _JOURNAL_INFO)}>"
        else:
            prefix = f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.levelname:<7} "
        return "\n".join(prefix + printable(mask_text(line)) for line in lines)


def _writes_to_journal() -> bool:
    """The journal adds the time itself, and takes the level from a prefix."""
    stream = os.fstat(2)
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


def _start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("sidecar").setLevel(logging.INFO)
    # It quotes malformed requests, headers included. The routes log their own faults.
    logging.getLogger("aiohttp.server").disabled = True
