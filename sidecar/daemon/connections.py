"""Dropping HTTP clients that never finish a request or never read the answer, before they use up the descriptors."""

import asyncio

from aiohttp import web

IDLE_SECONDS = 45.0  # a connection goes after one to two such spans


class Connections:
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
