import pytest

from laterank.web.server import serving
from tests.support.web import LOOPBACK


@pytest.fixture
def url(store):
    with serving(store, LOOPBACK) as address:
        yield address
