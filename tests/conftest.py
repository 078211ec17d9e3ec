import logging
import os

import jax
import pytest
from hypothesis import HealthCheck, settings

from relpos_jax.cli.main import main
from tests.jobs import write_corpus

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


@pytest.fixture
def relpos(capsys):
    """Runs the command line in this process, checks its status, and returns what it printed."""

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        return printed

    yield run
    logging.getLogger("relpos_jax").handlers.clear()


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("text") / "corpus.txt")
