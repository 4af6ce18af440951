import subprocess
import sys

PROGRAM = """
import sys, msgspec
before = set(sys.modules)
from sidecar.engines import arguments, identity, installation, sglang, sizes
read = arguments.read_arguments("vllm", ["m", "-tp", "2", "-sc", '{"method": "mtp"}'], lambda _: None)
sizes.estimate_size(read, {}, "/")
installation.find_installation("vllm", sys.executable, {}, "/")
print(*(name for name in set(sys.modules) - before if not name.startswith(("sidecar", "msgspec"))))
"""


def test_what_every_launch_runs_loads_no_heavy_module():
    loaded = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).split()
    assert set(loaded) <= {"zlib", "math"}
