"""Random offsets for absolute positions."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relpos_jax as rp
from relpos_jax.attention.masks import make_mask
from relpos_jax.config.lengths import TrainedLengths
from relpos_jax.schemes.absolute import positions
from relpos_jax.schemes.context import Context, Facts
from tests.helpers import apply, assert_close, random_tokens, tiny_model

ROWS, LENGTH, LIMIT = 400, 8, 12


@jax.jit(static_argnums=1)
def in_training(documents, per_document):
    mask = make_mask(ROWS, LENGTH, LENGTH, causal=True, document_ids=documents)
    sizes = {"query_length": LENGTH, "key_length": LENGTH, "num_heads": 1, "head_dim": 2, "d_model": 2}
    facts = Facts(mask, key=jax.random.key(0), deterministic=False)
    return positions(Context(**sizes, scale=1, causal=True, window=None, _facts=facts), LENGTH, per_document, LIMIT)


@settings(max_examples=15)
@given(st.lists(st.booleans(), min_size=LENGTH, max_size=LENGTH), st.booleans())
def test_each_document_counts_on_from_any_offset_at_which_it_fits(opens, per_document):
    ids = np.cumsum(opens, dtype=np.int32)
    found = np.asarray(in_training(np.tile(ids, (ROWS, 1)), per_document))
    pieces = [found[:, ids == each] for each in np.unique(ids)] if per_document else [found]
    for piece in pieces:
        assert (np.diff(piece) == 1).all()
        assert set(piece[:, 0]) == set(range(LIMIT - piece.shape[1] + 1))
    assert len({tuple(piece[:, 0]) for piece in pieces}) == len(pieces)


@pytest.mark.parametrize("kind", ["sinusoidal", "learned"])
def test_offsets_act_in_training_alone(kind):
    tokens, training = random_tokens(4, 6), {"deterministic": False, "rngs": {"dropout": jax.random.key(0)}}
    plain, variables = tiny_model(rp.make_scheme(kind))
    model, _ = tiny_model(rp.make_scheme(kind, random_offsets_within=300))
    expected, _ = apply(plain, variables, tokens)
    assert_close(apply(model, variables, tokens)[0], expected)
    assert np.abs(apply(model, variables, tokens, **training)[0] - expected).max() > 0.01
    with pytest.raises(rp.RelposError, match=r"random_offsets_within \(300\) has no room for a segment of 301"):
        apply(model, variables, random_tokens(1, 301), **training)


def test_a_table_is_trusted_as_far_as_offsets_trained_it():
    def longest(trained_with, measured_with):
        trained, measured = (
            rp.ModelConfig(scheme=rp.Learned(max_length=64, random_offsets_within=each))
            for each in (trained_with, measured_with)
        )
        return measured.longest_segment(TrainedLengths.of_training(trained, 8, None).positions)

    assert (longest(40, 40), longest(40, None), longest(None, 40)) == (40, 40, 8)
    with pytest.raises(rp.RelposError, match="at most max_length, 64"):
        rp.Learned(max_length=64, random_offsets_within=65)
