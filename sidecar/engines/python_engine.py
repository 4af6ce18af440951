"""What vLLM and SGLang share: a Python package, argparse's flags, a memory fraction and Hugging Face's models."""

import os
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import msgspec

from sidecar.core.launches import EngineArgs, Installation, Launch, ModelSize
from sidecar.core.readings import Gpu
from sidecar.engines import site_scan
from sidecar.engines.base import Engine, WrittenFlag
from sidecar.engines.flags import Dialect, split_flags, with_fraction
from sidecar.engines.interpreters import import_path, real_interpreter
from sidecar.engines.models.deployment import Behaviour

_START_SECONDS = 30.0  # imports and profiling
_COMPILE_SECONDS = 45.0  # compiling and capturing CUDA graphs, with nothing cached
_KNOWN_VALUES = {
    "dtype": "auto half float16 bfloat16 float float32",
    "kv-cache-dtype": "auto float16 bfloat16 bf16 fp8 fp8_e4m3 fp8_e5m2 fp8_inc fp8_ds_mla fp8_per_token_head fp4_e2m1 "
    "int8_per_token_head int4_per_token_head nvfp4 nvfp4_4over6 turboquant_k8v4 turboquant_4bit_nc "
    "turboquant_k3v4_nc turboquant_3bit_nc",
}
_ANSWER_MARK = "sidecar-installation "  # an image's start-up may print lines of its own


def version_numbers(version: str | None) -> tuple[int, ...]:
    """(0, 20, 2) for `v0.20.2rc1.dev9`; empty if it does not start with two numbers."""
    text = (version or "").strip().removeprefix("v")[:32]
    parts = text[: len(text) - len(text.lstrip("0123456789."))].rstrip(".").split(".")
    return tuple(map(int, parts[:3])) if len(parts) > 1 and all(parts) else ()


class PythonEngine(Engine):
    """Its name is its package's."""

    dialect: Dialect
    plugin_groups: tuple[str, ...] = ()  # the entry points that load in every one of its processes
    code_scan: ModuleType | None = None  # whose `read_code` adds what the package's source shows

    starts_slowly = True
    profiles_memory = True
    health_path = "/health"

    def maps_cache_on_demand(self, launch: Launch) -> bool:
        return launch.env.get("ENABLE_KVCACHED", "").lower() in ("1", "true")

    def with_value(self, words: Sequence[str], value: float) -> list[str]:
        return with_fraction(words, self.dialect, value)

    def flags_in(self, words: Sequence[str]) -> list[WrittenFlag]:
        found, dialect = [], self.dialect
        for flag in split_flags(words, dialect).flags:
            name = flag.name.removeprefix("no-")
            value, choices = " ".join(flag.values), _KNOWN_VALUES.get(name)
            guess = f"--{name} {value} is not understood, so the figures are a guess."
            found.append(
                WrittenFlag(
                    name=f"{name}.{flag.key}" if flag.key else name,
                    written=words[flag.at].partition("=")[0],
                    start=flag.at,
                    end=flag.at + 1 + len(flag.values) * (not flag.inline),
                    known=name in dialect.names or flag.name in dialect.names,
                    harmless=name in dialect.harmless,
                    caveat=guess if choices and value not in choices.split() else None,
                )
            )
        return found

    def known_flags(self) -> list[str]:
        return [f"--{name}" for name in sorted(self.dialect.names)]

    def set_up_seconds(self, launch: Launch) -> float:
        return _START_SECONDS + (0 if launch.args.eager else _COMPILE_SECONDS)

    def find_installation(
        self, interpreter: str, env: Mapping[str, str], cwd: str, *, extra_paths: Sequence[str] = ()
    ) -> Installation:
        interpreter = real_interpreter(os.path.join(cwd, interpreter), {**env, "PWD": cwd})
        folders = import_path(interpreter, env, cwd, extra_paths)
        found = site_scan.scan(
            self.name, folders, self.plugin_groups, self.code_scan.read_code if self.code_scan else None
        )
        return self._installation({**found, "interpreter": interpreter}, env)

    def inspection_script(self) -> str:
        sources = (site_scan.read_text(module.__file__ or "") for module in (site_scan, self.code_scan) if module)
        arguments = f"{self.name!r}, list(filter(None, sys.path)), {self.plugin_groups!r}, globals().get('read_code')"
        return "".join(sources) + (
            f"import json, sys\nfound = scan({arguments})\n"
            f"print('\\n' + {_ANSWER_MARK!r} + json.dumps(found and dict(found, interpreter=sys.executable)))\n"
        )

    def read_inspection(self, output: bytes, env: Mapping[str, str]) -> Installation | None:
        _, mark, answer = output.rpartition(_ANSWER_MARK.encode())
        try:
            found = msgspec.json.decode(answer.partition(b"\n")[0], type=dict[str, Any]) if mark else None
            return self._installation(found, env) if found else None
        except (msgspec.DecodeError, ValueError, RecursionError):
            return None

    def _installation(self, found: dict[str, Any], env: Mapping[str, str]) -> Installation:
        installation = msgspec.convert(found, Installation)
        if library := env.get(self.nccl_path_variable or ""):
            installation.nccl_library, installation.nccl = library, None  # the wheel's number is not this file's
        return installation

    def estimate_size(
        self,
        args: EngineArgs,
        env: Mapping[str, str],
        cwd: str,
        *,
        host_path: Callable[[str], str | None] = lambda path: path,
        card: Gpu | None = None,
        installation: Installation | None = None,
    ) -> ModelSize | None:
        from sidecar.engines.sizes import estimate_size

        behaviour = self._behaviour(installation, env)
        partition = env.get(self.layer_partition_variable or "", "")
        return estimate_size(args, env, cwd, behaviour=behaviour, host_path=host_path, card=card, partition=partition)

    def _behaviour(self, installation: Installation | None, env: Mapping[str, str]) -> Behaviour:
        return Behaviour()
