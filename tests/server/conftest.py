import pytest

from tests.server.site import open_site


@pytest.fixture
async def site():
    async with open_site() as site:
        yield site
