"""The formula as Pallas kernels for TPU v5e and later. `fused` explains the tiles and the walks."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from relpos_jax.arrays import Keys, Queries, precision
from relpos_jax.attention import fused, vendors
from relpos_jax.attention.dropout import Dropout, multiplier
from relpos_jax.attention.fused import Inputs, Masks, Plan, Upstream
from relpos_jax.attention.masks import Mask
from relpos_jax.attention.split import EMPTY, attend_in_parts
from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.errors import RelposError

Tile = Float[Array, "n n"]


def attend(
    q: Queries,
    k: Keys,
    v: Keys,
    terms: OffsetTerms,
    mask: Mask,
    dropout: Dropout | None,
    scale: float,
    tile: int | None = None,
    interpret: Any = False,
) -> Queries:
    """The formula. `interpret` is passed to Pallas, and a compiled `tile` is a multiple of 128."""
    if q.dtype not in (jnp.float32, jnp.bfloat16):
        raise RelposError(f"The tpu backend takes float32 or bfloat16, not {q.dtype}.")
    if q.shape[3] > 256:
        raise RelposError(f"The tpu backend takes a head size of at most 256, not {q.shape[3]}.")
    if vendors.splash_fits(q, k, terms, mask, dropout):
        return vendors.splash(q, k, v, mask, scale, interpret=bool(interpret))
    tile = tile or (256 if q.shape[1] >= 512 else 128)
    sweep = functools.partial(fused.sweep, functools.partial(_launch, interpret), tile, q.shape[3])
    return attend_in_parts(sweep, tile, q, k, v, terms, mask, dropout, scale)


def _forward(plan: Plan, spans: Any, inputs: Any, masks: Any, _: None, results: Any, total: Any) -> None:
    out, peak = results  # The peak becomes the log-sum-exp at the end.

    @pl.when(pl.program_id(3) == 0)
    def _start() -> None:
        out[...], total[...], peak[...] = jnp.zeros_like(out), jnp.zeros_like(total), jnp.full_like(peak, EMPTY)

    def visit(x: Inputs, s: Tile, keep: Any) -> None:
        new_peak = jnp.maximum(peak[...], s.max(1, keepdims=True))
        p, decay = jnp.exp(s - new_peak), jnp.exp(peak[...] - new_peak)
        out[...] = out[...] * decay + _mix(p * keep, x.v, x.values)
        peak[...], total[...] = new_peak, total[...] * decay + p.sum(1, keepdims=True)

    _visit_unless_masked(plan, spans, inputs, masks, visit)

    @pl.when(pl.program_id(3) == pl.num_programs(3) - 1)
    def _finish() -> None:
        divisor = jnp.where(total[...] == 0, 1, total[...])
        out[...], peak[...] = out[...] / divisor, peak[...] + jnp.log(divisor)


def _backward(plan: Plan, spans: Any, inputs: Any, masks: Any, upstream: Any, results: Any) -> None:
    @pl.when(pl.program_id(3) == 0)
    def _start() -> None:
        for result in jax.tree.leaves(results):
            result[...] = jnp.zeros_like(result)

    def visit(x: Inputs, s: Tile, keep: Any) -> None:
        g, lse, delta = (ref[...] for ref in upstream)
        p = jnp.exp(s - lse)
        d_s = p * (_match(g, x.v, x.values) * keep - delta)
        if plan.along == "rows":
            results[0][...] += plan.scale * _mix(d_s, x.k, x.keys)
        elif plan.along == "columns":
            results[0][...] += plan.scale * _dot(d_s.astype(g.dtype), x.q, (0, 0))
            results[1][...] += _dot((p * keep).astype(g.dtype), g, (0, 0))
        else:
            by_offset = _unskew(d_s.astype(g.dtype))
            if plan.has_bias:
                results[0][...] += by_offset.astype(jnp.float32).sum(0, keepdims=True)
            if plan.has_keys:
                results[1][...] += plan.scale * _dot(by_offset, x.q, (0, 0))
            if plan.has_values:
                results[2][...] += _dot(_unskew((p * keep).astype(g.dtype)), g, (0, 0))

    _visit_unless_masked(plan, spans, inputs, masks, visit)


def _visit_unless_masked(plan: Plan, spans: Any, inputs: Any, masks: Any, visit: Any) -> None:
    """Calls `visit(this tile's inputs, its masked scores, its dropout multiplier)`."""
    wanted, _, j = _place(plan, pl.program_id(0), pl.program_id(2), pl.program_id(3), spans)

    @pl.when(wanted)
    def _visit() -> None:
        bands = (
            halves and jnp.concatenate([half[...] for half in halves], axis)
            for halves, axis in zip(inputs[3:], (1, 0, 0), strict=True)
        )
        x = Inputs(*(ref[...] for ref in inputs[:3]), *bands)
        s = plan.scale * _match(x.q, x.k, x.keys)
        if x.bias is not None:
            s += _skew(jnp.broadcast_to(x.bias, (plan.tile, 2 * plan.tile)))
        key = j * plan.tile + lax.broadcasted_iota(jnp.int32, s.shape, 1)
        visible = (masks.first[...] <= key) & (key <= masks.last[...]) & (masks.keys[...] != 0)
        keep = 1.0 if masks.seeds is None else multiplier(masks.seeds[...], key, plan.dropout_rate)
        visit(x, jnp.where(visible, s, -jnp.inf), keep)


def _match(x: Array, y: Array, band: Array | None) -> Tile:
    """x_i . (y_j + band[offset])"""
    return _dot(x, y, (1, 1)) if band is None else _dot(x, y, (1, 1)) + _skew(_dot(x, band, (1, 1)))


def _mix(w: Tile, y: Array, band: Array | None) -> Array:
    """sum_j w_ij (y_j + band[offset])"""
    w = w.astype(y.dtype)
    return _dot(w, y) if band is None else _dot(w, y) + _dot(_unskew(w), band)


def _skew(x: Float[Array, "n 2n"]) -> Tile:
    return pltpu.roll(x, 0, 1, stride=1, stride_axis=0)[:, len(x) :]


def _unskew(x: Tile) -> Float[Array, "n 2n"]:
    """A TPU rolls only so that each row goes further right than the one above, and reverses rows only by a
    product. So the rows are reversed, rolled, and reversed again."""
    row, column = (lax.broadcasted_iota(jnp.int32, x.shape, axis) for axis in (0, 1))
    reverse = jnp.where(row + column == len(x) - 1, 1.0, 0.0).astype(x.dtype)
    wide = jnp.concatenate([_dot(reverse, x), jnp.zeros(x.shape, jnp.float32)], axis=1)
    return _dot(reverse, pltpu.roll(wide, 1, 1, stride=1, stride_axis=0).astype(x.dtype)).astype(x.dtype)


def _dot(a: Array, b: Array, axes: tuple[int, int] = (1, 0)) -> Array:
    contraction = ((axes[:1], axes[1:]), ((), ()))
    return lax.dot_general(a, b, contraction, precision(a.dtype), preferred_element_type=jnp.float32)


def _place(plan: Plan, lane: Any, line: Any, count: Any, spans: Any) -> tuple[Any, Any, Any]:
    """Whether a program has a tile to visit after `count` others, and which. If it has none, it names its
    last one again, because only a block that is named twice running is not fetched."""
    start, stop = (spans[2 * (lane * plan.lines + line) + end] for end in (0, 1))
    i, j = plan.locate(line, jnp.minimum(start + count, stop - 1))
    return start + count < stop, jnp.clip(i, 0, plan.rows - 1), jnp.clip(j, 0, plan.columns - 1)


def _launch(
    interpret: Any, plan: Plan, spans: Array, inputs: Inputs, masks: Masks, upstream: Upstream | None, shapes: list[Any]
) -> list[Any]:
    n, width = plan.tile, plan.head_dim

    def block(shape: tuple[int | None, ...], index: Any) -> Any:
        def index_map(b: Any, h: Any, line: Any, count: Any, spans: Any) -> Any:
            _, i, j = _place(plan, b, line, count, spans)
            return index(b, h, i, j, jnp.clip(j - i - plan.first_diagonal, 0, plan.diagonals - 1))

        return pl.BlockSpec(shape, index_map)

    by_query, per_query = (block((None, None, n, w), lambda b, h, i, j, d: (b, h, i, 0)) for w in (width, 1))
    by_key = block((None, None, n, width), lambda b, h, i, j, d: (b, h, j, 0))
    bias = tuple(block((None, 1, n), lambda b, h, i, j, d, half=half: (h, 0, d + half)) for half in (0, 1))
    table = tuple(block((None, n, width), lambda b, h, i, j, d, half=half: (h, d + half, 0)) for half in (0, 1))
    bound = block((None, n, 1), lambda b, h, i, j, d: (b, i, 0))
    key_mask = block((None, 1, n), lambda b, h, i, j, d: (b, 0, j))
    specs = [(by_query, by_key, by_key, bias, table, table), (bound, bound, key_mask, per_query)]
    specs += [(by_query, per_query, per_query)]

    def of_those_present(arrays: Any, specs: tuple[Any, ...]) -> Any:
        return arrays and arrays._make(None if x is None else spec for x, spec in zip(arrays, specs, strict=True))

    def own_block(shape: Any) -> Any:
        return pl.BlockSpec((None, None, None, *shape.shape[3:]), lambda b, h, line, *_: (b, h, line, 0, 0))

    # A band is two blocks of its table, so each table is passed twice.
    operands: Any = (Inputs(*inputs[:3], *jax.tree.map(lambda x: (x, x), inputs[3:])), masks, upstream)
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(
            *inputs.q.shape[:2],
            plan.lines,
            plan.rows if plan.along == "diagonals" else min(plan.steps, plan.diagonals),
        ),
        in_specs=list(map(of_those_present, operands, specs)),
        out_specs=[jax.tree.map(own_block, shapes)],
        scratch_shapes=[] if upstream else [pltpu.VMEM((n, 1), jnp.float32)],
    )
    return pl.pallas_call(
        functools.partial(_backward if upstream else _forward, plan),
        [shapes],
        grid_spec=grid,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "parallel", "arbitrary")),
        interpret=interpret,
        name=f"attention_{'backward' if upstream else 'forward'}_along_{plan.along}",
    )(spans, *operands)[0]
