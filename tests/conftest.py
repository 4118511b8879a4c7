from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.support.data", "tests.support.fleet", "tests.support.kafka", "tests.support.store"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
