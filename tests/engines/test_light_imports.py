import subprocess
import sys

PROGRAM = """
import sys, msgspec
before = set(sys.modules)
from sidecar.engines.registry import engine_for
engine = engine_for(sys.argv[1])
read = engine.read_arguments(["m", "-tp", "2", "-sc", '{"method": "mtp"}'], lambda _: None)
engine.estimate_size(read, {}, "/")
engine.find_installation(sys.executable, {}, "/")
print(*set(sys.modules) - before)
"""


def loaded_for(engine):
    return set(subprocess.check_output([sys.executable, "-c", PROGRAM, engine], text=True).split())


def test_what_every_launch_runs_loads_no_heavy_module():
    loaded = loaded_for("vllm")
    assert {name for name in loaded if not name.startswith(("sidecar", "msgspec"))} <= {
        "zlib",
        "math",
        "bisect",
        "_bisect",
    }
    assert not [name for name in loaded if name.endswith((".log", ".log_facts", ".failures", ".metrics"))]


def test_sizes_load_only_for_the_engine_that_needs_them():
    assert "sidecar.engines.sizes" in loaded_for("vllm") - loaded_for("other")
