import pytest

from tests.support.provider import APIS, Provider
from tests.support.retries import quick_retries  # noqa: F401


@pytest.fixture
def server():
    with Provider() as server:
        yield server


@pytest.fixture(params=APIS)
def api(request):
    return request.param
