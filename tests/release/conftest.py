import pytest

from tests.release.hosts import CARDS, restored


@pytest.fixture(params=CARDS)
def host(request):
    with restored(request.param) as host:
        yield host


@pytest.fixture
def desktop():
    with restored("desktop") as host:
        host.add_holders()
        yield host


@pytest.fixture
def server():
    with restored("server") as host:
        yield host
