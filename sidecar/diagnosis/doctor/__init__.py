"""Checks the set-up. Each check yields its results, with a fix for every failure."""

import tempfile
from collections.abc import Iterator
from contextlib import closing

from sidecar.core.text import sentence
from sidecar.diagnosis.doctor.configs import (
    check_capacity,
    check_entries,
    check_settings,
    check_swap_config,
    check_timeout,
)
from sidecar.diagnosis.doctor.derived import check_derived
from sidecar.diagnosis.doctor.outcome import check_outcome
from sidecar.diagnosis.doctor.running import check_driver, check_pids, check_swap
from sidecar.diagnosis.doctor.setup import Check, Setup
from sidecar.diagnosis.doctor.state import check_daemon, check_state, check_wrapper
from sidecar.diagnosis.doctor.units import check_units

_CHECKS = {
    "driver": check_driver,
    "pids": check_pids,
    "settings": check_settings,
    "swap_config": check_swap_config,
    "entries": check_entries,
    "capacity": check_capacity,
    "timeout": check_timeout,
    "swap_api": check_swap,
    "derived": check_derived,
    "state": check_state,
    "wrapper": check_wrapper,  # after llama-swap has said what is running
    "units": check_units,
    "daemon": check_daemon,
    "launch": check_outcome,
}
_UNFORESEEN = "Put right what this names, or what failed above. If it stays, report it as a fault of the sidecar."


def examine(config: str | None, swap_config: str | None, swap_url: str | None) -> list[Check]:
    with tempfile.TemporaryDirectory(prefix="sidecar-doctor-") as scratch:
        setup = Setup(config, swap_config, swap_url, scratch)
        with closing(setup.store):
            return list(_results(setup))


def _results(setup: Setup) -> Iterator[Check]:
    for name, check in _CHECKS.items():
        try:
            for result in check(setup):
                if result.status == "failed":
                    setup.failed.add(result.name)
                yield result
        except Exception as error:  # one broken thing must not hide the other checks
            cause = sentence(str(error) or type(error).__name__)
            yield Check(name, "failed", f"This could not be checked: {cause}", _UNFORESEEN)
