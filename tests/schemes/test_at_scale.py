"""What holds for schemes at thousands of keys and more."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_expit, softmax

import relpos_jax as rp
from examples import hooks
from relpos_jax.bench import attention
from tests.attention.cases import with_gradients
from tests.helpers import SCHEMES, assert_close, normal

pytestmark = pytest.mark.scale

EXAMPLES = [
    hooks.Gaussian,
    hooks.ScalableSoftmax,
    hooks.Local,
    hooks.Salience,
    hooks.Adaptive,
    hooks.RoPEAndALiBi,
    hooks.LineStarts,
]


@pytest.mark.parametrize("cls", [*map(type, SCHEMES.values()), rp.RandomizedPositions, *EXAMPLES])
def test_at_its_defaults_a_scheme_passes_the_check(cls):
    assert rp.check_scheme(cls(), num_heads=2, head_dim=4, length=8) is None


@pytest.mark.parametrize("backend", ["cpu", "blockwise"])
@pytest.mark.parametrize(("queries", "window"), [(3, None), (100_000, 100)])
class TestAtAHundredThousandKeys:
    rows = (0, 5, 20_000, 36_500, 50_000, 99_999)

    @pytest.fixture
    def check(self, backend, queries, window):
        def check(scheme, params, added):
            layer = rp.RelativeAttention(scheme, window=window, backend=backend)
            q, k, v, x = normal(0, *[(1, 100_000, 1, 4)] * 3, (1, 100_000, 1))
            out, gradients = with_gradients(
                lambda params, q, k: layer.apply({"params": params}, q, k, v, inputs=x),
                q[:, -queries:],
                *(params, q[:, -queries:], k),
            )
            assert all(np.isfinite(each).all() for each in jax.tree.leaves((out, gradients)))
            for i in (i for i in self.rows if i >= 100_000 - queries):
                j = np.arange(max(i + 1 - (window or i + 1), 0), i + 1)
                scores = added(np.float64(q[0, i, 0]), np.float64(k[0, j, 0]), np.float64(x[0, j, 0]), i - j)
                assert_close(out[0, i - 100_000, 0], softmax(scores) @ v[0, j, 0], 1e-5)

        return check

    def test_xpos_is_right(self, check):
        def scores(q, k, x, d):
            turned = q.view(complex) * k.view(complex).conj() * np.exp(1j * np.outer(d, [1, 0.01]))
            return (turned.real * (np.array([0.4, 0.9]) / 1.4) ** (d[:, None] / 512)).sum(1) / 2

        check(rp.XPos(), {}, scores)

    def test_the_forgetting_transformer_is_right(self, check):
        def scores(q, k, x, d):
            gates = log_expit(x)
            return k @ q / 2 + gates[::-1].cumsum()[::-1] - gates

        check(rp.ForgettingTransformer(), {"gate_proj": np.ones((1, 1), np.float32), "gate_bias": jnp.zeros(1)}, scores)


@pytest.mark.parametrize("backend", ["cpu", "blockwise"])
@pytest.mark.parametrize("gate_bias", [0, 5])
def test_the_gates_gradient_in_bfloat16_is_within_two_percent_at_2048(backend, gate_bias):
    g, q, k, v, x, gate_proj = normal(0, *[(1, 2048, 2, 32)] * 4, (1, 2048, 16), (16, 2))
    layer = rp.RelativeAttention(rp.ForgettingTransformer(), backend=backend)

    def gradient(dtype):
        def attend(params, x):
            return layer.apply({"params": params}, *(y.astype(dtype) for y in (q, k, v)), inputs=x.astype(dtype))

        return with_gradients(attend, g, {"gate_proj": gate_proj / 4, "gate_bias": jnp.full(2, 1.0 * gate_bias)}, x)[1]

    for found, expected in zip(*(jax.tree.leaves(gradient(dtype)) for dtype in ("bfloat16", "float32")), strict=True):
        assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize("kind", [*SCHEMES, "randomized"])
def test_temporary_memory_is_linear_in_the_length(kind):
    def temporary(length):
        scheme = rp.make_scheme(kind, **({"max_length": length} if kind == "randomized" else {}))
        run = jax.jit(attention.with_gradients(rp.RelativeAttention(scheme, backend="blockwise")))
        g, variables, *heads = attention.make_inputs(kind, (1, 4, 2, 16), 4, "float32")
        g, *heads = [jax.ShapeDtypeStruct((1, length, 2, 16), "float32")] * 4
        return run.lower(g, variables, *heads).compile().memory_analysis().temp_size_in_bytes

    assert temporary(20_480) <= 12 * temporary(2048)
