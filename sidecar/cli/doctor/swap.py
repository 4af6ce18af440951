"""Checks of the running llama-swap: its API and key, and what it has loaded."""

import asyncio
from collections.abc import Iterator

import aiohttp

from sidecar.cli.doctor.check import Check, sentence
from sidecar.cli.doctor.setup import Setup, is_elsewhere
from sidecar.swap.api import SwapClient, SwapError
from sidecar.watch.detectors.scene import listed

_ANSWER_SECONDS = 10.0


def check_swap(setup: Setup) -> Iterator[Check]:
    """Never at a guessed address: another llama-swap may be there, and it would be sent this one's key."""
    workspace, swap = setup.workspace, setup.workspace.swap
    url = setup.swap_url or (swap.url if swap and not is_elsewhere(swap.pid, "net") else None)
    if url is None:
        text = "llama-swap has a network of its own" if swap else "No running llama-swap was found with this config"
        fix = "If it runs in a container, set `swap_url` in the settings to where this host reaches it."
        yield Check("swap_api", "note", f"{text}, so its API was not checked.", fix)
        return
    key = workspace.settings.swap_api_key or next(iter(setup.config.api_keys if setup.config else ()), None)
    try:
        setup.states = asyncio.run(_first_states(url, key))
    except SwapError as error:
        if error.status == 401:
            text = f"llama-swap at {url} {'refuses the key' if key else 'needs a key, and none is known'}."
            yield Check("swap_api", "failed", text, "Set `swap_api_key` in the settings to one of its `apiKeys`.")
        else:
            fix = "Start llama-swap, or set `swap_url` in the settings to where this host reaches it."
            yield Check("swap_api", "failed", sentence(error), fix)
        return
    yield Check("swap_api", "ok", f"llama-swap answers at {url}{', and accepts the key' if key else ''}.")
    if missing := [model for model in setup.entries if model not in setup.states and "${" not in model]:
        text = f"llama-swap has not loaded the config as it is now. It lacks: {listed(missing)}."
        yield Check("swap_api", "failed", text, reload_text(setup))


def reload_text(setup: Setup) -> str:
    swap = setup.workspace.swap
    return f"Reload llama-swap{f' (kill -HUP {swap.pid})' if swap else ''}, which stops the loaded models."


async def _first_states(url: str, key: str | None) -> dict[str, str]:
    async with aiohttp.ClientSession() as session:
        try:
            states = await asyncio.wait_for(anext(SwapClient(session, url, key).states(), None), _ANSWER_SECONDS)
        except asyncio.TimeoutError:
            raise SwapError(f"llama-swap at {url} did not answer in time") from None
    if states is None:
        raise SwapError(f"{url} does not answer as llama-swap does")
    return states
