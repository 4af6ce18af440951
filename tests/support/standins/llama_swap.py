"""A stand-in for llama-swap: its flags, signals, child processes, and the routes that the tests and the sidecar call.

It reads its config with the sidecar's loader, so only the real program can show a fault in that. It has no `ttl`, does
not stream answers, and does not wait for requests in flight before it stops a model.
"""

import argparse
import asyncio
import ctypes
import json
import os
import shlex
import shutil
import signal
import ssl
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import aiohttp
import yaml
from aiohttp import web

from sidecar.core.errors import InputError
from sidecar.swap.config import load_config
from sidecar.swap.source import ConfigSource

STARTING_GRACE, UNLOAD_GRACE, RELOAD_GRACE = 5, 10, 30  # seconds from the request to stop until SIGKILL
PIPE_SECONDS = 10  # how long it waits for workers that outlive their leader
LOG_HISTORY = 100 * 1024

# Not os.environ, to which Python adds LC_CTYPE under the C locale.
ENV = dict(os.fsdecode(item).partition("=")[::2] for item in Path("/proc/self/environ").read_bytes().split(b"\0")[:-1])


def say(text):
    print(f"[INFO] {text}", flush=True)


async def finishes(task, seconds):
    return bool((await asyncio.wait([task], timeout=seconds))[0])


async def until_exit(process):
    while process.poll() is None:
        await asyncio.sleep(0.01)


class Model:
    def __init__(self, entry, server):
        self.entry, self.server = entry, server
        self.state, self.history, self.log_readers = "stopped", b"", []
        self.env = ENV | dict(item.partition("=")[::2] for item in entry.env)
        self.process = self.lifetime = self.starting = None

    def set_state(self, state):
        self.state = state
        for reader in self.server.event_readers:
            reader.put_nowait(self.server.event())

    def spawn(self, argv, **options):
        """A bare name is looked up on llama-swap's PATH, not the entry's."""
        program = shutil.which(argv[0], path=ENV.get("PATH", "")) or f"/not-found/{argv[0]}"
        return subprocess.Popen(argv, executable=program, env=self.env, stdin=subprocess.DEVNULL, **options)

    def start(self):
        pipe = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.process = self.spawn(self.entry.argv, preexec_fn=os.setpgrp, **pipe)
        self.set_state("starting")
        self.lifetime = asyncio.create_task(self._live())
        self.starting = asyncio.create_task(self._until_ready())

    async def _live(self):
        output = asyncio.create_task(self._copy_output(self.process.stdout))
        await until_exit(self.process)
        await finishes(output, PIPE_SECONDS)
        output.cancel()
        self.set_state("stopped")

    async def _copy_output(self, pipe):
        stream, loop = asyncio.StreamReader(), asyncio.get_running_loop()
        transport, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(stream), pipe)
        try:
            while chunk := await stream.read(65536):
                self.history = (self.history + chunk)[-LOG_HISTORY:]
                if self.server.written.get("logToStdout") in ("both", "upstream"):
                    os.write(1, chunk)
                for reader in self.log_readers:
                    reader.put_nowait(chunk)
        finally:
            transport.close()

    async def _until_ready(self):
        """Why it did not become ready, if so."""
        lifetime, timeout, clock = self.lifetime, self.server.config.health_timeout, asyncio.get_running_loop().time
        deadline = clock() + timeout
        while not await finishes(lifetime, 0.25):
            if clock() > deadline:
                await self.stop(STARTING_GRACE)
                return f"health check timed out after {timeout}s"
            if await self._is_healthy() and self.state == "starting":
                self.set_state("ready")
                return None
        return "upstream command exited prematurely"

    async def _is_healthy(self):
        with suppress(aiohttp.ClientError, asyncio.TimeoutError):
            if self.entry.check_endpoint == "none":
                return True
            url = self.entry.proxy + self.entry.check_endpoint
            async with self.server.session.get(url, timeout=aiohttp.ClientTimeout(5)) as answer:
                return answer.status == 200
        return False

    async def stop(self, grace):
        if self.state == "stopped":
            return
        process, lifetime = self.process, self.lifetime
        if self.state != "stopping":
            grace = STARTING_GRACE if self.state == "starting" else grace
            self.set_state("stopping")
            if command := shlex.split(self.entry.stop_command.replace("${PID}", str(process.pid))):
                await until_exit(self.spawn(command))
            else:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGTERM)
        if not await finishes(lifetime, grace):
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        await asyncio.shield(lifetime)


class Server:
    """What one loading of the config serves. A reload makes a new one."""

    def __init__(self, source, session):
        self.config, self.session = load_config(source, ENV), session
        self.written = {}  # for the keys that the sidecar's loader does not keep
        with suppress(yaml.YAMLError, ValueError):
            self.written = yaml.safe_load(Path(source.files()[0]).read_bytes()) or {}
        self.models = {name: Model(entry, self) for name, entry in self.config.models.items()}
        self.event_readers, self.routing = [], asyncio.Lock()
        self.preloading = asyncio.create_task(self._preload())

    async def _preload(self):
        for name in self.written.get("hooks", {}).get("on_startup", {}).get("preload", []):
            with suppress(web.HTTPException):
                await self.ready(name)

    def find(self, name, error=web.HTTPNotFound):
        try:
            return self.models[self.config.find(name).id]
        except InputError:
            raise error(text="model not found") from None

    def running(self):
        return {name: model for name, model in self.models.items() if model.state != "stopped"}

    def event(self):
        models = json.dumps([{"id": name, "state": model.state} for name, model in self.models.items()])
        return f"event:message\ndata:{json.dumps({'type': 'modelStatus', 'data': models})}\n\n".encode()

    async def ready(self, name):
        model = self.find(name)
        async with self.routing:
            evicted = self.config.routing.evicted(model.entry.id, list(self.running()))
            leaving = [self.models[each] for each in evicted] + [model] * (model.state == "stopping")
            await asyncio.gather(*(each.starting for each in leaving))
            await asyncio.gather(*(each.stop(self.config.health_timeout) for each in leaving))
            try:
                if model.state == "stopped":
                    model.start()
            except (OSError, IndexError) as error:
                raise web.HTTPInternalServerError(text=f"failed to start command: {error}") from None
        if problem := await asyncio.shield(model.starting):
            raise web.HTTPInternalServerError(text=problem)
        return model

    async def stop(self, grace):
        await asyncio.gather(*(model.stop(grace) for model in self.models.values()))

    async def close(self):
        self.preloading.cancel()
        await self.stop(RELOAD_GRACE)
        for reader in self.event_readers + [each for model in self.models.values() for each in model.log_readers]:
            reader.put_nowait(None)

    async def answer(self, request):
        path, keys = request.path, self.config.api_keys
        key = request.headers.get("x-api-key") or request.headers.get("Authorization", "").removeprefix("Bearer ")
        if path == "/health":
            return web.Response(text="OK")
        if keys and key not in keys:
            raise web.HTTPUnauthorized
        if path == "/api/events":
            return await self._stream(request, self.event_readers, self.event())
        if path.startswith("/logs/stream/"):
            model = self.find(path.removeprefix("/logs/stream/"), web.HTTPBadRequest)
            return await self._stream(request, model.log_readers, model.history)
        if path.startswith("/api/models/unload"):
            name = path.removeprefix("/api/models/unload").removeprefix("/")
            await (self.find(name) if name else self).stop(UNLOAD_GRACE)
            return web.Response(text="OK")
        if path.startswith("/upstream/"):
            name, _, rest = path.removeprefix("/upstream/").partition("/")
            return await self._forward(request, name, f"/{rest}")
        if request.method == "POST" and path.startswith("/v1/"):
            return await self._forward(request, (await request.json())["model"], path)
        return web.json_response(self._listing(path))

    def _listing(self, path):
        if path == "/running":
            running = self.running().items()
            return {"running": [{"model": name, "state": m.state, "proxy": m.entry.proxy} for name, m in running]}
        if path == "/v1/models":
            written = self.written.get("models") or {}
            return {"data": [{"id": name} for name in self.models if not (written.get(name) or {}).get("unlisted")]}
        raise web.HTTPNotFound

    async def _stream(self, request, readers, first):
        chunks, stream = asyncio.Queue(), web.StreamResponse()
        chunks.put_nowait(first)
        readers.append(chunks)
        with suppress(ConnectionError):
            await stream.prepare(request)
            while (chunk := await chunks.get()) is not None:
                await stream.write(chunk)
        readers.remove(chunks)
        return stream

    async def _forward(self, request, name, path):
        body, model = await request.read(), await self.ready(name)
        url = model.entry.proxy + path
        try:
            async with self.session.request(request.method, url, params=request.query, data=body or None) as answer:
                return web.Response(status=answer.status, body=await answer.read())
        except aiohttp.ClientError:
            raise web.HTTPBadGateway from None


async def watch(source, signals):
    def stamps():
        with suppress(OSError):
            return [(os.stat(file).st_mtime_ns, os.stat(file).st_size) for file in source.files()]

    known = stamps()
    while True:
        await asyncio.sleep(0.5)
        if known != (known := stamps()):
            signals.put_nowait(signal.SIGHUP)


async def serve(flags):
    source, tls = ConfigSource(flags.config or None, flags.config_dir or None), None
    if flags.tls_cert_file:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(flags.tls_cert_file, flags.tls_key_file)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
        server, signals = Server(source, session), asyncio.Queue()
        tasks = [asyncio.create_task(watch(source, signals))] if flags.watch_config else []
        # As in the real one, SIGHUP ends the process until just before it listens.
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
        runner = web.ServerRunner(web.Server(lambda request: server.answer(request)))
        await runner.setup()
        host, _, port = flags.listen.rpartition(":")
        await web.TCPSite(runner, host, int(port), ssl_context=tls).start()
        while await signals.get() == signal.SIGHUP:
            try:
                old, server = server, Server(source, session)
            except InputError as error:
                say(f"failed to reload config: {error}")
                continue
            tasks.append(asyncio.create_task(old.close()))  # the new config is live before the old models have gone
            tasks[-1].add_done_callback(lambda _: say("configuration reloaded"))
        await asyncio.gather(server.close(), *tasks[flags.watch_config :])


def hide_the_interpreter():
    """Makes the process's command line `.../llama-swap FLAGS`. Slashes fill the room that Python's own words took."""
    room = len(Path("/proc/self/cmdline").read_bytes())
    line = b"".join(os.fsencode(word) + b"\0" for word in (os.path.abspath(PROGRAM), *sys.argv[1:]))
    libc = ctypes.CDLL(None)
    ctypes.memmove(ctypes.c_void_p.in_dll(libc, "program_invocation_name"), line.rjust(room, b"/")[-room:], room)
    libc.prctl(15, b"llama-swap", 0, 0, 0)  # PR_SET_NAME


PROGRAM = sys.orig_argv[-len(sys.argv)]

if __name__ == "__main__":
    hide_the_interpreter()
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in ("config", "config-dir", "listen", "tls-cert-file", "tls-key-file"):
        parser.add_argument(f"-{flag}", f"--{flag}", required=flag == "listen")
    parser.add_argument("-watch-config", "--watch-config", action="store_true")
    try:
        asyncio.run(serve(parser.parse_args()))
    except (InputError, OSError) as error:
        sys.exit(f"failed to start: {error}")
