"""These tests boot real systemd in the folder that SIDECAR_TEST_GUEST names. `.ci/make-guest` builds one."""

import fcntl
import os
import shutil

import pytest

from tests.systemd.guest import Guest
from tests.systemd.service import Service


@pytest.fixture(scope="session")
def guest(tmp_path_factory):
    root = os.environ.get("SIDECAR_TEST_GUEST")
    if not root or os.geteuid() != 0 or not shutil.which("systemd-nspawn"):
        pytest.skip("needs root, systemd-nspawn, and SIDECAR_TEST_GUEST naming a folder that .ci/make-guest built")
    guest = Guest(root, tmp_path_factory.mktemp("guest") / "boot.log")
    with open("/run/sidecar-test-guest.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # two guests would share one cgroup
        try:
            guest.prepare()
            yield guest
        finally:
            guest.shut_down()


@pytest.fixture
def service(guest, request):
    """A llama-swap that is about to get a system unit, or with the parameter "user" a user unit."""
    service = Service(guest, for_user=getattr(request, "param", None) == "user")
    service.clear()
    yield service
    service.clear()
