from tests.support.diagnosis import diagnose  # noqa: F401
