"""Computes what `in_place` does in one Triton kernel, which reads only the slots that hold keys in sight.

A program takes one head of keys, with all the queries that share it. If that would leave cores idle, the keys are cut
into shares, whose softmaxes are joined afterwards. JAX makes the position terms, which are small beside the cache.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from relpos_jax.arrays import Queries, ceil_div
from relpos_jax.attention import in_place, reference
from relpos_jax.attention.kernels import block_width
from relpos_jax.attention.masks import Mask
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.parts import EMPTY, Part, merge, or_one
from relpos_jax.attention.tiled.fused import may_round
from relpos_jax.errors import needs_extra

with needs_extra("gpu", "The gpu backend"):
    import triton
    import triton.language as tl

    from relpos_jax.attention.gpu import launch
    from relpos_jax.attention.gpu.blocks import Tensor
    from relpos_jax.attention.gpu.kernels import dot, exp

_EMPTY = tl.constexpr(EMPTY)

_BYTES_OF_A_TILE = 16 << 10
_ENOUGH_PROGRAMS = 256
_OPTIONS = {"num_warps": 4, "num_stages": 2}


@dataclasses.dataclass(frozen=True)
class Plan:
    """The kernel is compiled for one plan. `rows` and the widths are the sizes of blocks, and so are powers of two."""

    queries: int
    keys: int
    slots: int
    heads: int
    groups: int
    head_dim: int
    value_dim: int
    rows: int
    head_width: int
    value_width: int
    tile: int
    shares: int
    scale: float
    has_terms: bool
    may_round: bool


def attend(x: Operands, call: launch.TritonCall = launch.call, capability: int | None = None) -> Queries:
    """The gradient is that of `in_place`. The options are those of `backend.attend`."""
    in_triton = functools.partial(_attend, call, capability or launch.local_capability())
    with_a_gradient = jax.custom_jvp(in_triton)
    with_a_gradient.defjvp(lambda x, tangent: (in_triton(*x), jax.jvp(in_place.attend, x, tangent)[1]))
    return with_a_gradient(x)


def _attend(call: launch.TritonCall, capability: int, x: Operands) -> Queries:
    assert x.oldest is not None
    plan, mask, batch = _make_plan(x), x.mask, len(x.q)
    spans = _keys_in_sight(mask)
    no_product = jnp.zeros((batch, plan.heads, plan.queries, plan.keys))
    terms = reference.final_scores(x, lambda *_: no_product) if plan.has_terms else spans

    sums = jax.ShapeDtypeStruct((plan.shares, *x.q.shape[:3]), jnp.float32)
    out = jax.ShapeDtypeStruct((*sums.shape, plan.value_dim), x.v.dtype if plan.shares == 1 else jnp.float32)
    arrays = x.q, x.k, x.v, terms, mask.first, mask.last, mask.key_mask.astype(jnp.int32), spans, x.oldest
    grid = plan.shares, plan.groups, batch
    shares = call(
        *arrays, out_shape=[out, sums, sums], kernel=decode, grid=grid, plan=plan, capability=capability, **_OPTIONS
    )
    return merge(_joined(*shares), x.elsewhere).out.astype(x.v.dtype)


def _make_plan(x: Operands) -> Plan:
    (batch, queries, heads, _), (_, groups, slots, _) = x.q.shape, x.k.shape
    head_width = block_width(x.head_dim)
    tile = _BYTES_OF_A_TILE // (max(head_width, 64) * x.k.dtype.itemsize)
    most_in_sight = min(len(x.mask.offsets) + queries - 1, x.key_length)
    return Plan(
        queries=queries,
        keys=x.key_length,
        slots=slots,
        heads=heads,
        groups=groups,
        head_dim=x.head_dim,
        value_dim=x.value_dim,
        rows=block_width(queries * heads // groups),
        head_width=head_width,
        value_width=block_width(x.value_dim),
        tile=tile,
        shares=min(ceil_div(_ENOUGH_PROGRAMS, batch * groups), ceil_div(most_in_sight, 2 * tile)),
        scale=float(x.scale),
        has_terms=bool(x.terms.offsets) or x.key_bias is not None,
        may_round=may_round(),
    )


def _keys_in_sight(mask: Mask) -> Int[Array, "B 2"]:
    """Returns each row's first real key that a query may see, and the key after the last."""
    j = jnp.arange(mask.key_length, dtype=jnp.int32)
    start = jnp.where(mask.key_mask & (j >= mask.first.min(1, keepdims=True)), j, mask.key_length).min(1)
    return jnp.stack([start, jnp.minimum(mask.last.max(1) + 1, mask.key_length)], axis=1)


def _joined(outs: Array, peaks: Array, totals: Array) -> Part:
    """Does what `merge` would to the shares, which lie along the first axis."""
    if len(outs) == 1:
        return Part(outs[0].astype(jnp.float32), peaks[0], totals[0])
    peak = peaks.max(0)
    weights = totals * jnp.exp(peaks - peak)
    total = weights.sum(0)
    return Part((weights[..., None] * outs).sum(0) / or_one(total)[..., None], peak, total)


@triton.jit
def decode(
    q: Tensor, k: Tensor, v: Tensor, terms: Tensor,
    first: Tensor, last: Tensor, key_mask: Tensor, spans: Tensor, oldest: Tensor,
    out: Tensor, peaks: Tensor, totals: Tensor, plan: tl.constexpr,
) -> None:  # fmt: skip
    share, group, example = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    heads_in_a_group: tl.constexpr = plan.heads // plan.groups
    row, d, e = tl.arange(0, plan.rows), tl.arange(0, plan.head_width), tl.arange(0, plan.value_width)
    is_a_query = row < plan.queries * heads_in_a_group
    t, head = tl.where(is_a_query, row // heads_in_a_group, 0), group * heads_in_a_group + row % heads_in_a_group
    token = example * plan.queries + t
    query = token * plan.heads + head
    q_tile = tl.load(q + query[:, None] * plan.head_dim + d, (d < plan.head_dim)[None, :], 0.0)
    own_first, own_last = tl.load(first + token)[:, None], tl.load(last + token)[:, None]

    ring = (example * plan.groups + group) * plan.slots
    k, v, key_mask = k + ring * plan.head_dim, v + ring * plan.value_dim, key_mask + example * plan.keys
    terms += ((example * plan.heads + head) * plan.queries + t)[:, None] * plan.keys
    start, stop, first_slot = tl.load(spans + 2 * example), tl.load(spans + 2 * example + 1), tl.load(oldest)

    peak = tl.full([plan.rows], _EMPTY, tl.float32)
    total = tl.full([plan.rows], 0.0, tl.float32)
    mixed = tl.full([plan.rows, plan.value_width], 0.0, tl.float32)
    for first_key in range(start + share * plan.tile, stop, plan.shares * plan.tile):  # Shares take tiles in turn.
        j = first_key + tl.arange(0, plan.tile)
        slot, is_a_key = ((first_slot + j) % plan.slots)[:, None], j < stop
        k_tile = tl.load(k + slot * plan.head_dim + d, is_a_key[:, None] & (d < plan.head_dim), 0.0)
        v_tile = tl.load(v + slot * plan.value_dim + e, is_a_key[:, None] & (e < plan.value_dim), 0.0)
        s = dot(q_tile, tl.trans(k_tile), None, plan) * plan.scale
        if plan.has_terms:
            s += tl.load(terms + j, is_a_query[:, None] & is_a_key, 0.0)
        is_real = tl.load(key_mask + j, is_a_key, 0) != 0
        s = tl.where((own_first <= j) & (j <= own_last) & is_real, s, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(s, 1))
        p, decay = exp(s - new_peak[:, None]), exp(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(p, 1)
        mixed = dot(p.to(v_tile.dtype), v_tile, mixed * decay[:, None], plan)

    query += share.to(tl.int64) * tl.num_programs(2) * (plan.queries * plan.heads)
    mixed /= tl.where(total == 0, 1.0, total)[:, None]
    tl.store(out + query[:, None] * plan.value_dim + e, mixed, is_a_query[:, None] & (e < plan.value_dim))
    tl.store(peaks + query, peak, is_a_query)
    tl.store(totals + query, total, is_a_query)
