"""Checks of what is running: the driver, the processes on the GPUs, and llama-swap's API."""

import asyncio
from collections import Counter
from collections.abc import Iterator

import aiohttp

from sidecar.core.text import listed, sentence
from sidecar.diagnosis.doctor.setup import Check, Setup, in_other_namespace
from sidecar.survey.swap_lookup import certificate_for
from sidecar.survey.workspace import api_key_for
from sidecar.swap.api import SwapClient, SwapError, UntrustedError
from sidecar.swap.source import Certificate

_ANSWER_SECONDS = 10.0
_DRIVER_FIX = (
    "Get `nvidia-smi` to work for this user: install the driver, reboot after upgrading it, or give the container "
    "its GPUs. Until then launches run as written."
)


def check_driver(setup: Setup) -> Iterator[Check]:
    reading = setup.reading
    if reading.error or not reading.gpus:
        cause = reading.error or "the driver lists none"
        yield Check("driver", "failed", f"No GPU can be read: {sentence(cause)}", _DRIVER_FIX)
        return
    if counts := Counter(gpu.name for gpu in reading.gpus if not gpu.error):
        cards = ", ".join(f"{count} x {name}" for name, count in counts.items())
        yield Check("driver", "ok", f"Driver {reading.driver or 'of unknown version'}, with {cards}.")
    for gpu in reading.gpus:
        if gpu.error:
            fix = "Look for Xid errors in the kernel's log (dmesg). A lost GPU usually takes a reboot."
            yield Check("driver", "failed", f"GPU{gpu.index} cannot be read: {sentence(gpu.error)}", fix)
        elif gpu.mig:
            yield Check("driver", "note", f"GPU{gpu.index} is split by MIG, so launches on it run as written.")


def check_pids(setup: Setup) -> Iterator[Check]:
    reading = setup.reading
    uses = [use for gpu in reading.gpus for use in gpu.uses]
    pids = {use.pid for use in uses}
    if not reading.gpus:
        return
    if reading.foreign_pids:
        text = "The driver's PIDs belong to another namespace, so memory cannot be traced to models or strays."
        yield Check("pids", "failed", text, "Start this container with `--pid=host` (in Compose, `pid: host`).")
    elif reading.wsl or any(use.bytes is None for use in uses):
        yield Check("pids", "note", "This driver gives no memory by process, so plans go by each card's free memory.")
    elif not pids:
        yield Check("pids", "note", "Nothing uses a GPU now.", "To check that PIDs can be seen, load a model first.")
    elif hidden := sorted(pids - reading.processes.keys()):
        text = f"These PIDs on the GPUs are not in /proc, and count as outsiders: {', '.join(map(str, hidden))}."
        yield Check("pids", "note", text, "If they are engines, let this user see them: /proc may have `hidepid`.")
    else:
        yield Check("pids", "ok", f"Every process on the GPUs ({len(pids)}) can be seen from here.")


def check_swap(setup: Setup) -> Iterator[Check]:
    """Never at a guessed address: another llama-swap may be there, and it would be sent this one's key."""
    workspace, swap = setup.workspace, setup.workspace.swap
    url = setup.swap_url or (swap.url if swap and not in_other_namespace(swap.pid, "net") else None)
    if url is None:
        text = "llama-swap has a network of its own" if swap else "No running llama-swap was found with this config"
        fix = "If it runs in a container, set `swap_url` in the settings to where this host reaches it."
        yield Check("swap_api", "note", f"{text}, so its API was not checked.", fix)
        return
    key = api_key_for(workspace.settings, setup.config)
    try:
        setup.states = asyncio.run(_first_states(url, key, certificate_for(url, workspace.settings, swap)))
    except SwapError as error:
        is_keyless = error.status == 401 and not workspace.settings.swap_api_key
        if is_keyless and setup.status and setup.status.swap == "connected":
            setup.states = {name: model.state for name, model in setup.status.models.items()}
            yield Check("swap_api", "ok", f"llama-swap answers at {url}, and accepts the key that the daemon has.")
        elif isinstance(error, UntrustedError):
            fix = "Set `swap_certificate` in the settings to its certificate, and renew that if it has expired."
            yield Check("swap_api", "failed", sentence(error), fix)
        elif error.status == 401:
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


async def _first_states(url: str, key: str | None, certificate: Certificate | None) -> dict[str, str]:
    async with aiohttp.ClientSession() as session:
        client = SwapClient(session, url, key, certificate)
        try:
            states = await asyncio.wait_for(anext(client.states(), None), _ANSWER_SECONDS)
        except asyncio.TimeoutError:
            raise SwapError(f"llama-swap at {url} did not answer in time") from None
    if states is None:
        raise SwapError(f"{url} does not answer as llama-swap does")
    return states
