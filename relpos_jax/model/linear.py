"""The model's matrix products."""

import dataclasses

import flax.linen as nn
import jax
from jaxtyping import Array, Float

from relpos_jax.arrays import dot
from relpos_jax.attention.cpu import product
from relpos_jax.attention.dispatch import OwnBackend, has_cpu_kernel
from relpos_jax.attention.kernels import results_in_force
from relpos_jax.attention.sharding import platform


@dataclasses.dataclass(frozen=True)
class Role:
    """How training treats a parameter.

    Attributes:
        is_matrix: Whether it is a layer's weight matrix. Weight decay and Muon apply only to those.
        tensor_axis: The axis that holds the heads or the feed-forward width, which tensor parallelism splits.
    """

    is_matrix: bool = False
    tensor_axis: int | None = None


SPLIT_OUTPUT = Role(is_matrix=True, tensor_axis=1)
SPLIT_INPUT = Role(is_matrix=True, tensor_axis=0)


class Linear(nn.Module):
    """`nn.Dense`, with its parameters, in the dtype of its input. It uses C++ only if attention's `backend` may."""

    features: int
    kernel_role: Role
    use_bias: bool
    backend: str | OwnBackend
    std: float | None = None

    @nn.compact
    def __call__(self, x: Float[Array, "B T in"]) -> Float[Array, "B T out"]:
        draw = nn.initializers.lecun_normal() if self.std is None else nn.initializers.normal(self.std)
        kernel = self.param("kernel", draw, (x.shape[-1], self.features))
        suits_cpp = self.backend in ("auto", "cpu") and _is_one_token_on_a_cpu(x) and product.takes(x)
        y = _matmul_in_cpp(x, kernel) if suits_cpp and has_cpu_kernel(results_in_force()) else matmul(x, kernel)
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
    return x.shape[:2] == (1, 1) and platform() == "cpu" and on_one_device


@jax.custom_vjp
def matmul(x: Float[Array, "B T in"], w: Float[Array, "in out"]) -> Float[Array, "B T out"]:
    """x @ w with w rounded to the dtype of x. The result, and the gradient of w, are float32."""
    return dot("bti,io->bto", x, w.astype(x.dtype))


@jax.custom_vjp
def _matmul_in_cpp(x: Float[Array, "1 1 in"], w: Float[Array, "in out"]) -> Float[Array, "1 1 out"]:
    """Unless this trace is lowered for another platform."""
    return jax.lax.platform_dependent(x, w, cpu=product.multiply, default=matmul)


def _backward(saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    # Autodiff would write the gradient of w as (g^T x)^T. On a CPU that transposes g in a slow loop,
    # in which XLA also computes again all that led to g. It cost a seventh of a training step.
    x, w = saved
    g = g.astype(x.dtype)
    d_w = dot("bti,bto->io", x, g)
    if platform() == "cpu":  # Where w is the transposed embedding, XLA would go back to that form.
        d_w = jax.lax.optimization_barrier(d_w)
    return dot("bto,io->bti", g, w.astype(x.dtype)).astype(x.dtype), d_w.astype(w.dtype)


matmul.defvjp(lambda x, w: (matmul(x, w), (x, w)), _backward)
_matmul_in_cpp.defvjp(lambda x, w: (_matmul_in_cpp(x, w), (x, w)), _backward)
