"""Posting alerts to the user's webhook. Its URL is often a secret, so it appears in no message."""

import asyncio
import logging
import socket
from collections import Counter

import aiohttp
from msgspec import json

from sidecar.core.status import Alert

log = logging.getLogger(__name__)

MOST_WAITING = 100
ANSWER_SECONDS = 10.0
RETRY_PAUSES = (1.0, 5.0, 25.0)
WORTH_A_RETRY = (408, 425, 429)  # besides the server's own errors


class Webhook:
    def __init__(self, session: aiohttp.ClientSession, results: Counter[str]) -> None:
        self.url: str | None = None
        self._session = session
        self._results = results
        self._waiting: asyncio.Queue[bytes] = asyncio.Queue(MOST_WAITING)

    def announce(self, alert: Alert) -> None:
        """Never blocks: when the queue is full, its oldest entry makes way."""
        if not self.url:
            return
        if self._waiting.full():
            self._waiting.get_nowait()
            self._results["dropped"] += 1
        self._waiting.put_nowait(_payload(alert))

    async def run(self) -> None:
        while True:
            await self._deliver(await self._waiting.get())

    async def _deliver(self, payload: bytes) -> None:
        for pause in (0.0, *RETRY_PAUSES):
            await asyncio.sleep(pause)
            if not self.url:
                return
            try:
                status = await self._post(self.url, payload)
            except (aiohttp.ClientError, asyncio.TimeoutError, OSError, ValueError) as error:
                problem = type(error).__name__  # its text may hold the URL
                continue
            if status < 300:
                self._results["delivered"] += 1
                return
            problem = f"status {status}"
            if status < 500 and status not in WORTH_A_RETRY:
                break
        self._results["failed"] += 1
        log.warning("The webhook did not take an alert (%s).", problem)

    async def _post(self, url: str, payload: bytes) -> int:
        async with self._session.post(
            url,
            data=payload,
            headers={"Content-Type": "application/json"},
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(total=ANSWER_SECONDS),
        ) as answer:
            return answer.status


def _payload(alert: Alert) -> bytes:
    host = socket.gethostname()
    if alert.closed is None:
        event, text = "opened", f"{host}: {alert.message} {alert.cure}"
    else:
        event, text = "closed", f"{host}: no longer so: {alert.message}"
    return json.encode({"event": event, "host": host, "text": text, "alert": alert})
