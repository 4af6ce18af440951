"""Finding llama-swap, and talking to it."""

import asyncio
import sys

import aiohttp
import pytest

from sidecar.core.settings import Settings
from sidecar.survey.swap_lookup import locate_config, running_swap
from sidecar.swap.api import SwapClient, SwapError
from sidecar.swap.source import ConfigSource, derived_head, source_from_arguments, url_from_arguments
from tests.support.http import request
from tests.support.llama_swap import running_llama_swap
from tests.support.processes import free_port, free_ports

SHOW_PARENT = "from sidecar.survey.swap_lookup import *; print('parent', parent_swap().pid, flush=True)"


@pytest.mark.parametrize(
    ("flags", "source", "url"),
    [
        ("-watch-config --config a.yaml", ConfigSource("/cwd/a.yaml"), "http://127.0.0.1:8080"),
        ("-config-dir=/d -listen 10.0.0.1:1", ConfigSource(None, "/d"), "http://10.0.0.1:1"),
        ("-config-dir d -config /b -config-dir= -tls-cert-file c", ConfigSource("/b"), "https://127.0.0.1:8443"),
        ("-listen [::]:2", ConfigSource("/cwd/config.yaml"), "http://127.0.0.1:2"),
    ],
)
def test_command_line(flags, source, url):
    argv = ["llama-swap", *flags.split()]
    assert (source_from_arguments(argv, "/cwd"), url_from_arguments(argv)) == (source, url)


def test_order_of_places(tmp_path, monkeypatch):
    settings = Settings(swap_config="/settings.yaml")
    monkeypatch.setenv("SIDECAR_SWAP_CONFIG", str(tmp_path))
    assert locate_config("/given.yaml", settings) == ConfigSource("/given.yaml")
    assert locate_config(f"/given.yaml:{tmp_path}", settings) == ConfigSource("/given.yaml", str(tmp_path))
    assert locate_config(None, settings) == ConfigSource(folder=str(tmp_path))
    monkeypatch.delenv("SIDECAR_SWAP_CONFIG")
    assert locate_config(None, settings) == ConfigSource("/settings.yaml")


def test_real_llama_swap(tmp_path, llama_swap_binary):
    source, derived = ConfigSource(str(tmp_path / "source.yaml")), tmp_path / "derived.yaml"
    derived.write_text(
        f"{derived_head(source)}startPort: {free_ports(2)}\napiKeys: [key]\nmodels:\n  org/a b%:\n    aliases: [m]\n"
        f'    checkEndpoint: /\n    cmd: |\n      {sys.executable} -c "{SHOW_PARENT}; import http.server as h;\n'
        "      h.HTTPServer(('127.0.0.1', ${PORT}), h.SimpleHTTPRequestHandler).serve_forever()\"\n"
        "    proxy: http://127.0.0.1:${PORT}\n"
    )

    async def talk(swap):
        async with aiohttp.ClientSession() as session:
            with pytest.raises(SwapError, match="401; set swap_api_key"):
                await anext(SwapClient(session, swap.url).states())
            client = SwapClient(session, swap.url, "key")
            states = client.states()
            assert await anext(states) == {"org/a b%": "stopped"}
            with pytest.raises(SwapError):
                await anext(client.log("../../upstream/m/"))
            assert await anext(client.states()) == {"org/a b%": "stopped"}
            await asyncio.to_thread(request, f"{swap.url}/upstream/m/", headers={"Authorization": "Bearer key"})
            while await anext(states) != {"org/a b%": "ready"}:
                pass
            log = client.log("org/a b%")
            assert f"parent {swap.process.pid}".encode() in await anext(log)
            await log.aclose()
            await states.aclose()

    with running_llama_swap(llama_swap_binary, derived) as swap:
        found = running_swap(source)
        assert (found.pid, found.url, found.source) == (swap.process.pid, swap.url, ConfigSource(str(derived)))
        assert running_swap(ConfigSource(str(tmp_path / "other.yaml"))) is None
        assert locate_config(str(derived), Settings()) == source
        asyncio.run(talk(swap))


def test_nothing_listening():
    async def ask():
        async with aiohttp.ClientSession() as session:
            await anext(SwapClient(session, f"http://user:hunter2@127.0.0.1:{free_port()}").states())

    with pytest.raises(SwapError, match=r"cannot reach llama-swap at http://\*\*\*@"):
        asyncio.run(ask())
