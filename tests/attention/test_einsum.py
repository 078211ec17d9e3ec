"""The matrix products in C++, against NumPy's."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

from relpos_jax.attention.cpu.product import einsum
from tests.attention.cases import with_gradients
from tests.helpers import assert_close, normal

# On each side of a block of 6 rows, a panel of 16 or 32, a chunk of 128 and a tile of 504 rows.
SIZES = [1, 2, 7, 16, 33, 128, 131, 510]


def drawn(seed):
    """Subscripts in any layout that is allowed, and a size for each letter."""
    rng = np.random.default_rng(seed)
    common = "gh"[: rng.integers(3)]

    def shuffled(matrix):
        other, last = rng.permutation(list(matrix))
        return "".join(rng.permutation([*common, other])) + last

    sizes = {letter: int(rng.choice(SIZES if letter in "ijk" else [1, 2, 3])) for letter in "ghijk"}
    return [shuffled(matrix) for matrix in ("ik", "kj", "ij")], sizes


@pytest.mark.parametrize("seed", range(24))
def test_products_and_their_gradients_in_any_layout(seed):
    (of_a, of_b, of_c), sizes = drawn(seed)
    a, b, g = normal(seed, *(tuple(sizes[letter] for letter in letters) for letters in (of_a, of_b, of_c)))
    found, (d_a, d_b) = with_gradients(functools.partial(einsum, f"{of_a},{of_b}->{of_c}"), g, a, b)
    for result, subscripts, x, y in [
        (found, f"{of_a},{of_b}->{of_c}", a, b),
        (d_a, f"{of_c},{of_b}->{of_a}", g, b),
        (d_b, f"{of_a},{of_c}->{of_b}", a, g),
    ]:
        expected = np.einsum(subscripts, np.float64(x), np.float64(y), optimize=True)
        assert_close(result / abs(expected).max(), expected / abs(expected).max(), 2e-6)


@pytest.mark.parametrize("shapes", [((0, 3), (3, 2)), ((2, 0), (0, 3))])
def test_empty_operands(shapes):
    a, b = map(jnp.ones, shapes)
    np.testing.assert_array_equal(einsum("ik,kj->ij", a, b), a @ b, strict=True)
