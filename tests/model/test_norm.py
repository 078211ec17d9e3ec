"""Our norms are Flax's, with a gradient that is written out."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

from relpos_jax.model.norm import LayerNorm
from tests.helpers import assert_close, normal


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12), ("bfloat16", 2e-2)])
@pytest.mark.parametrize(("centered", "use_bias"), [(True, True), (True, False), (False, False)])
def test_the_result_and_every_gradient_are_those_of_flax(centered, use_bias, dtype, tolerance):
    options = {"epsilon": 1e-3, "dtype": dtype, "use_fast_variance": False}
    theirs = nn.LayerNorm(use_bias=use_bias, **options) if centered else nn.RMSNorm(**options)
    ours = LayerNorm(1e-3, dtype, centered, use_bias)
    g, x, scale, bias = normal(0, (2, 5, 12), (2, 5, 12), (12,), (12,))
    with jax.enable_x64(dtype == "float64"):
        g, x = jnp.asarray(g, dtype), jnp.asarray(x + 3, dtype)
        params = {"scale": scale} | ({"bias": bias} if use_bias else {})
        params = jax.tree.map(lambda each: jnp.asarray(each, jnp.promote_types(dtype, "float32")), params)

        def with_gradients(norm):
            y, backward = jax.vjp(norm.apply, {"params": params}, x)
            assert y.dtype == dtype
            return jax.tree.leaves((norm.init(jax.random.key(0), x), y, backward(g)))

        assert_close(with_gradients(ours), with_gradients(theirs), tolerance)
