import functools

import pytest

from relpos_jax.attention.blockwise import backend as blockwise
from relpos_jax.attention.blockwise.tiling import Tiling
from relpos_jax.attention.dispatch import Unnamed
from tests.attention import interpreters

BACKENDS = {
    "reference": "reference",
    "blockwise": "blockwise",
    "cpu": "cpu",
    "blockwise-small-tiles": Unnamed(functools.partial(blockwise.attend, tiling=Tiling(8, 12, 1))),
}
KERNELS = {
    "tpu": interpreters.tpu,
    "gpu": interpreters.gpu,
    "blockwise-as-on-a-gpu": Unnamed(functools.partial(blockwise.attend, tiling=Tiling(8, 12, 1), platform="gpu")),
}


@pytest.fixture(params=[*BACKENDS, *(pytest.param(name, marks=pytest.mark.kernels) for name in KERNELS)])
def backend(request):
    """Every backend. A test that takes this fixture is part of the conformance suite."""
    return (BACKENDS | KERNELS)[request.param]
