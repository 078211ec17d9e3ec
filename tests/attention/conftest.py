import functools

import pytest

from relpos_jax.attention import blockwise

BACKENDS = {
    "reference": "reference",
    "blockwise": "blockwise",
    "blockwise-small-tiles": functools.partial(blockwise.attend, tile=(8, 12)),
}


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Every backend. A test that takes this fixture is part of the conformance suite."""
    return BACKENDS[request.param]
