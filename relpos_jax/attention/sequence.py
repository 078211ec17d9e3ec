"""Attends to a sequence that is split over devices. Each starts and ends with one block of consecutive tokens.

First the devices trade their blocks for heads, as in DeepSpeed-Ulysses (Jacobs et al. 2023). With enough heads, each
then has some heads of the whole sequence, and makes an ordinary call.

Otherwise r devices share each head. One of them has every rth token, which is a stripe, so that under a causal mask
all have the same work (Brandon et al. 2023). The keys then go round a ring. Each hop moves them on by one token:

    stripe          0          1          2
    queries       0 3 6      1 4 7      2 5 8
    keys, hop 0   0 3 6      1 4 7      2 5 8
    keys, hop 1   . 2 5      0 3 6      1 4 7
    keys, hop 2   . 1 4      . 2 5      0 3 6

Where key j of a stripe meets query i, their true offset is r (j - i) - hop, on every device. So a hop is an ordinary
call too, with every rth row of the tables, and any backend takes it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from relpos_jax.arrays import Queries, at_least_float32, ceil_div
from relpos_jax.attention.masks import query_positions
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.parts import EMPTY, Part, merge, or_one
from relpos_jax.attention.terms import OffsetTerms

Attend = Callable[[Operands], Queries]
AttendPart = Callable[[Operands], Part]


class Grid(NamedTuple):
    """The devices along these axes of the mesh form `stripes` rows, each of which shares out the heads."""

    axes: tuple[str, ...]
    stripes: int
    head_shares: int

    @classmethod
    def of(cls, axes: tuple[str, ...], devices: int, heads: int) -> Self:
        head_shares = math.gcd(devices, heads)
        return cls(axes, devices // head_shares, head_shares)

    @property
    def devices(self) -> int:
        return self.stripes * self.head_shares

    def own_stripe(self) -> Array:
        return lax.axis_index(self.axes) // self.head_shares

    def to_stripes(self, block: Array) -> Array:
        """Trades a block of tokens, [B, L, H, ...], for this device's heads of its stripe. H may be 1, or absent."""
        if block.ndim == 2:
            return self.to_stripes(block[:, :, None])[:, :, 0]
        if block.shape[2] == 1:
            block = block.repeat(self.head_shares, axis=2)
        batch, length, heads, *rest = block.shape
        by_device = block.reshape(batch, length // self.stripes, self.devices, heads // self.head_shares, *rest)
        return lax.all_to_all(by_device, self.axes, split_axis=2, concat_axis=1, tiled=True)[:, :, 0]

    def to_blocks(self, stripe: Queries) -> Queries:
        by_device = lax.all_to_all(stripe[:, :, None], self.axes, split_axis=1, concat_axis=2, tiled=True)
        batch, _, heads, width = stripe.shape
        return by_device.reshape(batch, -1, heads * self.head_shares, width)

    def passed_on(self, stripe: Array) -> Array:
        """Takes one hop. The last stripe's tokens are one place behind the next of the first stripe."""
        pairs = [(i, (i + self.head_shares) % self.devices) for i in range(self.devices)]
        received = lax.ppermute(stripe, self.axes, pairs)
        return jnp.where(self.own_stripe() == 0, jnp.roll(received, 1, axis=1), received)


def padded(x: Operands, grid: Grid) -> tuple[Operands, slice]:
    """Adds hidden keys, idle queries and rows of the tables, until each divides. Returns the real queries too."""
    unit = grid.devices * grid.stripes
    # A ring pushes the last keys off the end, which only a query that looks ahead would miss.
    after = grid.stripes if grid.stripes > 1 and x.mask.offsets[-1] > 0 else 0
    queries, keys = (-(length + after) % unit for length in (x.query_length, x.key_length))
    real, terms = slice(queries, queries + x.query_length), x.terms

    def pad(before: int, each: Array) -> Array:
        return jnp.pad(each, [(0, 0), (before, after)] + [(0, 0)] * (each.ndim - 2))

    if queries or keys or after:
        x = x.cut(functools.partial(pad, queries), functools.partial(pad, keys))
        is_real = pad(queries, jnp.ones((1, real.stop - real.start), bool))
        first, last = x.mask.first + keys, jnp.where(is_real, x.mask.last + keys, -1)
        mask = dataclasses.replace(x.mask, first=first, last=last, is_self_attention=False)
        x = dataclasses.replace(x, mask=mask, dropout=x.dropout and x.dropout.from_key(jnp.int32(-keys)))
    if terms.offsets:  # Every stripe of a table must end with the row that serves past that end.
        highest = grid.stripes * _in_stripes(terms.offsets, grid)[-1]
        rows = ceil_div(highest - terms.first_offset + grid.stripes, unit) * unit
        terms = terms.over(range(highest + 1 - rows, highest + 1))
    return dataclasses.replace(x, terms=terms), real


def attend(grid: Grid, table: range, whole: Attend, part: AttendPart | None, x: Operands) -> Queries:
    """Takes this device's block of operands that were `padded`, and returns its block of the output.

    Args:
        table: The offsets that had a row before they were padded.
        whole, part: A backend, and its form that returns a `Part`, which a ring needs.
    """
    by_offset_alone, x = x.mask.by_offset_alone, x.cut(grid.to_stripes, grid.to_stripes)
    if grid.stripes == 1:
        mask, terms = dataclasses.replace(x.mask, by_offset_alone=by_offset_alone), _own_heads(grid, x.terms, 0)
        return grid.to_blocks(whole(dataclasses.replace(x, mask=mask, terms=terms.within(table))))
    assert part is not None
    parts = []
    for each in x.passes():  # Only a hop knows its tokens' true places, so it is left to apply a pass's offsets.
        ring = _Ring(grid, each.mask.offsets, table, part)
        parts.append(_round_the_ring(ring, dataclasses.replace(each, mask=x.mask, terms=x.terms, elsewhere=None)))
    return grid.to_blocks(merge(*parts, x.elsewhere).out.astype(x.v.dtype))


def _in_stripes(offsets: range, grid: Grid) -> range:
    """Returns the differences of two places in stripes that cover these offsets at every hop."""
    return range(offsets[0] // grid.stripes, ceil_div(offsets[-1] + grid.stripes - 1, grid.stripes) + 1)


def _own_heads(grid: Grid, blocks: OffsetTerms, hop: Array | int) -> OffsetTerms:
    """Takes this device's block of each table's rows, and fetches its heads of all the rows that this hop needs."""

    def fetch(block: Array) -> Array:
        by_hop = block.reshape(len(block), -1, grid.stripes, *block.shape[2:])
        needed = lax.dynamic_index_in_dim(by_hop, grid.stripes - 1 - hop, axis=2, keepdims=False)
        return grid.to_stripes(needed.repeat(grid.stripes, axis=1).swapaxes(0, 1)[None])[0].swapaxes(0, 1)

    return dataclasses.replace(blocks.map(fetch), first_offset=ceil_div(blocks.first_offset, grid.stripes))


class _Ring(NamedTuple):
    grid: Grid
    visible: range
    table: range
    attend_part: AttendPart

    def attend(self, x: Operands, hop: Array) -> Part:
        """Attends to the keys that have come here in so many hops. The mask and dropout go by their true numbers."""
        grid, mask = self.grid, x.mask
        stripes, first_key = grid.stripes, grid.own_stripe() - hop
        place = grid.own_stripe() + stripes * query_positions(x.query_length, x.key_length)
        first, last = jnp.maximum(mask.first, place + self.visible[0]), jnp.minimum(mask.last, place + self.visible[-1])
        mask = dataclasses.replace(
            mask,
            first=ceil_div(first - first_key, stripes),
            last=(last - first_key) // stripes,
            offsets=range(ceil_div(self.visible[0], stripes), ceil_div(self.visible[-1], stripes) + 1),
            is_self_attention=False,
        )
        terms = _own_heads(grid, x.terms, hop).within(_in_stripes(self.table, grid)) if self.table else x.terms
        dropout = x.dropout and x.dropout.from_key(first_key).every(stripes)
        return self.attend_part(dataclasses.replace(x, mask=mask, terms=terms, dropout=dropout).prepared())

    def go_round(self, take_a_hop: Callable[[PyTree, Array], PyTree], start: PyTree) -> PyTree:
        """On a CPU, XLA may begin other collectives during a loop's. Each blocks a thread, and they can deadlock."""
        device = jax.sharding.get_abstract_mesh().abstract_device
        is_on_a_cpu = (device.platform if device else jax.default_backend()) == "cpu"
        return lax.scan(take_a_hop, start, jnp.arange(self.grid.stripes), unroll=is_on_a_cpu)[0]

    def passed_on(self, x: Operands) -> Operands:
        return x.cut(lambda by_query: by_query, self.grid.passed_on)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _round_the_ring(ring: _Ring, x: Operands) -> Part:
    def take_a_hop(so_far: tuple[Operands, Part], hop: Array) -> tuple[tuple[Operands, Part], None]:
        x, part = so_far
        return (ring.passed_on(x), merge(part, ring.attend(x, hop))), None

    out = jnp.zeros_like(at_least_float32(x.q[..., : x.value_dim]))
    nothing_yet = Part(out, out[..., 0] + EMPTY, out[..., 0])
    return ring.go_round(take_a_hop, (x, nothing_yet))[1]


def _backward(ring: _Ring, saved: tuple[Operands, Part], cotangent: Part) -> tuple[Operands]:
    """Goes round again and repeats each hop, so that no device keeps another's keys. Their gradients go with them."""
    x, (out, peak, total) = saved

    def as_it_counts(x: Operands, hop: Array) -> Array:
        """To first order, this is what a hop adds to the loss."""
        part = ring.attend(x, hop)
        gain = (cotangent.out * (part.out - out)).sum(-1) / or_one(total) + cotangent.total
        return (part.total * jnp.exp(part.peak - peak) * gain).sum()

    def take_a_hop(so_far: tuple[Operands, Operands], hop: Array) -> tuple[tuple[Operands, Operands], None]:
        x, sums = so_far
        gradient = jax.grad(as_it_counts, allow_int=True)(x, hop)
        sums = _on_floats(jnp.add, sums, gradient)
        return (ring.passed_on(x), ring.passed_on(sums)), None

    zeros = _on_floats(lambda each: jnp.zeros_like(at_least_float32(each)), x)
    _, sums = ring.go_round(take_a_hop, (x, zeros))
    at_home = sums.cut(lambda by_query: by_query, lambda by_key: jnp.roll(by_key, -1, axis=1))
    return (_on_floats(lambda like, each: each.astype(like.dtype), x, at_home, otherwise=lambda _: None),)


_round_the_ring.defvjp(lambda ring, x: (part := _round_the_ring(ring, x), (x, part)), _backward)


def _on_floats(function: Callable[..., Array], *trees: PyTree, otherwise: Callable = lambda each: each) -> PyTree:
    """Maps over the arrays that have gradients. The masks and seeds are those of the first tree."""
    return jax.tree.map(
        lambda *each: function(*each) if jnp.issubdtype(each[0].dtype, jnp.floating) else otherwise(each[0]), *trees
    )
