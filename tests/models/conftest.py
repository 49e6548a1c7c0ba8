import pytest

from tests.support.provider import APIS, Provider


@pytest.fixture
def server():
    with Provider() as server:
        yield server


@pytest.fixture(params=APIS)
def api(request):
    return request.param
