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


def by_speed(quick, every=BACKENDS | KERNELS):
    """Returns each name as a parameter. `make test` runs the quick ones, and `make test-kernels` the rest."""
    return [pytest.param(name, marks=() if name in quick else pytest.mark.kernels) for name in every]


def quick_on(*quick, among=BACKENDS | KERNELS):
    """Gives a test each backend in turn. Blockwise is slow to compile, so few quick tests have it in both tilings."""
    return pytest.mark.parametrize("backend", by_speed(quick, among), indirect=True)


@pytest.fixture(params=by_speed(["reference", "cpu", "blockwise"]))
def backend(request):
    """Gives every backend in turn. A test that takes this fixture is part of the conformance suite."""
    return (BACKENDS | KERNELS)[request.param]
