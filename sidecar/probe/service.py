"""Probing a launch: when it may run, the retries that show broken P2P, and what is remembered."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from msgspec import structs

from sidecar.core.launches import Launch
from sidecar.core.probes import P2P_DISABLE, ProbeResult, Trial, Tuning
from sidecar.core.readings import Snapshot
from sidecar.core.secrets import mask_text
from sidecar.core.text import printable
from sidecar.core.units import MIB
from sidecar.engines.registry import engine_for
from sidecar.probe import cache
from sidecar.probe.layout import Layout, layout_of, obstacle_to_probing
from sidecar.probe.run import QUICK, STEADY, Run, Timing
from sidecar.probe.safety import (
    AllReduceError,
    NotNowError,
    ProbeError,
    TimeLimit,
    launch_under_way,
    unsafe_because,
    untrusted_library,
)
from sidecar.probe.turn import POLL_SECONDS, ProbeLock
from sidecar.state.store import Store

LEAST_SAVING = 64 * MIB
MOST_SLOWDOWN = 0.05
HANG_SHARE = 0.2  # of the time limit, which must hold two hangs and three starts
SHORTEST_HANG_SECONDS = 2.0

Progress = Callable[[str], None]
Cancelled = Callable[[], bool]


def probe(
    launch: Launch,
    snapshot: Snapshot,
    store: Store,
    *,
    timeout: float,
    progress: Progress | None = None,
    cancelled: Cancelled | None = None,
    for_launch: bool = False,
    ahead: bool = False,
    remember: bool = True,
) -> ProbeResult:
    """Runs the probe and caches its result, failures too. One that was cancelled or unsafe is not cached."""
    asked = time.time()
    try:
        with _locked_run(launch, snapshot, store, timeout, QUICK, progress, cancelled, for_launch) as run:
            known = cache.cached_probe(launch, snapshot, store)
            if known and asked <= known.time <= time.time():
                return known  # from the probe that this one waited for
            result = _outcome(_measure_checking_p2p, run, layout_of(launch, snapshot))
            if remember:
                cache.remember(result, launch, snapshot, store, ahead=ahead)
            return result
    except NotNowError as reason:
        return _failure(reason)


def tune(
    launch: Launch,
    snapshot: Snapshot,
    store: Store,
    *,
    timeout: float,
    progress: Progress | None = None,
    cancelled: Cancelled | None = None,
    remember: bool = True,
) -> Tuning:
    """The probe as it is, then under each setting. `timeout` is for each run. Only a whole tuning is cached."""
    try:
        with _locked_run(launch, snapshot, store, timeout, STEADY, progress, cancelled, for_launch=False) as run:
            layout = layout_of(launch, snapshot)
            baseline = _outcome(_measure_checking_p2p, run, layout)
            tuning = Tuning(time=time.time(), baseline=baseline)
            if remember:
                cache.remember(baseline, launch, snapshot, store)
            if baseline.error:
                return tuning
            fixed = engine_for(launch.engine).nccl_env(launch) | ({P2P_DISABLE: "1"} if baseline.p2p_broken else {})
            settings = _settings_to_try(layout, fixed)
            for number, setting in enumerate(settings, 1):
                run.progress(f"trial {number} of {len(settings)}: {setting_text(setting)}")
                limit = replace(run.limit, deadline=time.monotonic() + timeout)
                result = _outcome(
                    Run.measure, replace(run, limit=limit, progress=_quiet), _with(layout, fixed | setting)
                )
                tuning.trials.append(judge(setting, result, baseline))
            if remember:
                cache.remember(tuning, launch, snapshot, store)
            return tuning
    except NotNowError as reason:
        return Tuning(time=time.time(), baseline=_failure(reason))


def _settings_to_try(layout: Layout, fixed: Collection[str]) -> list[dict[str, str]]:
    """One variable at a time, apart from the `fixed` ones and the values that are in force already."""
    env, tries = layout.env, []
    if layout.communicators:
        tries += [("NCCL_BUFFSIZE", str(2 * MIB)), ("NCCL_BUFFSIZE", str(MIB))]
        tries += [("NCCL_MAX_NCHANNELS", "8"), ("NCCL_MAX_NCHANNELS", "2")]
        if "NCCL_MIN_NCHANNELS" in env:  # a floor costs memory only where it was raised
            tries.append(("NCCL_MIN_NCHANNELS", "1"))
        for switch, default in ((P2P_DISABLE, "0"), ("NCCL_NVLS_ENABLE", "1"), ("NCCL_CUMEM_ENABLE", "1")):
            tries.append((switch, "1" if env.get(switch, default) == "0" else "0"))
    tries.append(("CUDA_DEVICE_MAX_CONNECTIONS", "1"))
    return [{name: value} for name, value in tries if name not in fixed and env.get(name) != value]


def judge(setting: dict[str, str], result: ProbeResult, baseline: ProbeResult) -> Trial:
    if result.error:
        return Trial(env=setting, result=result)
    before, after = memory_by_card(baseline), memory_by_card(result)
    saved = min(before.get(gpu, 0) - after.get(gpu, 0) for gpu in {rank.gpu for rank in baseline.ranks})
    slowdown = 0.0
    if baseline.latency and baseline.bandwidth and result.latency and result.bandwidth:
        slowdown = max(result.latency / baseline.latency, baseline.bandwidth / result.bandwidth) - 1
    helps = saved >= LEAST_SAVING and slowdown < MOST_SLOWDOWN
    return Trial(env=setting, result=result, saved=saved, slowdown=slowdown, helps=helps)


def memory_by_card(result: ProbeResult) -> dict[int, int]:
    cards: dict[int, int] = {}
    for rank in result.ranks:
        for gpu, size in ((rank.gpu, rank.total), *rank.elsewhere.items()):
            cards[gpu] = cards.get(gpu, 0) + size
    return cards


def setting_text(setting: dict[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in setting.items())


@contextmanager
def _locked_run(
    launch: Launch,
    snapshot: Snapshot,
    store: Store,
    timeout: float,
    timing: Timing,
    progress: Progress | None,
    cancelled: Cancelled | None,
    for_launch: bool,
) -> Iterator[Run]:
    """Raises NotNowError unless the probe may run."""
    if reason := obstacle_to_probing(launch, snapshot) or unsafe_because(launch, snapshot):
        raise NotNowError(reason)
    if not for_launch and (reason := untrusted_library(layout_of(launch, snapshot))):
        raise NotNowError(reason)
    with closing(ProbeLock(store.folder, launch.gpus or [], for_launch=for_launch)) as lock:
        limit = TimeLimit(time.monotonic() + timeout, lambda: lock.is_cancelled() or bool(cancelled and cancelled()))
        while not lock.take():
            # A run on the last of the time would fail, and be remembered as a probe that cannot run.
            if limit.left() < timeout / 2 or limit.cancelled():
                raise NotNowError("another probe is running")
            time.sleep(POLL_SECONDS)
        if limit.left() <= 0:
            raise NotNowError("there is no time for a probe")
        # Checked under the lock: a launch that is recorded later finds the lock taken, and cancels the probe.
        if reason := launch_under_way(launch, snapshot, store, for_launch=for_launch):
            raise NotNowError(reason)
        yield Run(limit, timing, progress or _quiet, lock.descriptor)


def _outcome(measure: Callable[[Run, Layout], ProbeResult], run: Run, layout: Layout) -> ProbeResult:
    began = time.monotonic()
    try:
        result = measure(run, layout)
    except (ProbeError, OSError) as error:
        result = _failure(error)
    return structs.replace(result, time=time.time(), seconds=time.monotonic() - began)


def _measure_checking_p2p(run: Run, layout: Layout) -> ProbeResult:
    """P2P is called broken only if the all-reduce fails with it, passes without it, and fails with it once more."""
    if P2P_DISABLE in layout.env or layout.shares_cards:
        return run.measure(layout)
    hang_seconds = max(SHORTEST_HANG_SECONDS, run.limit.left() * HANG_SHARE)
    try:
        return run.measure(layout, hang_seconds)
    except AllReduceError as error:
        symptom = str(error)
    run.progress(f"{symptom}; trying without P2P")
    try:
        without = run.measure(_with(layout, {P2P_DISABLE: "1"}), hang_seconds)
    except ProbeError as error:
        raise ProbeError(f"{symptom}; and with {P2P_DISABLE}=1, {error}") from error
    run.progress("it passes without P2P; trying with it once more")
    try:
        return run.measure(layout, hang_seconds)
    except AllReduceError:
        return structs.replace(without, p2p_broken=True)
    except ProbeError as error:
        raise ProbeError(f"{symptom}, but passed with {P2P_DISABLE}=1; on the next try, {error}") from error


def _with(layout: Layout, setting: dict[str, str]) -> Layout:
    return structs.replace(layout, env=layout.env | setting)


def _failure(error: Exception) -> ProbeResult:
    return ProbeResult(time=time.time(), error=printable(mask_text(str(error))))


def _quiet(step: str) -> None:
    """Discards progress."""
