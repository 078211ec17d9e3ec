import os

import jax
import pytest
from hypothesis import HealthCheck, settings

# Most tests compile a tiny program and run it once, so optimising it costs more than it saves.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_num_cpu_devices", 4)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    """Keeps prepared corpora and compiled programs out of the user's own cache."""
    os.environ["RELPOS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module", autouse=True)
def forget_compiled_programs():
    """Each program holds memory maps, and a process may have only so many."""
    yield
    jax.clear_caches()
