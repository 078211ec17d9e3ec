"""Faults that other implementations have had, each at the smallest input that shows it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.attention import dispatch, reference
from relpos_jax.attention.masks import make_mask
from relpos_jax.attention.operands import Operands
from tests.attention.conftest import quick_on
from tests.helpers import ON_EVERY_KERNEL, SCHEMES, TWO_SIDED, assert_close, normal, random_variables

every_scheme = pytest.mark.parametrize("kind", ON_EVERY_KERNEL)
UNDER_EACH_MASK = [(kind, causal) for kind in ON_EVERY_KERNEL for causal in {True, kind not in TWO_SIDED}]
executed_backends = pytest.mark.parametrize("backend", ["reference", "blockwise", "cpu"])
slow_on_blockwise = quick_on("reference", "cpu", among=["reference", "blockwise", "cpu"])


def column(*values, dtype=np.float32):
    return np.array(values, dtype).reshape(1, -1, 1, 1)


def weights_of(layer, q, k, variables=None):
    """The weights that the layer's own backend applies, read off from one-hot values."""
    v = np.eye(k.shape[1], k.shape[3], dtype=k.dtype)[None, :, None]
    return jax.jit(layer.apply)(variables or {}, q, k, v)[0, :, 0, : k.shape[1]]


def test_the_skew_is_right_on_both_sides_of_the_diagonal():
    by_offset = 10 * np.arange(1, 4)[:, None] - np.arange(-3, 3)
    assert reference.skew(by_offset).tolist() == [[10, 9, 8], [21, 20, 19], [32, 31, 30]]


def test_position_terms_count_the_memory():
    terms = rp.OffsetTerms(bias=-jnp.arange(-9.0, 9)[None], first_offset=-9)
    k = column(0, 0, 0, 0, 0)
    found = reference.scores(Operands(column(0, 0), k, k, terms, make_mask(1, 2, 5, causal=False), None, 1.0))
    assert found.position_bias[0, 0].tolist() == [[3, 2, 1, 0, -1], [4, 3, 2, 1, 0]]


@slow_on_blockwise
@pytest.mark.parametrize(("kind", "causal"), UNDER_EACH_MASK)
def test_queries_after_memory_are_the_last_rows_of_the_full_result(backend, kind, causal):
    q, k, v = normal(0, *[(1, 5, 2, 4)] * 3)
    layer = rp.RelativeAttention(SCHEMES[kind], causal=causal, backend=backend)
    variables, apply = random_variables(layer, q, k, v), jax.jit(layer.apply)
    assert_close(apply(variables, q[:, 3:], k, v), apply(variables, q, k, v)[:, 3:])


@slow_on_blockwise
@every_scheme
def test_empty_slots_get_no_weight_whatever_they_hold(backend, kind):
    scheme = rp.Shaw(use_value_table=False) if kind == "shaw" else SCHEMES[kind]
    layer, (q,) = rp.RelativeAttention(scheme, backend=backend), normal(0, (1, 1, 1, 2))
    for noise in (0, 1e4, np.nan):
        k = v = column(noise, noise, noise, 1).repeat(2, axis=-1)
        out = jax.jit(layer.apply)(random_variables(layer, q, k, v), q, k, v, np.array([[False, False, False, True]]))
        assert_close(out, np.ones_like(q), 1e-6)


@slow_on_blockwise
@every_scheme
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_query_that_sees_nothing_gives_zeros_and_zero_gradients(backend, kind, dtype):
    layer, x = rp.RelativeAttention(SCHEMES[kind], backend=backend), column(1, 2, 6, dtype=dtype).repeat(2, axis=-1)

    def total(*inputs):
        out = layer.apply(*inputs, np.zeros((1, 3), bool))
        return out.sum(), out

    found = jax.jit(jax.grad(total, (0, 1, 2, 3), has_aux=True))(random_variables(layer, x, x, x), x, x, x)
    assert all((leaf == 0).all() for leaf in jax.tree.leaves(found))


@executed_backends
def test_alibi_keeps_its_precision_far_along_in_bfloat16(backend):
    k = np.zeros((1, 8192, 1, 3), jnp.bfloat16)
    v = k.copy()
    v[0, -3:, 0] = np.eye(3)[::-1]
    layer = rp.RelativeAttention(rp.ALiBi(slopes=(0.5,)), backend=backend)
    expected = np.array([0.393469, 0.238651, 0.144749])
    np.testing.assert_allclose(np.float32(layer.apply({}, k[:, -1:], k, v)).ravel(), expected, rtol=2**-7)
    assert_close(layer.apply({}, k[:, -1:], k, method="scores").weights[0, 0, 0, :-4:-1], expected, 1e-6)


@executed_backends
def test_alibi_is_symmetric_and_not_scaled(backend):
    layer = rp.RelativeAttention(rp.ALiBi(slopes=(0.5,)), causal=False, scale=0.1, backend=backend)
    zeros, expected = np.zeros((1, 3, 1, 3), np.float32), np.array([0.506480, 0.307196, 0.186324])
    weights = weights_of(layer, zeros, zeros)
    assert_close((weights[0], weights[2]), (expected, expected[::-1]), 1e-6)


def test_rope_angles_are_not_rounded_to_bfloat16():
    k = np.zeros((1, 258, 1, 2), jnp.bfloat16)
    k[..., 0] = 1
    scores = rp.RelativeAttention(rp.RoPE(), scale=1.0).apply({}, k[:, -1:], k, method="scores")
    assert scores.content[0, 0, 0, 256] == pytest.approx(np.cos(1), abs=2**-7)


def test_rope_is_as_exact_a_million_keys_in():
    q, k = normal(0, (1, 1, 1, 8), (1, 4, 1, 8))
    layer, far = (
        rp.RelativeAttention(rp.RoPE(), window=4, backend="blockwise"),
        np.pad(k, ((0, 0), (2**20, 0), (0, 0), (0, 0))),
    )
    assert_close(jax.jit(layer.apply)({}, q, far, far), layer.apply({}, q, k, k), 1e-5)


@pytest.mark.parametrize("batch", [1, 2])
def test_the_bias_gets_its_gradient(backend, batch):
    q, v = np.zeros((batch, 1, 1, 1), np.float32), column(0, 1).repeat(batch, axis=0)

    def total(bias):
        terms, mask = rp.OffsetTerms(bias=bias, first_offset=-1), make_mask(batch, 1, 2, causal=True)
        return dispatch.attend(Operands(q, v, v, terms, mask, None, 1.0), backend).sum()

    assert_close(jax.grad(total)(jnp.zeros((1, 2))), batch * np.array([[-0.25, 0.25]]), 1e-6)


@pytest.mark.kernels
@executed_backends
@every_scheme
def test_no_float32_product_may_be_rounded_on_a_tpu(backend, kind):
    model = rp.Transformer(rp.ModelConfig(scheme=SCHEMES[kind], num_layers=1, backend=backend))
    tokens = np.zeros((1, 8), np.int32)
    gradient = jax.jit(jax.grad(lambda variables: model.apply(variables, tokens)[0].sum()))
    text = gradient.trace(random_variables(model, tokens)).lower(lowering_platforms=("tpu",)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products and all("precision = [HIGHEST, HIGHEST]" in line for line in products)


@executed_backends
def test_a_table_entry_of_257_comes_through_whole(backend):
    zero, table = column(0), np.full((1, 1), 257, np.float32)
    layer = rp.RelativeAttention(rp.Shaw(left=0, right=0, use_key_table=False), backend=backend)
    assert layer.apply({"params": {"value_table": table}}, zero, zero, zero).item() == 257
