"""`rp.attend`, and where its queries stand among its keys."""

import itertools
import runpy

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relpos_jax as rp
from relpos_jax.attention.masks import same_document
from tests.helpers import ROOT, SCHEMES, TWO_SIDED, assert_close, normal, random_variables

SLOTS = 9


def by_the_formula(q, k, v, terms, seen, first_query):
    k, v = (x.repeat(q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    offset = np.arange(k.shape[1]) - (first_query + np.arange(q.shape[1]))[:, None]
    n = np.clip(offset - terms.first_offset, 0, terms.bias.shape[1] - 1)
    s = np.einsum("bthd,bshd->bhts", q, k) + np.einsum("bthd,htsd->bhts", q, terms.keys[:, n])
    p = np.exp(s * q.shape[3] ** -0.5 + terms.bias[:, n]) * seen[:, None]
    p /= np.maximum(p.sum(-1, keepdims=True), 1e-30)
    return np.einsum("bhts,bshd->bthd", p, v) + np.einsum("bhts,htsd->bthd", p, terms.values[:, n])


def runs(ids):
    """Names each token's document by its id, and by how many runs of that id came before."""
    names = [each for each, _ in itertools.groupby(ids)]
    lengths = [len(list(group)) for _, group in itertools.groupby(ids)]
    return [(name, names[:i].count(name)) for i, name in enumerate(names) for _ in range(lengths[i])]


@pytest.mark.parametrize(
    ("queries", "causal", "window", "documents", "offsets"),
    [
        (3, True, None, None, [0, 4, 6]),
        (3, True, 4, "shared", [0, 2, 6, None]),
        (3, False, 3, "shared", [0, 5, None]),
        (3, False, None, "apart", [1, None]),
        (12, False, 5, "apart", [None]),
    ],
)
@pytest.mark.parametrize("backend", ["auto", "blockwise"])
def test_it_is_the_formula_wherever_the_queries_stand(queries, causal, window, documents, offsets, backend):
    q, k, v, *tables = normal(0, (2, queries, 4, 6), (2, SLOTS, 2, 6), (2, SLOTS, 2, 4), (4, 5), (4, 5, 6), (4, 5, 4))
    terms, key_mask = rp.OffsetTerms(*tables, first_offset=-3), np.arange(2 * SLOTS).reshape(2, -1) % 5 > 0
    ids = np.array([[0, 0, 0, 1, 1, 1, 0, 0, 0], [7] * 5 + [2] * 4])
    query_ids = np.array([[0, 1, 0], [2, 5, 7]]).repeat(queries // 3, axis=1)
    masks = {
        "document_ids": ids if documents else None,
        "query_document_ids": query_ids if documents == "apart" else None,
    }

    @jax.jit
    def attend(k, offset):
        options = {"causal": causal, "window": window, "key_mask": key_mask, "backend": backend}
        return rp.attend(q, k, v, terms, query_offset=offset, **options, **masks)

    for offset in offsets:
        first = SLOTS - queries if offset is None else offset
        ahead = np.arange(SLOTS) - (first + np.arange(queries))[:, None]
        seen = key_mask[:, None] & (abs(ahead) < (window or 99)) & ((ahead <= 0) | (not causal))
        for row in range(2 if documents else 0):
            of_queries = runs(query_ids[row]) if documents == "apart" else runs(ids[row])[first : first + queries]
            seen[row] &= [[own == each for each in runs(ids[row])] for own in of_queries]
        unwritten = causal & (np.arange(SLOTS) >= first + queries)[:, None, None]
        assert_close(attend(np.where(unwritten, np.nan, k), offset), by_the_formula(q, k, v, terms, seen, first))


def test_more_queries_than_keys_may_start_at_the_first_key():
    q, k, v, *tables = normal(0, (1, 7, 1, 4), (1, 3, 1, 4), (1, 3, 1, 4), (1, 9), (1, 9, 4), (1, 9, 4))
    terms = rp.OffsetTerms(*tables, first_offset=-6)
    found = jax.jit(lambda: rp.attend(q, k, v, terms, causal=False, query_offset=1))()
    assert_close(found, by_the_formula(q, k, v, terms, np.ones((1, 7, 3), bool), 1))


@settings(max_examples=60)
@given(*(st.lists(st.sampled_from([-1, 0, 3, 2**31 - 1]), min_size=n, max_size=n) for n in (6, 8)))
def test_the_nth_run_of_an_id_among_the_queries_meets_its_nth_run_among_the_keys(query_ids, key_ids):
    first, last = (np.asarray(x[0]) for x in jax.jit(same_document)(np.int32([query_ids]), np.int32([key_ids])))
    expected = [[own == each for each in runs(key_ids)] for own in runs(query_ids)]
    assert ((first[:, None] <= np.arange(8)) & (np.arange(8) <= last[:, None])).tolist() == expected


@pytest.mark.parametrize(
    ("kind", "causal"), [*((kind, True) for kind in SCHEMES), *((kind, False) for kind in TWO_SIDED)]
)
def test_queries_at_an_offset_get_their_rows_of_the_whole(kind, causal):
    q, k, v, x = normal(0, *[(1, SLOTS, 2, 4)] * 3, (1, SLOTS, 3))
    layer = rp.RelativeAttention(SCHEMES[kind], causal=causal, backend="reference")
    variables = random_variables(layer, q, k, v, inputs=x)

    @jax.jit
    def both(q, offset):
        named = {"inputs": x, "query_offset": offset}
        return layer.apply(variables, q, k, v, **named), layer.apply(variables, q, k, **named, method="scores").weights

    whole, weights = both(q, None)
    for n in (0, 4, 7):
        assert_close(both(q[:, n : n + 2], n), (whole[:, n : n + 2], weights[:, :, n : n + 2]))


def test_the_example_decodes_with_a_cache_of_its_own():
    names = runpy.run_path(str(ROOT / "examples" / "own_cache.py"))
    assert_close(names["out"], rp.RelativeAttention(rp.ALiBi()).apply({}, *(names[each] for each in "qkv")))


X, IDS = np.zeros((1, 4, 2, 4), np.float32), np.zeros((1, 4), int)


@pytest.mark.parametrize("causal", [True, False])
def test_a_traced_offset_that_is_out_of_range_gives_nan(causal):
    attend = jax.jit(lambda n: rp.attend(X[:, :2], X, X, causal=causal, query_offset=n))
    assert [bool(np.isnan(attend(n)).all()) for n in (-1, 0, 2, 3)] == [True, False, False, True]


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ((X[:, :2], X, X), {"query_offset": 3}, "puts 2 queries outside the 4 keys"),
        ((X, X, X), {"query_offset": 0.0}, "query_offset must be an array"),
        ((X, X, X), {"query_offset": np.zeros(1, int)}, "query_offset must have shape"),
        ((X, X, X, np.zeros((2, 3))), {}, "terms must be OffsetTerms"),
        ((X, X, X[..., :2], rp.OffsetTerms(values=X[0, :2])), {}, "terms: values must have shape .*head_dim=2"),
        ((X[..., :2], X[..., :2], X), {}, "The head size of v must be from 1 to"),
        ((X, X, X), {"document_ids": IDS, "query_document_ids": IDS}, "are for cross-attention"),
        ((X, X[:, :2], X[:, :2]), {"causal": False, "document_ids": IDS[:, :2]}, "Give query_document_ids too"),
        ((X, X, X), {"backend": "refrence"}, "Did you mean 'reference'"),
    ],
)
def test_mistakes_are_refused_by_name(inputs, options, message):
    with pytest.raises(rp.RelposError, match=message):
        rp.attend(*inputs, **options)
