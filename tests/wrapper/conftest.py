from contextlib import ExitStack

import pytest

from tests.support.wrapped import Site


@pytest.fixture
def make_site(sim):
    with ExitStack() as stack:
        yield lambda gpus=1: stack.enter_context(Site(sim(gpus)))


@pytest.fixture
def site(make_site):
    return make_site()
