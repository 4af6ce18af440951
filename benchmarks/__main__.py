"""Measures the speed targets and prints them as a Markdown table. A whole run takes about twenty minutes.

Exit status: 0 when it has measured what this host allows, whether or not the targets are met; 1 when a part broke.
"""

import argparse
import os
import platform
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.endurance import measure_month, measure_swaps
from benchmarks.gguf import measure_gguf
from benchmarks.launching import measure_exec, measure_handover
from benchmarks.probe import measure_probe
from benchmarks.report import Row, Unmeasured, table
from benchmarks.scaling import measure_combinations, measure_scaling
from benchmarks.sharing import measure_sharing
from benchmarks.watching import measure_daemon, measure_status

PARTS: dict[str, Callable[[Bench], Iterator[Row]]] = {
    "exec": measure_exec,
    "probe": measure_probe,
    "handover": measure_handover,
    "daemon": measure_daemon,
    "status": measure_status,
    "swaps": measure_swaps,
    "month": measure_month,
    "scaling": measure_scaling,
    "combinations": measure_combinations,
    "sharing": measure_sharing,
    "gguf": measure_gguf,
}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    add("--scale", type=float, default=1.0, help="0.1 for a tenth of the runs, seconds, swaps, days and models")
    add("--host-nvml", action="store_true", help="for exec and daemon: the libnvidia-ml that this host would load")
    add("--no-install", action="store_true", help="use the sidecar of this Python, and nvitop-exporter from PATH")
    add("--torch-python", metavar="PYTHON", default=sys.executable, help="for probe: an interpreter that has torch")
    arguments = parser.parse_args()
    if unknown := [part for part in arguments.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; there are {', '.join(PARTS)}")
    if not 0 < arguments.scale <= 10:
        parser.error("--scale must be above 0, and at most 10")
    return arguments


def main() -> int:
    arguments, rows, status = _arguments(), list[Row](), 0
    began, load = time.monotonic(), os.getloadavg()[0]
    with tempfile.TemporaryDirectory(prefix="sidecar-benchmark-") as folder:
        bench = Bench(
            Path(folder), arguments.scale, not arguments.no_install, arguments.host_nvml, arguments.torch_python
        )
        for part in arguments.parts or PARTS:
            print(f"{time.monotonic() - began:4.0f} s  {part}", file=sys.stderr)
            try:
                rows += PARTS[part](bench)
            except Unmeasured as reason:
                rows.append(Row(part, "", "", None, str(reason)))
            except Exception as error:  # the other parts' figures are still worth having
                traceback.print_exc()
                rows.append(Row(part, "", "", None, f"It broke: {error!s:.200}"))
                status = 1
    machine = f"Python {platform.python_version()} on {len(os.sched_getaffinity(0))} {platform.machine()} cores"
    print(f"{table(rows)}\n\n{machine}, with a load of {load:.1f} at the start; {time.monotonic() - began:.0f} s.")
    return status


if __name__ == "__main__":
    sys.exit(main())
