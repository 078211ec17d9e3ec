"""Saves tracing the same tiny model in every job."""

import pytest

from relpos_jax.runs import code


@pytest.fixture(scope="module", autouse=True)
def keep_programs():
    """Lets the jobs of a module that imports this share their traced programs, as its tests edit no code.

    A job otherwise clears JAX's caches. The fixture gives the function that does so, for a test that makes an edit.
    """
    (look_again := code.look_again)()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(code, "look_again", lambda: None)
        yield look_again
