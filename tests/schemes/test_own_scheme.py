"""A scheme from outside the package."""

import flax.linen as nn
import jax.numpy as jnp
import pytest

import relpos_jax as rp
from relpos_jax.model.invariants import check_users_code
from tests.helpers import tiny_model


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


class GroupsFarKeys(rp.Scheme):
    """As SelfExtend does, but by positions that count back from `keys_seen`, which stops rising in a full window."""

    distance: int = 16

    def transform_far(self, q, k, context):
        positions = context.keys_seen[:, -1:] + jnp.arange(-context.key_length, 0)
        return rp.FarPairs(q, k * jnp.cos(positions // 4)[:, :, None, None], distance=self.distance)


@pytest.mark.parametrize(
    ("scheme", "invariant"),
    [
        (Peeks(), "causality"),
        (CountsFromTheSegment(), "segmentation"),
        (StartsHarmless(), "segmentation"),
        pytest.param(StretchesWhenLong(above=64), "segmentation invariance at 2,048 keys", marks=pytest.mark.scale),
        pytest.param(StretchesWhenLong(above=2000), "segmentation invariance at 2,048 keys", marks=pytest.mark.scale),
        (GroupsFarKeys(distance=16), "with window 1536"),
        pytest.param(GroupsFarKeys(distance=1024), "with window 1536", marks=pytest.mark.scale),
    ],
)
def test_the_check_names_the_broken_invariant(scheme, invariant):
    with pytest.raises(AssertionError, match=invariant):
        rp.check_scheme(scheme, length=8)


def test_a_study_is_told_what_it_means_that_a_scheme_breaks_an_invariant():
    (warning,) = check_users_code([rp.ModelConfig(scheme=StretchesWhenLong(), d_model=8, num_heads=2)] * 2)
    assert "depend on eval.segment_length" in warning


def test_a_misshapen_table_is_refused_with_its_scheme():
    class Sideways(rp.Scheme):
        def terms(self, context):
            return rp.OffsetTerms(bias=jnp.zeros((7, context.num_heads)))

    with pytest.raises(rp.RelposError, match=r"Sideways.terms: bias must have shape \[heads=2, rows\], not \[7, 2\]"):
        tiny_model(Sideways())


def test_a_users_class_takes_the_place_of_ours_and_never_of_another_of_theirs(own_registrations):
    first, second = (type(name, (rp.Scheme,), {}) for name in ("First", "Second"))
    rp.register_scheme("t5")(first)
    assert type(rp.make_scheme("t5")) is first and rp.ModelConfig(scheme=rp.T5().to_plain()).scheme == rp.T5()
    with pytest.raises(rp.RelposError, match="already names"):
        rp.register_scheme("t5")(second)
