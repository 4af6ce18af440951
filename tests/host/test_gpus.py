import os
import subprocess
import sys

import pytest

from sidecar.core.readings import GpuUse
from sidecar.core.units import GIB, MIB
from sidecar.host import processes
from sidecar.host.gpus import read_host
from sidecar.sim import nvml
from sidecar.sim.host import H100, RTX_3090
from tests.support.processes import started


@pytest.fixture
def host(sim, monkeypatch):
    made = sim([RTX_3090, H100])
    for name, value in made.seams.items():
        monkeypatch.setenv(name, value)
    return made


def test_a_reading_has_cudas_total_and_names_the_holders(host):
    desktop = host.hold(0, 1800, name="Xorg", graphics=True)
    host.hold(0, 200, hidden=True)
    reading = read_host()
    first, second = reading.gpus
    assert (first.total, first.free) == (25_295_323_136, 25_295_323_136 - 2000 * MIB)
    assert first.uses == [GpuUse(desktop.pid, 1800 * MIB, graphics=True)]
    assert (second.name, second.capability, second.free) == (H100.name, (9, 0), H100.total)
    assert [process.name for process in reading.processes.values()] == ["Xorg"]
    assert reading.processes[desktop.pid].ancestors[0].pid == os.getpid()
    assert (reading.error, reading.foreign_pids) == (None, False)


@pytest.mark.parametrize(("kind", "graphics"), [("both", True), ("mps", False)])
def test_the_three_lists_are_merged_and_never_added(host, kind, graphics):
    host.gpus.allocate(0, GIB, kind=kind)
    assert read_host().gpus[0].uses == [GpuUse(os.getpid(), GIB, graphics)]


def test_a_size_that_the_driver_lacks_is_unknown_and_not_zero(host):
    holder = host.hold(0, 100)
    host.fault("no-process-memory")
    assert read_host().gpus[0].uses == [GpuUse(holder.pid, None)]


def test_an_old_driver_is_read_through_its_older_calls(host):
    holder = host.hold(0, 100)
    host.fault("old-driver")
    gpu = read_host().gpus[0]
    assert (gpu.total, gpu.free) == (24 * GIB, RTX_3090.total - 100 * MIB)
    assert gpu.uses == [GpuUse(holder.pid, 100 * MIB)]


@pytest.mark.parametrize(("fault", "cause"), [("no-driver", "not loaded"), ("mismatch", "without a reboot")])
@pytest.mark.parametrize("was_read_before", [False, True])
def test_a_driver_fault_is_named_and_passes(host, fault, cause, was_read_before):
    if was_read_before:
        read_host()
    host.fault(fault)
    assert cause in read_host().error
    host.fault(fault, on=False)
    assert (read_host().error, len(read_host().gpus)) == (None, 2)


def test_a_binding_that_cannot_be_imported_is_an_error_in_the_reading(monkeypatch):
    monkeypatch.setenv("SIDECAR_NVML_MODULE", "no_such_binding")
    assert "no_such_binding" in read_host().error


def test_a_lost_gpu_stays_listed_and_spares_the_others(host):
    uuid = read_host().gpus[0].uuid
    host.fault("lost")
    lost, other = read_host().gpus
    assert (lost.uuid, lost.total, lost.free) == (uuid, 0, 0)
    assert "lost" in lost.error
    assert (other.error, other.free) == (None, H100.total)
    host.fault("lost", on=False)
    assert read_host().gpus[0].error is None


def test_a_gpu_that_drops_out_of_the_count_stays_listed(host):
    read_host()
    nvml._gpus().cards.pop()
    assert [(gpu.name, bool(gpu.error)) for gpu in read_host().gpus] == [(RTX_3090.name, False), (H100.name, True)]


def test_unified_memory_is_the_hosts_ram(host):
    host.fault("unified")
    gpu = read_host().gpus[0]
    assert gpu.unified
    assert 0 < gpu.free <= gpu.total
    with open("/proc/meminfo") as file:
        assert gpu.total == int(file.readline().split()[1]) * 1024


def test_a_mig_card_is_read_through_its_instances(host):
    holder = host.hold(1, 100)
    host.fault("mig")
    gpu = read_host().gpus[1]
    assert (gpu.mig, gpu.unified, gpu.free) == (True, False, H100.total - 100 * MIB)
    assert gpu.uses == [GpuUse(holder.pid, 100 * MIB)]


def test_foreign_pids_are_noticed_and_the_verdict_outlasts_an_idle_moment(host):
    holder = host.hold(0, 100)
    host.fault("foreign-pids")
    reading = read_host()
    assert (reading.foreign_pids, reading.processes, len(reading.gpus[0].uses)) == (True, {}, 1)
    holder.end()
    assert read_host().foreign_pids
    host.fault("foreign-pids", on=False)
    host.hold(0, 100)
    assert not read_host().foreign_pids


def listing(monkeypatch, *answers):
    """Makes GPU 0 list these PIDs, call after call; the last answer stays."""
    waiting = list(answers)

    def call(handle):
        pids = [] if handle.gpu else waiting.pop(0) if len(waiting) > 1 else waiting[0]
        return [nvml.ProcessInfo(pid, MIB) for pid in pids]

    monkeypatch.setattr(nvml, "nvmlDeviceGetComputeRunningProcesses", call)


def ended_pid():
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as process:
        return process.pid


@pytest.mark.parametrize("in_container", [False, True])
def test_pids_that_match_nothing_are_foreign_only_in_a_container(host, monkeypatch, in_container):
    monkeypatch.setattr(processes, "_in_first_namespace", lambda: not in_container)
    listing(monkeypatch, [ended_pid()])
    assert read_host().foreign_pids == in_container


class TestInAContainer:
    @pytest.fixture(autouse=True)
    def nested(self, host, monkeypatch):
        monkeypatch.setattr(processes, "_in_first_namespace", lambda: False)

    def test_a_process_that_ends_between_two_calls_is_not_foreign(self, monkeypatch):
        listing(monkeypatch, [ended_pid()], [])
        assert not read_host().foreign_pids

    def test_a_known_process_that_the_driver_still_lists_is_not_foreign(self, monkeypatch):
        with started(["sleep", "60"]) as process:
            listing(monkeypatch, [process.pid])
            assert list(read_host().processes) == [process.pid]
        assert [read_host().foreign_pids for _ in range(2)] == [False, False]

    def test_an_outsider_beside_our_own_processes_does_not_hide_them(self, monkeypatch):
        listing(monkeypatch, [ended_pid(), os.getpid()])
        reading = read_host()
        assert (reading.foreign_pids, list(reading.processes)) == (False, [os.getpid()])

    def test_a_process_that_only_shares_the_number_is_not_named(self, monkeypatch):
        monkeypatch.setattr(processes, "has_gpu_open", lambda pid: pid == os.getpid())
        with started(["sleep", "60"]) as bystander:
            listing(monkeypatch, [bystander.pid])
            reading = read_host()
        assert (reading.foreign_pids, reading.processes) == (True, {})


@pytest.mark.gpu
def test_a_real_gpu_is_read():
    if not os.path.exists("/dev/nvidiactl"):
        pytest.skip("needs an NVIDIA GPU")
    gpu = read_host().gpus[0]
    assert gpu.uuid.startswith("GPU-")
    assert 0 < gpu.free <= gpu.total
