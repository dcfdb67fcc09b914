"""Settings for every test, and for the processes that tests start."""

import os

from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.support.cluster", "tests.support.object_store"]

os.environ["NO_GCE_CHECK"] = "true"  # Google's libraries otherwise probe the cloud metadata address.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["JAX_PLATFORMS"] = "cpu"

# The same examples on every run, and no verdict that depends on how busy the machine is.
settings.register_profile(
    "repeatable", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")
