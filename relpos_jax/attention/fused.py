"""What the TPU and GPU kernels share: the layout, which tiles to visit, and the gradient's three walks.

Scores are cut into square tiles of side n. Tile (i, j) lies on diagonal j - i, and needs a band of 2n table
rows, of which the entry in row r and column c uses n + c - r. Neighbouring diagonals share half a band.

One program of a kernel walks along one line of tiles, and alone writes that line's results. So nothing is
added atomically, and gradients are deterministic:

    along a row of tiles      the output; the gradient of q
    along a column            the gradients of k and v
    along a diagonal          the gradients of the tables

A walk goes from its line's first tile that is not wholly masked to its last. Only a diagonal can have masked
tiles between those, where it passes from one document to the next.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from relpos_jax.arrays import Keys, Queries
from relpos_jax.attention.dropout import Dropout
from relpos_jax.attention.masks import Mask
from relpos_jax.attention.split import LogSumExp
from relpos_jax.attention.terms import OffsetTerms


@dataclasses.dataclass(frozen=True)
class Plan:
    """What is static in a kernel. `rows`, `columns` and `diagonals` count tiles."""

    tile: int
    head_dim: int
    rows: int
    columns: int
    diagonals: int
    first_diagonal: int
    scale: float
    dropout_rate: float
    has_bias: bool
    has_keys: bool
    has_values: bool
    along: str = "rows"

    @property
    def lines(self) -> int:
        return getattr(self, self.along)

    @property
    def steps(self) -> int:
        return self.columns if self.along == "rows" else self.rows

    def locate(self, line: Any, step: Any) -> tuple[Any, Any]:
        """The tile (i, j) at a step along a line."""
        if self.along == "diagonals":
            return step, step + line + self.first_diagonal
        return (line, step) if self.along == "rows" else (step, line)


class Inputs(NamedTuple):
    """Padded to whole tiles. The tables start with the band of the first diagonal."""

    q: Float[Array, "B H T D"]
    k: Float[Array, "B H S D"]
    v: Float[Array, "B H S D"]
    bias: Float[Array, "H 1 N"] | None
    keys: Float[Array, "H N D"] | None
    values: Float[Array, "H N D"] | None


class Masks(NamedTuple):
    first: Int[Array, "B T 1"]
    last: Int[Array, "B T 1"]
    keys: Int[Array, "B 1 S"]
    seeds: UInt32[Array, "B H T 1"] | None


class Upstream(NamedTuple):
    """The gradient of the output, the log-sum-exp, and what each row of the softmax's gradient subtracts."""

    g: Float[Array, "B H T D"]
    lse: Float[Array, "B H T 1"]
    delta: Float[Array, "B H T 1"]


# Runs the forward kernel or, given an Upstream, the backward one. The array is `_spans`. The last
# argument has a shape [B, H, lines, ...] for each float32 result, or None for one that is not wanted.
Launch = Callable[[Plan, Array, Inputs, Masks, Upstream | None, list[Any]], list[Any]]


def sweep(
    launch: Launch,
    tile: int,
    head_dim: int,
    q: Queries,
    k: Keys,
    v: Keys,
    terms: OffsetTerms,
    mask: Mask,
    dropout: Dropout | None,
    scale: float,
) -> tuple[Queries, LogSumExp]:
    """A `Sweep`, given its first three arguments. Heads are padded with zeros to `head_dim`."""
    (_, queries, heads, features), keys = q.shape, k.shape[1]
    rows, columns, past = -(-queries // tile), -(-keys // tile), keys - queries
    first = max((mask.offsets[0] + past) // tile, 1 - rows)
    last = min(-(-(mask.offsets[-1] + past) // tile), columns - 1)
    tables = terms.over(range((first - 1) * tile - past, (last + 1) * tile - past))
    present = (tables.bias is not None, tables.keys is not None, tables.values is not None)
    rate = dropout.rate if dropout else 0.0
    plan = Plan(tile, head_dim, rows, columns, last - first + 1, first, float(scale), rate, *present)

    def whole_tiles(x: Array, fill: int = 0) -> Array:
        return jnp.pad(x, [(0, 0), (0, -x.shape[1] % tile)] + [(0, 0)] * (x.ndim - 2), constant_values=fill)

    def widen(x: Array) -> Array:
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, head_dim - features)])

    tables = tables.map(lambda x: jnp.broadcast_to(x, (heads, *x.shape[1:])))
    tables = tables.map(lambda x: x[:, None] if x.ndim == 2 else widen(x))
    q, k, v = (widen(whole_tiles(x)).swapaxes(1, 2) for x in (q, k, v))
    masks = Masks(
        whole_tiles(mask.first)[..., None],
        whole_tiles(mask.last, -1)[..., None],
        whole_tiles(mask.keys.astype(jnp.int32))[:, None],
        None if dropout is None else whole_tiles(dropout.seeds).swapaxes(1, 2)[..., None],
    )
    out, lse = _attend(launch, plan, Inputs(q, k, v, tables.bias, tables.keys, tables.values), masks)
    return out.swapaxes(1, 2)[:, :queries, :, :features], lse.swapaxes(1, 2)[:, :queries, :, 0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(launch: Launch, plan: Plan, inputs: Inputs, masks: Masks) -> tuple[Array, Array]:
    out, lse = _walk(launch, plan, inputs, masks, None, "rows", [(plan.tile, plan.head_dim), (plan.tile, 1)])
    return out.reshape(inputs.q.shape), lse.reshape(*inputs.q.shape[:3], 1)


def _forward(launch: Launch, plan: Plan, inputs: Inputs, masks: Masks) -> tuple[Any, Any]:
    results = _attend(launch, plan, inputs, masks)
    return results, (inputs, masks, *results)


def _backward(launch: Launch, plan: Plan, saved: Any, cotangents: Any) -> tuple[Inputs, None]:
    (inputs, masks, out, lse), (d_out, d_lse) = saved, cotangents
    upstream = Upstream(d_out.astype(inputs.q.dtype), lse, (out * d_out).sum(-1, keepdims=True) - d_lse)
    walk = functools.partial(_walk, launch, plan, inputs, masks, upstream)
    block, band = (plan.tile, plan.head_dim), (2 * plan.tile, plan.head_dim)
    gradients: list[Any] = [*walk("rows", [block]), *walk("columns", [block, block]), None, None, None]
    bands = [table is not None and shape for table, shape in zip(inputs[3:], [(1, band[0]), band, band], strict=True)]
    if any(bands):  # If no table learns, as in ALiBi, the compiler drops this walk.
        gradients[3:] = jax.tree.map(_join_bands, walk("diagonals", bands))
    return jax.tree.map(lambda d, x: d.reshape(x.shape).astype(x.dtype), Inputs(*gradients), inputs), None


_attend.defvjp(_forward, _backward)


def _walk(
    launch: Launch, plan: Plan, inputs: Inputs, masks: Masks, upstream: Upstream | None, along: str, blocks: list[Any]
) -> list[Any]:
    plan = dataclasses.replace(plan, along=along)
    lines = (*inputs.q.shape[:2], plan.lines)
    shapes = [jax.ShapeDtypeStruct((*lines, *block), jnp.float32) if block else None for block in blocks]
    return list(launch(plan, _spans(plan, masks), inputs, masks, upstream, shapes))


def _spans(plan: Plan, masks: Masks) -> Int[Array, "B*lines*2"]:
    """For each lane and line, the first step whose tile is not wholly masked, and the step after the last."""
    first, last = (x.reshape(len(x), plan.rows, plan.tile) for x in masks[:2])
    lowest = jnp.where(first <= last, first // plan.tile, plan.columns).min(-1)
    highest = jnp.where(first <= last, last // plan.tile, -1).max(-1)
    step = jnp.arange(plan.steps, dtype=jnp.int32)
    _, j = plan.locate(jnp.arange(plan.lines)[:, None], step)
    by_row = 2 if plan.along == "rows" else 1
    live = (jnp.expand_dims(lowest, by_row) <= j) & (j <= jnp.expand_dims(highest, by_row))
    return jnp.stack([jnp.where(live, step, plan.steps).min(-1), jnp.where(live, step + 1, 0).max(-1)], -1).ravel()


def _join_bands(bands: Float[Array, "B H diagonals ..."]) -> Float[Array, "H diagonals+1 half"]:
    """Adds up the lanes, and the halves in which neighbouring bands overlap."""
    lower, upper = jnp.split(bands.sum(0).reshape(*bands.shape[1:3], -1), 2, axis=-1)
    return jnp.pad(lower, ((0, 0), (0, 1), (0, 0))) + jnp.pad(upper, ((0, 0), (1, 0), (0, 0)))
