"""The HTTP interface. It only reads, and no handler waits for NVML."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable
from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import json

from sidecar.core.errors import InputError
from sidecar.core.secrets import mask_text
from sidecar.daemon import access
from sidecar.daemon.queries import NotFound, Queries
from sidecar.daemon.shared import StatusCache
from sidecar.daemon.tasks import Busy
from sidecar.state.database import StateError

log = logging.getLogger(__name__)

PAGE_FOLDER = os.path.join(os.path.dirname(__file__), "page")
PAGE_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
    ".png": "image/png",
}
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
ERROR_STATUS = {NotFound: 404, InputError: 400, Busy: 503, StateError: 503}

USUAL_LAUNCHES, MOST_LAUNCHES = 100, 500
LARGEST_ID = 2**63 - 1  # SQLite's

MOST_STREAMS = 200
EVENT_GAP = 0.25  # seconds; a start is sampled faster than anyone can read
QUIET_SECONDS = 5.0  # a status goes out even without a change, since its age changes
SLOW_CLIENT_SECONDS = 10.0
STREAM_BUFFER = 64 * 1024
IDLE_SECONDS = 45.0  # an idle connection is closed after this long, or up to twice as long


class Connections:
    """Closes those on which no request comes and no event goes out."""

    def __init__(self) -> None:
        self._active: set[int] = set()  # IDs, so that closed connections are not kept alive

    def mark_active(self, request: web.Request) -> None:
        self._active.add(id(request.protocol))

    async def drop_idle(self, runner: web.AppRunner) -> None:
        known: set[web.RequestHandler] = set()
        while runner.server:
            present = set(runner.server.connections)
            for connection in known & present:
                if connection.transport and id(connection) not in self._active:
                    connection.transport.abort()
            known, self._active = present, set()
            await asyncio.sleep(IDLE_SECONDS)


class Routes:
    def __init__(
        self, status_cache: StatusCache, queries: Queries, token: Callable[[], str | None], on_loopback: bool
    ) -> None:
        self._status_cache = status_cache
        self._queries = queries
        self._token = token
        self._on_loopback = on_loopback
        self._streams = 0
        self.connections = Connections()

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard])
        app.on_response_prepare.append(_add_headers)
        app.add_routes(
            [
                web.get("/", self.page, name="public-index"),
                web.get("/page/{file}", self.page, name="public-file"),
                web.get("/healthz", self.health, name="public-health"),
                web.get("/status", self.status),
                web.get("/events", self.events, allow_head=False),
                web.get("/metrics", self.metrics),
                web.get("/launches", self.launches),
                web.get("/launches/{id}", self.launch),
                web.get("/together", self.together),
                web.get(r"/plan/{model:[\s\S]+}", self.plan),
            ]
        )
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """403 for a foreign Host, 401 without the token, and every error as JSON."""
        self.connections.mark_active(request)
        if self._on_loopback and not access.names_this_host(request.headers.get("Host", "localhost")):
            return _error(403, "the Host header must be localhost or a loopback address")
        token = None if (request.match_info.route.name or "").startswith("public-") else self._token()
        if token and not access.carries_token(request.headers.get("Authorization", ""), token):
            text = "send the daemon's token as `Authorization: Bearer TOKEN`"
            return _error(401, text, {"WWW-Authenticate": "Bearer"})
        try:
            return await handler(request)
        except web.HTTPMethodNotAllowed:
            return _error(405, "the daemon only answers GET", {"Allow": "GET"})
        except web.HTTPNotFound:
            return _error(404, "there is nothing at this path")
        except Exception as error:
            for kind, status in ERROR_STATUS.items():
                if isinstance(error, kind):
                    return _error(status, str(error))
            log.exception("A request failed.")
            return _error(500, "the daemon failed; its log has the details")

    async def page(self, request: web.Request) -> web.Response:
        """200, or 404. A request's text is only compared with the folder's listing."""
        name = request.match_info.get("file", "index.html")
        content_type = PAGE_TYPES.get(os.path.splitext(name)[1])
        with suppress(FileNotFoundError):
            if content_type and name in os.listdir(PAGE_FOLDER):
                with open(os.path.join(PAGE_FOLDER, name), "rb") as file:
                    return web.Response(body=file.read(), headers={"Content-Type": content_type})
        raise web.HTTPNotFound

    async def health(self, request: web.Request) -> web.Response:
        """200, or 503 when sampling has stalled."""
        status = self._status_cache.status()
        if status.stale:
            return _json({"error": "sampling has stalled", "sample_age": status.sample_age}, 503)
        return _json({"ok": True, "sample_age": status.sample_age})

    async def status(self, request: web.Request) -> web.Response:
        """200."""
        return web.Response(body=self._status_cache.status_json(), content_type="application/json")

    async def metrics(self, request: web.Request) -> web.Response:
        """200."""
        from sidecar.daemon import metrics  # a daemon that nobody scrapes need not hold prometheus_client

        body = metrics.render_metrics(self._status_cache.status(), self._status_cache.counters)
        return web.Response(body=body, headers={"Content-Type": metrics.CONTENT_TYPE})

    async def launches(self, request: web.Request) -> web.Response:
        """200; 400 for a bad limit; 503 if the state cannot be read."""
        limit = _number(request.query.get("limit") or str(USUAL_LAUNCHES))
        if not limit:
            raise InputError("limit must be a whole number above 0")
        found = await self._queries.launches(request.query.get("model") or None, min(limit, MOST_LAUNCHES))
        return _json({"launches": found})

    async def launch(self, request: web.Request) -> web.Response:
        """200; 404; 503 if the state cannot be read."""
        if not (launch := _number(request.match_info["id"])):
            raise NotFound("a launch's ID is a whole number above 0")
        return _json(await self._queries.launch(launch))

    async def plan(self, request: web.Request) -> web.Response:
        """200; 404 for an unknown model; 400 for an entry that cannot be read; 503 when busy or with no sample yet."""
        return _json(await self._queries.plan(request.match_info["model"], with_options=True))

    async def together(self, request: web.Request) -> web.Response:
        """200; 400 for a config that cannot be read; 503 when busy or with no sample yet."""
        return _json(await self._queries.together())

    async def events(self, request: web.Request) -> web.StreamResponse:
        """200, or 503 with too many streams. Nothing is queued for a client: it gets the latest status when it can."""
        if self._streams >= MOST_STREAMS:
            raise Busy("too many event streams are open")
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"})
        transport = request.transport
        if transport is None:
            return stream
        self._streams += 1
        try:
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, STREAM_BUFFER)
            await stream.prepare(request)
            await self._send_events(request, stream)
        except asyncio.TimeoutError:
            log.info("Dropped a client of /events that took nothing for %g s.", SLOW_CLIENT_SECONDS)
            transport.abort()
        except OSError:
            transport.abort()
        finally:
            self._streams -= 1
        return stream

    async def _send_events(self, request: web.Request, stream: web.StreamResponse) -> None:
        token = self._token()
        while not self._status_cache.closed and self._token() == token:
            self.connections.mark_active(request)
            changed = self._status_cache.changed
            event = b"event: status\ndata: %b\n\n" % self._status_cache.status_json()
            await asyncio.wait_for(stream.write(event), SLOW_CLIENT_SECONDS)
            await asyncio.sleep(EVENT_GAP)
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(changed.wait(), QUIET_SECONDS)


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(HEADERS)
    response.headers["Server"] = "llama-swap-sidecar"


def _number(text: str) -> int | None:
    is_number = text.isascii() and text.isdigit() and len(text) < 100
    return min(int(text), LARGEST_ID) if is_number else None


def _json(value: object, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=json.encode(value), status=status, headers=headers, content_type="application/json")


def _error(status: int, text: str, headers: dict[str, str] | None = None) -> web.Response:
    return _json({"error": mask_text(text)}, status, headers)
