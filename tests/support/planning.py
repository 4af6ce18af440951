"""Situations for the planner, and an engine in arithmetic that turns a plan into the record of its launch."""

import math

from msgspec import structs

from sidecar.core.launches import CacheLayout, EngineArgs, Installation, Launch, ModelSize
from sidecar.core.probes import ProbeResult, RankProbe
from sidecar.core.readings import HeldGpu, Holder, ProcessId, Snapshot
from sidecar.core.records import GpuSeen, LaunchRecord, Seen, Stray
from sidecar.core.settings import ModelSettings
from sidecar.core.units import GIB, KIB, MIB
from sidecar.planner.inputs import PlanInputs
from sidecar.planner.plan import make_plan
from sidecar.state.learning import learn

RTX_3090 = 25_295_323_136
VERSIONS = {"A": "0.9.0", "B": "0.10.2", "C1": "0.15.0", "C2": "0.20.2", "C3": "0.30.0", "D": "0.35.0"}


def gpu(index=0, held=0, total=RTX_3090, name="Xorg", kind="desktop", model=None, **facts):
    holders = [Holder(pid=None if kind == "unattributed" else 4242, name=name, bytes=int(held), kind=kind, model=model)]
    facts = {"name": f"card of {total}", "uuid": f"GPU-{index}", "capability": (8, 6), **facts}
    return HeldGpu(index=index, total=int(total), free=int(total - held), holders=holders if held else [], **facts)


def cards(count, first_holds=0):
    return [gpu(index, first_holds if index == 0 else 0) for index in range(count)]


def size(non_kv=9 * GIB, per_token=64 * KIB, length=8192, doubt=GIB):
    non_kv = int(non_kv)
    return ModelSize(
        weights=non_kv - GIB // 2,
        non_kv=non_kv,
        non_kv_low=int(non_kv - doubt / 2),
        non_kv_high=int(non_kv + doubt),
        cache=CacheLayout(per_token=int(per_token)),
        own_length=length,
    )


def probed(gpus, context, total=None):
    ranks = [
        RankProbe(rank=at, gpu=each.index, context=int(context), total=int(total or context))
        for at, each in enumerate(gpus)
    ]
    return ProbeResult(time=0, ranks=ranks)


def inputs(gpus, value=0.9, *, regime="C2", engine="vllm", model_size=None, plugins=None, env=None, **more):
    """Other keywords go to whichever of the arguments, the settings, the launch or the situation has them."""

    def of(kind):
        return {name: more.pop(name) for name in list(more) if name in kind.__struct_fields__}

    used = more.pop("uses", [each.index for each in gpus])
    takes = {"takes_value": True, "takes_env": True, "takes_guard": engine == "vllm", "launcher": "native"}
    outer = of(PlanInputs)
    launch = Launch(
        engine=engine,
        args=EngineArgs(utilization=value, **{"tp": len(used), **of(EngineArgs)}),
        env=env or {},
        gpus=used,
        installation=Installation(
            interpreter="python", version=VERSIONS.get(regime), regime=regime, plugins=plugins or {}
        ),
        size=size() if model_size is None else model_size or None,
        **takes | of(Launch),
    )
    settings = ModelSettings(**{"mode": "fit", "guard": "auto", **of(ModelSettings)})
    assert not more
    setup = {
        "engine": str(regime),
        "plugins": str(plugins),
        "env": str(env),
        "model": "m",
        "cards": str(used),
        "flags": "",
    }
    return PlanInputs(
        model="m", launch=launch, snapshot=Snapshot(gpus=gpus), settings=settings, **{"setup": setup, **outer}
    )


def codes(plan):
    return [finding.code for finding in plan.findings]


def said(plan):
    return " ".join(plan.reasons)


def record_of(inputs, plan, seen):
    number = 1 + max((record.id for record in inputs.history), default=0)
    return LaunchRecord(
        id=number,
        model="m",
        time=1.7e9 + number,
        boot="b",
        began=0,
        leader=ProcessId(1, 0),
        gpus=inputs.launch.gpus,
        setup=inputs.setup,
        plan=plan,
        seen=seen,
    )


def after(inputs, seen, plan=None):
    """The situation of the next launch."""
    record = record_of(inputs, plan or make_plan(inputs), seen)
    return structs.replace(inputs, learned=learn(inputs.learned, record))


def on(inputs, gpus):
    return structs.replace(inputs, snapshot=Snapshot(gpus=gpus))


class Engine:
    """vLLM 0.20's rules. `load` lists the allocations that traffic makes beyond the budget."""

    def __init__(
        self, *, non_kv=9 * GIB, per_token=64 * KIB, overhead=400 * MIB, load=(500 * MIB,), stray=0, curable=True
    ):
        self.non_kv, self.per_token, self.overhead, self.load = int(non_kv), per_token, int(overhead), load
        self.stray, self.curable = int(stray), curable

    def run(self, inputs):
        """The plan, what was seen of it, and the next situation."""
        plan = make_plan(inputs)
        seen = self._seen(inputs, plan)
        return plan, seen, after(inputs, seen, plan)

    def _seen(self, inputs, plan):
        roles = ["api_server", "engine_core", *["worker"] * (len(inputs.gpus) - 1)]
        roles = {"off": roles, "pin": roles[:2], "full": []}[plan.changes.guard if self.curable else "off"]
        strays = [Stray(0, pid, role, role, self.stray) for pid, role in enumerate(roles) if self.stray]
        value, first = plan.utilization.planned, inputs.gpus[0]
        could_have = {
            each.index: each.free - (len(strays) * self.stray if each is first else 0) for each in inputs.gpus
        }
        budget = math.ceil(value * first.total)

        def seen(peak, **facts):
            gpus = [
                GpuSeen(index=index, total=first.total, peak=peak, free_at_peak=most - peak)
                for index, most in could_have.items()
            ]
            return Seen(gpus=gpus, strays=strays, watched_start=True, **facts)

        peak, cache = self.overhead + budget, budget - self.non_kv
        if peak > min(could_have.values()):
            return seen(self.overhead, outcome="failed_start", cause="refused")
        args = inputs.launch.args
        context = args.max_model_len or inputs.launch.size.own_length
        if args.auto_length:
            context = min(context, cache // self.per_token)
        if cache < context * self.per_token:
            facts = {"kv_bytes": cache, "context": context, "context_bytes": context * self.per_token}
            return seen(self.non_kv, outcome="failed_start", cause="kv_too_small", **facts)
        facts = {"ready_after": 20.0, "kv_bytes": cache, "kv_tokens": cache // self.per_token, "context": context}
        for allocation in map(int, self.load):
            if peak + allocation > min(could_have.values()):
                return seen(peak, outcome="crashed", cause="out_of_memory", failed_allocation=allocation, **facts)
            peak += allocation
        return seen(peak, outcome="stopped", served=bool(self.load), **facts)

    def runs(self, inputs, count):
        """Each launch's (value, cause), and the situation after them."""
        results = []
        for _ in range(count):
            plan, seen, inputs = self.run(inputs)
            results.append((plan.utilization.planned, seen.cause))
        return results, inputs
