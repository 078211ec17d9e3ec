import gc
import logging
import os

import hypothesis
import jax
import pytest

from relpos_jax import locks
from relpos_jax.attention.cpu import build
from relpos_jax.cli.main import main
from relpos_jax.schemes import registry
from tests.jobs import QUICK_COMPILER, TINY, write_corpus

os.environ |= QUICK_COMPILER | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # The workers share any GPU.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_traceback_in_locations_limit", 0)
jax.config.update("jax_num_cpu_devices", int(os.environ.get("TEST_DEVICES", 4)))
gc.set_threshold(100_000)  # Tracing makes many objects and little garbage.

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def caches(tmp_path_factory, pytestconfig):
    """All test runs share the compiled programs, the C++ kernel and its self-test's result, until `--cache-clear`.

    Corpora and downloads last for one run, and nothing goes in the user's own cache.
    """
    own, kept = tmp_path_factory.mktemp("cache"), pytestconfig.cache
    os.environ["RELPOS_CACHE"] = str(own)
    for name in ("kernels", "self-tests"):
        (own / name).symlink_to(kept.mkdir(name))
    with locks.lock(kept.mkdir("locks") / "kernel"):
        build.target()
    shared = {"jax_compilation_cache_dir": str(kept.mkdir("compiled")), "jax_persistent_cache_min_compile_time_secs": 0}
    for name, value in shared.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


@pytest.fixture(scope="module", autouse=True)
def forget_compiled_programs():
    """Each program holds memory maps, and a process may have only so many."""
    yield
    if len(jax.devices()[0].client.live_executables()) > 1000:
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
    logger = logging.getLogger("relpos_jax")
    logger.handlers, logger.propagate = [], True


@pytest.fixture
def warned(caplog):
    """Returns the warnings that the library has logged since the last call."""

    def take():
        records = [each for each in caplog.records if each.name.startswith("relpos_jax")]
        caplog.clear()
        return "\n".join(each.getMessage() for each in records if each.levelno >= logging.WARNING)

    return take


@pytest.fixture
def own_registrations(monkeypatch):
    """The schemes that a test registers end with it."""
    monkeypatch.setattr(registry, "_classes", dict(registry._classes))


@pytest.fixture
def settings(corpus):
    return TINY | {"data.source": corpus}


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("text") / "corpus.txt")
