"""The formula by indexing, with no skew and no code from the package."""

import jax.numpy as jnp
import numpy as np


def visible(batch, queries, keys, causal, window=None, key_mask=None, document_ids=None):
    seen = np.zeros((batch, queries, keys), bool)
    for b, t, j in np.ndindex(seen.shape):
        i = keys - queries + t
        seen[b, t, j] = (
            (not causal or j <= i)
            and (window is None or abs(i - j) < window)
            and (key_mask is None or key_mask[b, j])
            and (document_ids is None or len(set(document_ids[b, min(i, j) : max(i, j) + 1])) == 1)
        )
    return seen


def sums_between(steps, queries):
    """Of steps[l] over j < l <= i, or minus that over i < l <= j, as [B, H, T, S]."""
    n = np.arange(steps.shape[1])
    signs = 1.0 * (n <= n[-queries:, None, None]) - (n <= n[:, None])
    return jnp.einsum("ijl,blh->bhij", signs, steps, precision="highest")


def attend(q, k, v, terms, seen, scale, pairs=0, far=None, positions=None):
    """`positions` are those of the keys, as [B, S]. The queries have the last of them."""
    queries, keys = q.shape[1], k.shape[1]
    offset = (np.arange(keys) - np.arange(keys - queries, keys)[:, None])[None]
    if positions is not None:
        offset = positions[:, None] - positions[:, -queries:, None]
    n = np.clip(offset - terms.first_offset, 0, max(len(terms.offsets) - 1, 0))

    def rows(table):
        return 0 if table is None else table[:, n].swapaxes(0, 1)

    def products(q, k):
        q, k = q.swapaxes(1, 2)[:, :, :, None], k.swapaxes(1, 2)[:, :, None]
        return (q * (k + rows(terms.keys)) + rows(terms.queries) * k).sum(-1)

    s, v = products(q, k), v.swapaxes(1, 2)[:, :, None]
    s = scale * (s if far is None else jnp.where(-offset[:, None] < far.distance, s, products(far.q, far.k)))
    s += rows(terms.bias)
    p = jnp.exp(jnp.where(seen[:, None], s + pairs, -jnp.inf))
    p /= p.sum(-1, keepdims=True) + ~seen.any(-1)[:, None, :, None]
    return (p[..., None] * (v + rows(terms.values))).sum(-2).swapaxes(1, 2)
