"""The installed nvidia-ml-py against a library with the driver's own structures. CI runs this on the oldest one too."""

import json
import os
import shutil
import subprocess
import sys

import pytest

LIBRARY = """
#include <stdint.h>
struct process { unsigned pid; uint64_t bytes; unsigned gpu_instance, compute_instance; };
int nvmlInitWithFlags(void) { return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) { *handle = handle; return 0; }
int LIST(void *handle, unsigned *count, struct process *list) {
    unsigned room = *count;
    *count = 2;
    if (room < 2) return 7;
    list[0] = (struct process){FIRST, 2ULL << 30, ~0u, ~0u};
    list[1] = (struct process){SECOND, 1ULL << 30, ~0u, ~0u};
    return 0;
}
"""
READER = """
from sidecar.host.nvml import Nvml
nvml = Nvml()
print([[use.pid, use.bytes] for use in nvml.uses(nvml.calls.nvmlDeviceGetHandleByIndex(0))])
"""


@pytest.mark.parametrize("version", ["v3", "v2"])
def test_every_process_of_the_list_is_read(tmp_path, version):
    compiler = shutil.which("gcc") or pytest.skip("needs gcc")
    names = {"LIST": f"nvmlDeviceGetComputeRunningProcesses_{version}", "FIRST": os.getpid(), "SECOND": os.getppid()}
    options = ["-shared", "-fPIC", *(f"-D{name}={value}" for name, value in names.items())]
    subprocess.run([compiler, *options, "-o", tmp_path / "libnvidia-ml.so.1", "-xc", "-"], input=LIBRARY, text=True)
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    found = json.loads(subprocess.check_output([sys.executable, "-c", READER], env=env))
    assert found == [[os.getpid(), 2 << 30], [os.getppid(), 1 << 30]]
