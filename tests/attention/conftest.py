import functools

import pytest

from relpos_jax.attention import blockwise
from relpos_jax.attention.tiling import Tiling

BACKENDS = {
    "reference": "reference",
    "blockwise": "blockwise",
    "blockwise-small-tiles": functools.partial(blockwise.attend, tiling=Tiling(8, 12, 1)),
}


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Every backend. A test that takes this fixture is part of the conformance suite."""
    return BACKENDS[request.param]
