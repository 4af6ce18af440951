import subprocess
import sys

import pytest

from tests.support.configs import load

UNDER_A_CAP = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (300 << 20, 300 << 20))
from sidecar.core.errors import InputError
from sidecar.swap.config import load_config
from sidecar.swap.source import ConfigSource
try:
    load_config(ConfigSource(sys.argv[1]), {"BIG": "x" * 100_000})
except InputError as error:
    print(error)
"""


def lines(pattern, count):
    return "".join(pattern.replace("NEXT", str(index + 1)).replace("THIS", str(index)) for index in range(count))


def doubling(seed, count):
    return f"macros:\n  m0: {seed}\n" + lines("  mNEXT: ${mTHIS}${mTHIS}\n", count)


EXCESSES = {
    "8 MiB": lambda: "#" * 9_000_000,
    "64 levels": lambda: "- " * 500_000,
    "nested too deeply": lambda: "a0: &a0 x\n" + lines("aNEXT: &aNEXT [*aTHIS]\n", 100),
    "too many values": lambda: "a0: &a0 x\n" + lines("aNEXT: &aNEXT [*aTHIS, *aTHIS]\n", 50),
    "too much text": lambda: f"a: &a {'x' * 500_000}\nb: [{'*a, ' * 100}]",
    "value is too long": lambda: f"a: {'x' * 2_000_000}",
    "variables add more": lambda: "a: " + "${env.BIG}" * 50_000,
    "characters for a value": lambda: doubling("x", 60) + "apiKeys: ['${m60}']",
    "characters in all": lambda: f"macros: {{m: {'x' * 500_000}}}\napiKeys:\n" + "- a${m}\n" * 5000,
    "too many steps": lambda: (
        doubling("a", 1) + lines("  cNEXT: ${cTHIS}\n", 5000) + "apiKeys:\n" + "- ${c5000}\n" * 999
    ),
    "500,000 words": lambda: (
        f"macros: {{m: {'ab ' * 300_000}}}\nmodels:\n" + lines("  aTHIS:\n    cmd: ${m}${PORT}\n", 9)
    ),
    "too many models": lambda: "models:\n" + lines("  mTHIS:\n", 20_001),
    "names and operators": lambda: f"models: {{a: ~}}\nmatrix: {{sets: {{s: {'a|' * 60_000}a}}}}",
    "set 's' is nested too deeply": lambda: f"models: {{a: ~}}\nmatrix: {{sets: {{s: {'(' * 5000}a}}}}",
}


@pytest.mark.parametrize("cause", EXCESSES)
def test_excess_is_refused_under_a_memory_cap(tmp_path, cause):
    path = tmp_path / "config.yaml"
    path.write_text(EXCESSES[cause]())
    done = subprocess.run([sys.executable, "-c", UNDER_A_CAP, path], capture_output=True, text=True)
    assert done.stdout.startswith(str(path)) and cause in done.stdout, done


def test_a_thousand_models_with_a_macro_each_are_within_the_limits():
    models = lines("  mTHIS:\n    cmd: vllm serve ${xTHIS} --port ${PORT}\n", 1000)
    config = load("macros:\n" + lines("  xTHIS: /models/THIS\n", 1000) + "models:\n" + models)
    assert config.models["m999"].argv == ["vllm", "serve", "/models/999", "--port", "6799"]
