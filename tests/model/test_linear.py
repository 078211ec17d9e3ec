"""On a CPU, one token's product and the gradient of the weights are in C++."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from relpos_jax.attention.cpu import build
from relpos_jax.model.linear import SPLIT_OUTPUT, Linear
from tests.attention.cases import with_gradients
from tests.helpers import assert_close, normal


def product(x, kernel, backend="auto"):
    return Linear(kernel.shape[1], SPLIT_OUTPUT, False, backend).apply({"params": {"kernel": kernel}}, x)


@pytest.mark.parametrize("shape", [(4, 5), (4, 40_000), (260, 259), (396, 255), (1028, 256), (514, 256)])
def test_one_token_gets_the_plain_product_and_its_gradients_at_any_size(shape):
    g, x, kernel = normal(0, (1, 1, shape[1]), (1, 1, shape[0]), shape)
    g, x = g / shape[1] ** 0.5, x / shape[0] ** 0.5
    assert_close(with_gradients(product, g, x, kernel), with_gradients(jnp.matmul, g, x, kernel), 1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0), ("float64", 1e-12)])
def test_other_types_get_what_they_do_in_pure_jax(dtype, tolerance):
    with jax.enable_x64(dtype == "float64"):
        x, kernel = (jnp.asarray(each) for each in normal(0, (1, 1, 8), (8, 50)))
        found, expected = (product(x.astype(dtype), kernel, backend) for backend in ("auto", "reference"))
        assert found.dtype == dtype
        np.testing.assert_allclose(np.float64(found), np.float64(expected), atol=tolerance, rtol=0)


def test_in_bfloat16_the_gradients_of_the_weights_and_the_bias_are_summed_in_float32():
    x, params = jnp.ones((1, 1001, 4), jnp.bfloat16), {"kernel": np.ones((4, 2), "f"), "bias": np.ones(2, "f")}
    layer = Linear(2, SPLIT_OUTPUT, True, "auto")
    _, (found,) = with_gradients(lambda params: layer.apply({"params": params}, x), x[..., :2], params)
    assert all((each == 1001).all() for each in found.values())


def test_vmap():
    x, kernel = normal(0, (3, 1, 1, 8), (8, 5))
    assert_close(jax.vmap(product, (0, None))(x, kernel), x @ kernel, 1e-5)


@pytest.mark.parametrize("backend", ["auto", "cpu", "reference", "blockwise"])
@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_cpp_is_used_on_a_cpu_alone_and_only_if_attention_may_use_it(backend, platform):
    run = jax.jit(lambda *arrays: with_gradients(functools.partial(product, backend=backend), *arrays))
    program = run.trace(*normal(0, (1, 1, 5), (1, 1, 8), (8, 5))).lower(lowering_platforms=(platform,)).as_text()
    for function in ("multiply", "einsum"):
        assert (build.target(function) in program) == (platform == "cpu" and backend in ("auto", "cpu"))


@pytest.mark.parametrize(("rows", "data", "fsdp"), [(4, 2, 1), (3, 2, 1), (4, 1, 2)])
def test_the_gradient_of_the_weights_covers_the_rows_of_every_device(rows, data, fsdp):
    g, x, kernel = normal(0, (rows, 3, 5), (rows, 3, 8), (8, 5))
    with jax.set_mesh(jax.sharding.Mesh(np.reshape(jax.devices()[:2], (data, fsdp)), ("data", "fsdp"))):
        found = with_gradients(product, g, x, kernel)
    assert_close(found, with_gradients(jnp.matmul, g, x, kernel), 1e-5)
