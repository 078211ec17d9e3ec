"""One token on a CPU takes ways of its own through a product."""

import numpy as np
import pytest

from relpos_jax.model.linear import SPLIT_OUTPUT, Linear
from tests.helpers import assert_close, normal


@pytest.mark.parametrize("shape", [(8, 5), (512, 255), (512, 256), (514, 256)])
def test_one_token_gets_the_plain_product_at_any_size(shape):
    x, kernel, bias = normal(0, (1, 1, shape[0]), shape, shape[1:])
    kernel /= np.sqrt(shape[0])
    found = Linear(shape[1], SPLIT_OUTPUT).apply({"params": {"kernel": kernel, "bias": bias}}, x)
    assert_close(found, np.float64(x) @ kernel + bias, 1e-5)
