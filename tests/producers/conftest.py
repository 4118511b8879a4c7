from tests.support.tailing import node  # noqa: F401
