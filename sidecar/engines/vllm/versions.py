"""What changed between vLLM's releases, as far as memory is concerned."""

from typing import Any

from msgspec.structs import replace

from sidecar.core.launches import Installation, Regime
from sidecar.engines.models.deployment import Behaviour, Range
from sidecar.engines.python_engine import version_numbers


class Release(Behaviour, kw_only=True, frozen=True):
    """The defaults are for a release that is not known."""

    since: tuple[int, ...] = ()
    regime: Regime | None = None
    default_value: float = 0.9  # the lower of the two, so that no change raises it; in regime D, without self-sizing
    disables_cumem: bool = False  # it sets NCCL_CUMEM_ENABLE=0
    always_groups_experts: bool = False  # it makes the experts' communicator for a dense model too
    prefers_flashinfer: bool = False  # for sampling, where it takes the low end of `logit_bytes`
    starts_cublas_first: bool = False  # before it looks at free memory
    undercounts_hybrids: bool = False  # in the token count that it logs
    charges_outside_weights: bool = True  # what `vllm preload` holds counts towards the budget


# Each row has what changed in that release. The regimes are these. A: others' memory comes out of the budget. B: a
# start check, before NCCL is set up. C1: after it. C2: CUDA graphs count towards the budget. C3: so does all else that
# the process takes. D: it sizes itself to what is free.
_CHANGES: dict[tuple[int, ...], dict[str, Any]] = {
    (0, 2): {  # a build made without tags calls itself 0.1.devN, which says nothing
        "regime": "A",
        "disables_cumem": True,
        "always_groups_experts": True,
        "undercounts_hybrids": True,
        "charges_outside_weights": False,
        "logit_bytes": Range(38, 10, 38),  # without FlashInfer, it sorts them
        "prefers_flashinfer": True,
        "keeps_expert_workspace": False,
        "graphs": Range(),
        "mxfp4_needs_marlin": True,
    },
    (0, 9, 1): {"regime": "B"},
    (0, 10, 2): {"disables_cumem": False},
    (0, 11): {"regime": "C1"},
    (0, 11, 1): {"logit_bytes": Range.around(38), "prefers_flashinfer": False},
    (0, 12): {"mxfp4_needs_marlin": False},
    (0, 13): {"keeps_expert_workspace": True},
    (0, 14): {"always_groups_experts": False, "checks_all_stages": True},
    (0, 17): {"logit_bytes": Range.around(14), "checks_all_stages": False},  # a Triton kernel replaces the sort
    (0, 20): {"regime": "C2", "default_value": 0.92, "graphs": Range.around(1), "state_block_floor": True},
    (0, 20, 2): {"undercounts_hybrids": False},
    (0, 21): {"logit_bytes": Range(10, 10, 14), "prefers_flashinfer": True},
    (0, 23): {"logit_bytes": Range(10, 2, 14), "prefers_flashinfer": False},  # the V2 runner profiles greedily
    (0, 25): {"logit_bytes": Range(6, 2, 14)},
    (0, 26): {"steps_in_flight": True, "caches_state_prefixes": True},
    (0, 27): {"regime": "C3"},
    (0, 28): {"logit_bytes": Range(6, 4, 14)},
    (0, 30): {"yarn_stretches": False},
    (0, 32): {"charges_outside_weights": True},
    (0, 33): {"starts_cublas_first": True},
    (0, 34): {"regime": "D", "vision_on_every_stage": False, "reserved_peak": 1.25},  # what torch reserves for it
}


def _releases() -> list[Release]:
    releases = [_UNKNOWN]
    for since, changes in _CHANGES.items():
        releases.append(replace(releases[-1], since=since, **changes))
    return releases[1:]


_UNKNOWN = Release()
RELEASES = _releases()


def release_of_version(version: str | None) -> Release:
    numbers = version_numbers(version)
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
