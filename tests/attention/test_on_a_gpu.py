"""What only a real GPU can show: races at full size, 16-bit tensor cores, and products that round float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.attention.selftest import relative_error
from relpos_jax.bench.attention import make_inputs, with_gradients
from tests.attention.interpreters import HAS_A_GPU
from tests.helpers import SCHEMES, assert_close, random_tokens, tiny_model

pytestmark = [pytest.mark.kernels, pytest.mark.skipif(not HAS_A_GPU, reason="JAX has no GPU here.")]


def attention(kind, backend, **masks):
    return with_gradients(rp.RelativeAttention(rp.make_scheme(kind), backend=backend), **masks)


@pytest.mark.parametrize(
    ("kind", "dtype", "head_dim", "tolerance"),
    [
        *((kind, "bfloat16", 64, 2e-2) for kind in ("xl", "t5", "alibi", "shaw", "fox", "none")),
        ("xl", "bfloat16", 128, 2e-2),
        ("xl", "float16", 64, 2e-3),
        ("xl", "float32", 64, 1e-5),
    ],
)
def test_a_grid_that_fills_the_chip_is_right_and_repeats_bit_for_bit(kind, dtype, head_dim, tolerance):
    keys = np.arange(2 * 4100).reshape(2, -1)
    masks = {"document_ids": keys // 5000, "key_mask": keys % 1500 > 0}
    inputs = make_inputs(kind, (2, 2100, 8, head_dim), 4100, dtype)
    run = jax.jit(attention(kind, "gpu", **masks))
    found = run(*inputs)
    expected = jax.jit(attention(kind, "reference", **masks))(*jax.tree.map(jnp.float32, inputs))
    assert relative_error(found, expected) < tolerance
    for _ in range(5):
        out, (_, *d_qkv) = run(*inputs)  # XLA adds up a table's gradient in no fixed order.
        jax.tree.map(np.testing.assert_array_equal, (out, *d_qkv), (found[0], *found[1][1:]))


def test_under_vmap():
    g, variables, q, k, v = make_inputs("xl", (1, 70, 2, 16), 90, "float32")
    found, expected = (
        jax.jit(jax.vmap(attention("xl", backend), (None, None, 0, None, None)))(g, variables, jnp.stack([q, -q]), k, v)
        for backend in ("gpu", "reference")
    )
    assert relative_error(found, expected) < 1e-5


@pytest.mark.parametrize("kind", SCHEMES)
def test_a_model_in_float32_learns_and_generates_as_on_a_cpu(kind):
    tokens = random_tokens(2, 24)

    def results(backend):
        model, variables = tiny_model(SCHEMES[kind], d_model=32, memory_length=8, window=9, backend=backend)

        def loss(variables):
            logits, _ = rp.scan_segments(model, variables, tokens, model.init_memory(2), 8, np.cumsum(tokens == 0, 1))
            return -jnp.take_along_axis(jax.nn.log_softmax(logits[:, :-1]), tokens[:, 1:, None], -1).mean()

        return jax.jit(jax.value_and_grad(loss))(variables), rp.generate(model, variables, tokens, 4).logits

    with jax.default_device(jax.devices("cpu")[0]):
        expected = results("reference")
    assert_close(results("blockwise" if kind in ("fire", "cope", "deberta") else "gpu"), expected)
