"""A scheme from outside the package."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import relpos_jax as rp
from examples.kerple import Kerple
from tests.helpers import ROOT, assert_close, normal, random_tokens, tiny_model


def test_kerple_is_its_formula():
    (q,), layer = normal(0, (1, 6, 1, 4)), rp.RelativeAttention(rp.make_scheme("kerple"), causal=False)
    params = {"log_a": np.log([[2.0]]), "log_b": np.log([[0.5]])}
    found = layer.apply({"params": params}, q, q, method="scores").position_bias[0, 0]
    assert_close(found, -2 * np.log1p(0.5 * abs(np.arange(6) - np.arange(6)[:, None])))


def test_kerple_gets_memory_and_both_backends():
    def gradient(backend):
        model, variables = tiny_model(Kerple(), memory_length=5, backend=backend)
        return jax.jit(jax.grad(lambda v: rp.scan_segments(model, v, random_tokens(1, 8), None, 4)[0].std()))(variables)

    found = gradient("blockwise")
    assert_close(found, gradient("reference"), 1e-5)
    assert all(abs(leaf).max() > 0 for leaf in found["params"]["positions_1"].values())


def test_kerple_obeys_the_laws():
    assert rp.check_scheme(Kerple()) is None


def test_the_docs_show_this_very_scheme():
    source = (ROOT / "examples" / "kerple.py").read_text()
    assert source[source.index("import flax") :] in (ROOT / "docs" / "library.md").read_text()


class Peeks(rp.Scheme):
    def transform(self, q, k, context):
        return q, k + k[:, -1:] * k


class CountsFromTheSegment(rp.Scheme):
    def transform(self, q, k, context):
        return q * (1 + jnp.arange(context.query_length))[:, None, None], k


class StartsHarmless(rp.Scheme):
    @nn.compact
    def terms(self, context):
        slope = self.param("slope", nn.initializers.zeros, (1, 1))
        return rp.OffsetTerms(bias=slope * context.offsets / context.key_length, first_offset=context.first_offset)


class StretchesWhenLong(rp.Scheme):
    above: int = 64

    def terms(self, context):
        bias = 0.1 * context.offsets / max(context.key_length / self.above, 1)
        return rp.OffsetTerms(bias=jnp.asarray(bias)[None], first_offset=context.first_offset)


@pytest.mark.parametrize(
    ("scheme", "law"),
    [
        (Peeks(), "causality"),
        (CountsFromTheSegment(), "segmentation"),
        (StartsHarmless(), "segmentation"),
        (StretchesWhenLong(above=64), "segmentation law at 2,048 keys"),
        (StretchesWhenLong(above=2000), "segmentation law at 2,048 keys"),
    ],
)
def test_the_check_names_the_broken_law(scheme, law):
    with pytest.raises(AssertionError, match=law):
        rp.check_scheme(scheme, length=8)


def test_a_misshapen_table_is_refused_with_its_scheme():
    class Sideways(rp.Scheme):
        def terms(self, context):
            return rp.OffsetTerms(bias=jnp.zeros((7, context.num_heads)))

    with pytest.raises(rp.RelposError, match=r"Sideways.terms: bias must have shape \[heads=2, rows\], not \[7, 2\]"):
        tiny_model(Sideways())


def test_a_kind_cannot_be_taken_twice():
    with pytest.raises(rp.RelposError, match="already names"):
        rp.register_scheme("t5")(Peeks)
