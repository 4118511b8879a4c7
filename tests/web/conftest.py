import pytest

from laterank.web.server import serving
from tests.support.store import db, store  # noqa: F401
from tests.support.web import LOOPBACK


@pytest.fixture
def url(store):  # noqa: F811
    with serving(store, LOOPBACK) as address:
        yield address
