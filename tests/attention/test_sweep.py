"""Random shapes, masks and extreme values, against the oracle and the reference. `make sweep` draws more."""

import functools
import os

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relpos_jax as rp
from relpos_jax.attention import dispatch
from relpos_jax.attention.blockwise import backend as blockwise
from relpos_jax.attention.blockwise.tiling import Tiling
from relpos_jax.attention.dropout import make_dropout
from relpos_jax.attention.masks import make_mask
from relpos_jax.attention.operands import Operands, Positions
from tests.attention.cases import Case, with_gradients
from tests.attention.conftest import BACKENDS, quick_on
from tests.helpers import assert_close

LOWEST = np.finfo(np.float32).min
EXTREMES = ["none", "large scores", "tiny values", "huge values", "huge bias", "hiding bias", "junk in padding"]
COUNT = int(os.environ.get("SWEEP_CASES", len(EXTREMES)))


@st.composite
def small_cases(draw):
    queries, causal, first = draw(st.integers(1, 30)), draw(st.booleans()), draw(st.integers(-30, 4))
    return Case(
        queries,
        queries + draw(st.integers(0, 25)),
        causal,
        draw(st.none() | st.integers(1, 40)),
        tuple(name for name in ("bias", "keys", "values") if not draw(st.booleans())),
        range(first, first + draw(st.integers(1, 40))),
        draw(st.integers(1, 2)),
        draw(st.booleans()),
        draw(st.booleans()),
        draw(st.integers(0, 99)),
        key_bias=draw(st.sampled_from([None, "of", "between"])),
        far=draw(st.none() | st.integers(1, 20)) if causal else None,
        value_dim=draw(st.none() | st.integers(1, 3)),
        intervals=draw(st.sampled_from([None, "any", "documents"])),
        positions=draw(st.sampled_from([False, False, True])),
        packed=draw(st.sampled_from([None, "row", "ring"])),
    )


@quick_on()
@settings(max_examples=max(COUNT // 8, 6))
@given(case=small_cases())
def test_every_backend_agrees_with_the_oracle(backend, case):
    case = case._replace(positions=case.positions and backend in BACKENDS.values())  # The others refuse them.
    assert_close(case.run(backend), case.expected())
    if COUNT > 100:
        jax.clear_caches()


def draw(seed):
    """Attention's inputs, and how it is called."""
    rng, extreme = np.random.default_rng(seed), EXTREMES[seed % len(EXTREMES)]

    def size(most):
        return int(np.exp(rng.uniform(0, np.log(most + 1))))

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    batch, heads, head_dim, queries = size(3), size(4), size(70), size(300)
    keys, causal = queries + size(800) - 1, rng.random() < 0.7
    masks = {
        "causal": causal,
        "window": size(keys + 9) if rng.random() < 0.5 else None,
        "key_mask": rng.random((batch, keys)) < rng.choice([0.05, 0.7, 1, 1]),
        "document_ids": np.cumsum(rng.random((batch, keys)) < rng.choice([0, 0.01, 0.3]), axis=1),
    }
    value_dim = rng.choice([head_dim, size(head_dim)])
    q, k = (normal(batch, n, heads, head_dim) for n in (queries, keys))
    g, v = (normal(batch, n, heads, value_dim) for n in (queries, keys))
    rows = (rng.choice([1, heads]), size(2 * keys))
    tables = {"bias": normal(*rows), "keys": normal(*rows, head_dim), "values": normal(*rows, value_dim)}
    wanted = [name for name in tables if rng.random() < 0.6 or name in extreme]

    if extreme == "large scores":
        q *= 30  # exp of a score overflows float32.
    elif extreme in ("tiny values", "huge values"):
        factor = np.float32(1e-12 if extreme == "tiny values" else 1e12)
        v, tables["values"] = v * factor, tables["values"] * factor
    elif extreme == "huge bias":
        q *= 0  # Beside such a bias float32 keeps nothing of q . k, and each backend would lose it in its own way.
        tables["bias"] = rng.choice(np.float32([-1e9, -1e9, 1e9, -1e30, LOWEST]), rows)
    elif extreme == "hiding bias":
        tables["bias"][rng.random(rows) < 0.5] = -np.inf
    elif extreme == "junk in padding":
        k[~masks["key_mask"]], v[~masks["key_mask"]] = np.inf, np.nan

    terms = rp.OffsetTerms(**{name: tables[name] for name in wanted}, first_offset=int(rng.integers(-keys - 3, 4)))
    dropout = make_dropout(jax.random.key(seed), 0.3, q) if rng.random() < 0.2 else None
    tiling = Tiling(size(64), size(64) + 3, 1) if rng.random() < 0.5 else None
    bounds = rng.integers(-2, keys + 2, (2, batch, queries), np.int32) if rng.random() < 0.25 else None
    places = rng.integers(-1, 4, (batch, keys)).cumsum(1, np.int32)
    positions = Positions(places[:, -queries:], places) if rng.random() < 0.25 else None
    return (g, q, k, v, terms), masks, bounds, positions, dropout, tiling


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(COUNT))
def test_cpu_and_blockwise_agree_with_the_reference(seed):
    inputs, masks, bounds, positions, dropout, tiling = draw(seed)

    def run(backend):
        def attend(q, k, v, terms):
            mask = make_mask(*q.shape[:2], k.shape[1], **masks)
            mask = mask if bounds is None else mask.for_queries(*bounds)
            operands = Operands(q, k, v, terms, mask, dropout, q.shape[3] ** -0.5, positions=positions)
            return dispatch.attend(operands, backend)

        return jax.tree.leaves_with_path(jax.device_get(with_gradients(attend, *inputs)))

    expected = run("reference")
    # A gradient is a sum of terms that may cancel, so its rounding is in proportion to those, and not to itself.
    _, q, _, v, _ = inputs
    terms_size = max(np.abs(v[masks["key_mask"]]).max(initial=0), 1e-30) * max(np.abs(q).max(), 1)
    for backend in ("cpu", dispatch.Unnamed(functools.partial(blockwise.attend, tiling=tiling))):
        for (path, found), (_, wanted) in zip(run(backend), expected, strict=True):
            tolerance = 1e-4 * max(np.abs(wanted).max(), terms_size)
            np.testing.assert_allclose(found, wanted, 0, tolerance, equal_nan=False, err_msg=f"{backend} {path}")
    if seed % 20 == 19:
        jax.clear_caches()  # Each program holds memory maps, and a process may have only so many.
