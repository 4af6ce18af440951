"""Checks of the driver, and of what it shows of processes."""

from collections import Counter
from collections.abc import Iterator

from sidecar.cli.doctor.check import Check, sentence
from sidecar.cli.doctor.setup import Setup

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
        text = "The driver's PIDs belong to another namespace, so memory cannot be traced to models or stray contexts."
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
