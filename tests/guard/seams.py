"""The parts of vLLM that the guard hooks, in each form that they have had. The tests run it as a program.

It takes a JSON object, starts one worker, and prints the value that the worker ended up with, or the error.
With `source`, a folder that holds a real `vllm` package, the worker's functions are that release's own.
"""

import ast
import builtins
import json
import math
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

GIB = 2**30
case = SimpleNamespace(**json.loads(sys.argv[1]))
release = tuple(map(int, case.version.split(".")[:2]))


def module(name, **contents):
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(contents)
    return sys.modules[name]


class Anything:
    """Stands for all of vLLM and torch that a real function touches on its way to the start check."""

    def __init__(self, **known):
        vars(self).update(known)

    def __getattr__(self, _):
        return Anything()

    def __call__(self, *_, **__):
        return Anything()

    def __bool__(self):
        return False

    def __eq__(self, _):
        return True

    __lt__ = __le__ = __gt__ = __ge__ = __instancecheck__ = __eq__
    __add__ = __radd__ = __mul__ = __rmul__ = __getitem__ = __setitem__ = __enter__ = __call__

    def __exit__(self, *_):
        return False


class Cache(SimpleNamespace):
    if release >= (0, 34):

        @property
        def resolved_gpu_memory_utilization(self):
            return self.gpu_memory_utilization or (1.0 if self.enable_extensible_kv_cache else 0.92)


def value_of(cache):
    return getattr(cache, "resolved_gpu_memory_utilization", cache.gpu_memory_utilization)


def make_config(args):
    cache = Cache(gpu_memory_utilization=case.value, **case.cache)
    if release >= (0, 34):
        cache.enable_extensible_kv_cache = case.self_sizing
    model = SimpleNamespace(model="org/model", max_model_len=4096, hf_token=args.hf_token)
    return SimpleNamespace(cache_config=cache, model_config=model)


class EngineArgs(SimpleNamespace):
    if release < (0, 11):

        def create_engine_config(self, usage_context=None):
            return make_config(self)
    else:

        def create_engine_config(self, usage_context=None, headless=False):
            return make_config(self)


def take_snapshot(device=None):
    return SimpleNamespace(free_memory=int(case.free * GIB), total_memory=80 * GIB, device_="cuda:0")


def check(snapshot, cache, outside):
    budget = math.ceil(snapshot.total_memory * value_of(cache)) - outside
    if budget <= 0:
        raise ValueError("Externally held weights on device")
    if snapshot.free_memory < budget and not getattr(cache, "enable_extensible_kv_cache", False):
        raise ValueError("Free memory on device")
    return budget


def init_device(worker):
    snapshot = gpu_worker.MemorySnapshot()
    if release < (0, 14):
        check(snapshot, worker.cache_config, 0)
    elif release < (0, 32):
        gpu_worker.request_memory(snapshot, worker.cache_config)
    else:
        gpu_worker.request_memory(snapshot, worker.cache_config, case.outside * GIB)
    worker.init_snapshot = snapshot


class WorkerWrapperBase(Anything):
    def init_device(self):
        init_device(self.worker)


def real(path, name, scope, owner=None):
    """One function of the real package, with `Anything` for each name that `scope` lacks."""
    body = ast.parse(Path(case.source, path.replace(".", "/") + ".py").read_text()).body
    body = next(node for node in body if getattr(node, "name", None) == owner).body if owner else body
    if not (function := next((node for node in body if getattr(node, "name", None) == name), None)):
        return None
    function.decorator_list = []
    for node in ast.walk(function):
        if isinstance(node, ast.Name) and not hasattr(builtins, node.id):
            scope.setdefault(node.id, Anything())
        if isinstance(node, ast.ImportFrom):
            sys.modules.setdefault(node.module, Anything(__spec__=None))
    exec(compile(ast.Module([function], []), path, "exec"), scope)
    return scope.pop(name)


module("vllm", __version__=case.version)
module("vllm.engine.arg_utils", EngineArgs=EngineArgs)
base = "vllm.worker.worker_base" if release < (0, 12) else "vllm.v1.worker.worker_base"
gpu_worker = module("vllm.v1.worker.gpu_worker", MemorySnapshot=take_snapshot, GiB_bytes=GIB)
if release >= (0, 32):
    gpu_worker.request_memory = lambda init_snapshot, cache_config, external_weight_memory=0: check(
        init_snapshot, cache_config, external_weight_memory
    )
elif release >= (0, 14):
    gpu_worker.request_memory = lambda init_snapshot, cache_config: check(init_snapshot, cache_config, 0)
if case.source:
    gpu_worker.request_memory = real("vllm.v1.worker.utils", "request_memory", {"math": math})
    gpu_worker.get_model_loader = lambda _: Anything(get_external_weight_memory=lambda _: case.outside * GIB)
    WorkerWrapperBase.init_device = real(base, "init_device", {}, "WorkerWrapperBase")
    init_device = real("vllm.v1.worker.gpu_worker", "init_device", vars(gpu_worker), "Worker")
worker_base = module(base, WorkerWrapperBase=WorkerWrapperBase)

exec(case.before)
import sidecar_guard  # noqa: E402, F401

exec(case.after)
args = EngineArgs(max_model_len=None, tensor_parallel_size=2, enforce_eager=True, dtype="auto", hf_token="hf_SECRET")
cache = args.create_engine_config(usage_context="server").cache_config
worker = Anything(cache_config=cache, parallel_config=Anything(assigned_physical_gpu_ids=None))
worker.init_device = lambda: init_device(worker)
try:
    WorkerWrapperBase(worker=worker).init_device()
    if release >= (0, 34) and case.falls_back:
        cache.enable_extensible_kv_cache = False
        gpu_worker.request_memory(worker.init_snapshot, cache, 0)
    print(json.dumps(cache.gpu_memory_utilization))
except ValueError as error:
    print(json.dumps(" ".join(str(error).split()[:3])))
