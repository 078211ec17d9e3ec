"""The model's matrix products."""

import dataclasses

import flax.linen as nn
import jax
from jaxtyping import Array, Float

from relpos_jax.arrays import dot
from relpos_jax.attention.sharding import platform

_BLOCKS = 4
_LEAST_WEIGHTS_TO_SHARE = 1 << 17  # One core reads fewer in the time that it takes to wake another.


@dataclasses.dataclass(frozen=True)
class Role:
    """How training treats a parameter.

    Attributes:
        decays: Whether weight decay applies to it.
        tensor_axis: The axis that holds the heads or the feed-forward width, which tensor parallelism splits.
    """

    decays: bool = False
    tensor_axis: int | None = None


SPLIT_OUTPUT = Role(decays=True, tensor_axis=1)
SPLIT_INPUT = Role(decays=True, tensor_axis=0)


class Linear(nn.Module):
    """`nn.Dense`, with its parameters, in the dtype of its input."""

    features: int
    kernel_role: Role
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Float[Array, "B T in"]) -> Float[Array, "B T out"]:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (x.shape[-1], self.features))
        y = _for_one_token(x, kernel) if _is_one_token_on_a_cpu(x) else matmul(x, kernel)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,))
        return y.astype(x.dtype)


def match_rows(x: Float[Array, "B T in"], rows: Float[Array, "out in"]) -> Float[Array, "B T out"]:
    """`matmul` with the transpose. For one token, XLA would write that out in every step of a decoder."""
    if _is_one_token_on_a_cpu(x):
        return dot("oi,i->o", rows.astype(x.dtype), x[0, 0])[None, None]
    return matmul(x, rows.T)


def _is_one_token_on_a_cpu(x: Array) -> bool:
    on_one_device = jax.sharding.get_abstract_mesh().size <= 1
    return x.shape[:2] == (1, 1) and x.shape[2] % _BLOCKS == 0 and platform() == "cpu" and on_one_device


def _for_one_token(x: Float[Array, "1 1 in"], w: Float[Array, "in out"]) -> Float[Array, "1 1 out"]:
    """XLA gives a vector's product to one core, which cannot read the weights as fast as several. It shares a batch."""
    w = w.astype(x.dtype)
    if w.size < _LEAST_WEIGHTS_TO_SHARE:
        return dot("i,io->o", x[0, 0], w)[None, None]
    x, w = x.reshape(_BLOCKS, -1), w.reshape(_BLOCKS, -1, w.shape[1])
    return dot("ni,nio->no", x, w).sum(0)[None, None]


@jax.custom_vjp
def matmul(x: Float[Array, "B T in"], w: Float[Array, "in out"]) -> Float[Array, "B T out"]:
    """x @ w with w rounded to the dtype of x. The result, and the gradient of w, are float32."""
    return dot("bti,io->bto", x, w.astype(x.dtype))


def _backward(saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    # Autodiff would write the gradient of w as (g^T x)^T. On a CPU that transposes g in a slow loop,
    # in which XLA also computes again all that led to g. It cost a seventh of a training step.
    x, w = saved
    g = g.astype(x.dtype)
    return dot("bto,io->bti", g, w.astype(x.dtype)).astype(x.dtype), dot("bti,bto->io", x, g).astype(w.dtype)


matmul.defvjp(lambda x, w: (matmul(x, w), (x, w)), _backward)
