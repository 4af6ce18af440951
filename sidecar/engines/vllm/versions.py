"""What changed between vLLM's releases, as far as memory is concerned."""

from typing import NamedTuple

from sidecar.core.launches import Installation, Regime


class Release(NamedTuple):
    since: tuple[int, ...]
    regime: Regime | None
    default_value: float  # in regime D, where self-sizing is off
    disables_cumem: bool  # it sets NCCL_CUMEM_ENABLE=0
    always_groups_experts: bool  # it makes the experts' communicator for a dense model too


# A: others' memory comes out of the budget. B: a start check, before NCCL is set up. C1: after it. C2: CUDA graphs
# count towards the budget. C3: so does all else that the process takes. D: it sizes itself to what is free.
RELEASES = (
    Release((0, 2), "A", 0.9, True, True),  # a build made without tags calls itself 0.1.devN, which says nothing
    Release((0, 9, 1), "B", 0.9, True, True),
    Release((0, 10, 2), "B", 0.9, False, True),
    Release((0, 11), "C1", 0.9, False, True),
    Release((0, 14), "C1", 0.9, False, False),
    Release((0, 20), "C2", 0.92, False, False),
    Release((0, 27), "C3", 0.92, False, False),
    Release((0, 34), "D", 0.92, False, False),
)
_UNKNOWN = Release((), None, 0.9, False, False)  # the lower default, so that a change never raises the value


def release_of_version(version: str | None) -> Release:
    """`version` is such as `v0.20.2rc1.dev9`."""
    text = (version or "").strip().removeprefix("v")[:32]
    parts = text[: len(text) - len(text.lstrip("0123456789."))].rstrip(".").split(".")
    numbers = tuple(map(int, parts[:3])) if len(parts) > 1 and all(parts) else ()
    return next((release for release in reversed(RELEASES) if numbers >= release.since), _UNKNOWN)


def release_of(installation: Installation | None) -> Release:
    """Where the code shows another regime than the number does, the nearest release of that regime."""
    if installation is None:
        return _UNKNOWN
    numbered = release_of_version(installation.version)
    alike = [release for release in RELEASES if release.regime == installation.regime]
    if not alike:
        return _UNKNOWN
    return numbered if numbered in alike else alike[0] if () < numbered.since < alike[0].since else alike[-1]
