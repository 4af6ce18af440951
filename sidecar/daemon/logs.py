"""The daemon's own log: masked, and safe for a terminal."""

import logging
import os
import traceback

from sidecar.core.secrets import mask_text
from sidecar.core.text import printable

_JOURNAL_LEVELS = {logging.CRITICAL: 2, logging.ERROR: 3, logging.WARNING: 4}
_JOURNAL_INFO = 6


class _Formatter(logging.Formatter):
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


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("sidecar").setLevel(logging.INFO)
    # It quotes malformed requests, headers included. The routes log their own faults.
    logging.getLogger("aiohttp.server").disabled = True
