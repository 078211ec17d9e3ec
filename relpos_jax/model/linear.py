"""The model's matrix products."""

import dataclasses

import flax.linen as nn
import jax
from jaxtyping import Array, Float

from relpos_jax.arrays import dot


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
        y = matmul(x, self.param("kernel", nn.initializers.lecun_normal(), (x.shape[-1], self.features)))
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,))
        return y.astype(x.dtype)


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
