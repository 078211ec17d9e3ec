"""The model's last product, and the language-modelling loss, which never holds all the logits."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from relpos_jax.arrays import Activations, Logits, Tokens, ceil_div, dot, pad_length
from relpos_jax.attention.sharding import platform
from relpos_jax.model.context_axis import by_token, context_size
from relpos_jax.model.cross_entropy import ByToken, cross_entropy
from relpos_jax.model.linear import match_rows

# On each device, at a time: 32 MiB. An accelerator needs larger products, since each reads all the weights.
MOST_LOGITS = 1 << 23
_TIMES_AS_MANY = {"tpu": 4, "gpu": 16}

# In training each product also adds to the weights' gradient.
_TIMES_AS_MANY_IN_TRAINING = 4


class TokenLosses(NamedTuple):
    """Each target's cross-entropy in nats, and whether it was the model's first choice."""

    nats: ByToken
    correct: Bool[Array, "B T"]


class Readout(NamedTuple):
    """The last activations, and the weights that turn them into logits. With no weights, they are the logits."""

    x: Activations
    unembedding: Float[Array, "V E"] | None
    bias: Float[Array, "V"] | None

    def logits(self) -> Logits:
        logits = self.x if self.unembedding is None else by_token(match_rows(by_token(self.x), self.unembedding))
        return logits if self.bias is None else logits + self.bias

    @jax.named_scope("loss")
    def losses(self, targets: Tokens) -> TokenLosses:
        """Scores a few tokens at a time. A backward pass makes their logits again."""
        size = self._length_of_a_piece(MOST_LOGITS)
        if size >= targets.shape[1]:
            return _losses(self.logits(), targets)

        @jax.checkpoint
        def losses_of_a_piece(piece: tuple[Activations, Tokens]) -> TokenLosses:
            x, targets = piece
            return _losses(self._replace(x=x).logits(), targets)

        return _join(jax.lax.map(losses_of_a_piece, _cut((self.x, targets), size)), targets.shape[1])

    @jax.named_scope("loss")
    def weighted_loss(self, targets: Tokens, weights: ByToken) -> Float[Array, ""]:
        """Returns the sum of each target's cross-entropy times its weight. The weights get no gradient.

        As the weights are known, each piece's gradient is made with its loss, and no logit is made twice.
        """
        if self.unembedding is None:
            return _weighted_sum(self.logits(), targets, jax.lax.stop_gradient(weights))
        return _weighted_loss(self, targets, weights)

    def _length_of_a_piece(self, most_logits: int) -> int:
        """The number of pieces is rounded up to a power of two, which divides the usual lengths."""
        batch, length, _ = self.x.shape
        if self.unembedding is None:
            return length
        most = most_logits * _TIMES_AS_MANY.get(platform(), 1) * max(jax.sharding.get_abstract_mesh().size, 1)
        pieces = 1 << (ceil_div(batch * length * len(self.unembedding), most) - 1).bit_length()
        return ceil_div(length, pieces * context_size()) * context_size()


@jax.custom_vjp
def _weighted_loss(readout: Readout, targets: Tokens, weights: ByToken) -> Float[Array, ""]:
    return _weighted_loss_and_gradient(readout, targets, weights)[0]


def _weighted_loss_and_gradient(readout: Readout, targets: Tokens, weights: ByToken) -> tuple[Array, Readout]:
    x, unembedding, bias = readout
    assert unembedding is not None
    rounded_unembedding = unembedding.astype(x.dtype)

    # Each device adds up the gradient of its own tokens, so that the devices exchange it once and not for each piece.
    mesh = jax.sharding.get_abstract_mesh()
    shares = math.gcd(len(x), mesh.shape["data"]) if "data" in mesh.auto_axes else 1

    blocks = context_size()

    def by_share(x: Array) -> Array:
        by_block = x.reshape(shares, len(x) // shares, blocks, -1, x.shape[-1]).swapaxes(1, 2)
        return jax.lax.collapse(by_block, 2, 4)

    def add_piece(sums: PyTree, piece: tuple[Activations, Tokens, ByToken]) -> tuple[PyTree, Activations]:
        x, targets, weights = piece
        logits = Readout(x, rounded_unembedding, bias).logits()
        loss, d_logits = jax.value_and_grad(_weighted_sum)(logits, targets, weights)
        d_bias = None if bias is None else d_logits.sum((0, 1))
        d_logits = d_logits.astype(x.dtype)
        d_unembedding = dot("mnvt,mnte->mnve", _transposed(by_share(d_logits)), by_share(x))
        d_x = dot("btv,ve->bte", d_logits, rounded_unembedding, rounded=True)
        return jax.tree.map(jnp.add, sums, (loss, d_unembedding, d_bias)), d_x

    zeros = functools.partial(jnp.zeros, dtype=jnp.promote_types(x.dtype, jnp.float32))
    nothing_yet = zeros(()), zeros((shares, blocks, *unembedding.shape)), None if bias is None else zeros(bias.shape)
    pieces = _cut((x, targets, weights), readout._length_of_a_piece(MOST_LOGITS * _TIMES_AS_MANY_IN_TRAINING))
    (loss, d_unembedding, d_bias), d_x = jax.lax.scan(add_piece, nothing_yet, pieces)
    gradient = Readout(_join(d_x, x.shape[1]), d_unembedding.sum((0, 1)), d_bias)
    return loss, jax.tree.map(lambda d, each: d.astype(each.dtype), gradient, readout)


def _transposed(x: Array) -> Array:
    """On a CPU, XLA has a faster product for a transpose that is written out."""
    return jax.lax.optimization_barrier(x.mT) if platform() == "cpu" else x.mT


def _scaled_gradient(gradient: Readout, g: Array) -> tuple[Readout, None, None]:
    return jax.tree.map(lambda d: (g * d).astype(d.dtype), gradient), None, None


_weighted_loss.defvjp(_weighted_loss_and_gradient, _scaled_gradient)


def _cut(arrays: PyTree, size: int) -> PyTree:
    """Cuts arrays of [B, T, ...] along T, into [pieces, B, size, ...], with zeros after the last token.

    Where the sequence is split, each piece has as many tokens of each device's block.
    """

    def cut(x: Array) -> Array:
        count = ceil_div(x.shape[1], size)
        blocks = by_token(pad_length(x, count * size)).reshape(len(x), context_size(), count, -1, *x.shape[2:])
        return jax.lax.collapse(jnp.moveaxis(blocks, 2, 0), 2, 4)

    return jax.tree.map(cut, arrays)


def _join(pieces: PyTree, length: int) -> PyTree:
    def join(x: Array) -> Array:
        blocks = x.reshape(*x.shape[:2], context_size(), -1, *x.shape[3:])
        return by_token(jax.lax.collapse(jnp.moveaxis(blocks, 0, 2), 1, 4))[:, :length]

    return jax.tree.map(join, pieces)


def _weighted_sum(logits: Logits, targets: Tokens, weights: ByToken) -> Float[Array, ""]:
    return jnp.where(weights == 0, 0, weights * cross_entropy(logits, targets)).sum()


def _losses(logits: Logits, targets: Tokens) -> TokenLosses:
    return TokenLosses(cross_entropy(logits, targets), _first_choice(logits) == targets)


def _first_choice(logits: Logits) -> Tokens:
    """Finds the `argmax`, which XLA does not vectorize on a CPU. There it took a tenth of scoring with SmolLM2."""
    size = logits.shape[-1]
    return jnp.where(logits == logits.max(-1, keepdims=True), jnp.arange(size), size).min(-1)
