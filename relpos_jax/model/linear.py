"""Computes the model's matrix products."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from relpos_jax.arrays import dot
from relpos_jax.attention.dispatch import OwnBackend, has_cpu_kernel
from relpos_jax.attention.sharding import CONTEXT_AXIS, platform
from relpos_jax.model.context_axis import by_token


@dataclasses.dataclass(frozen=True)
class Role:
    """A role says how training treats a parameter.

    Attributes:
        is_matrix: Whether it is a layer's weight matrix. Weight decay and Muon apply only to those.
        tensor_axis: The axis that holds the heads or the feed-forward width, which tensor parallelism splits.
    """

    is_matrix: bool = False
    tensor_axis: int | None = None


SPLIT_OUTPUT = Role(is_matrix=True, tensor_axis=1)
SPLIT_INPUT = Role(is_matrix=True, tensor_axis=0)

# A decoder may pass this collection beside "params". It has the kernels again, with a row for each output.
TRANSPOSED = "transposed"


class Linear(nn.Module):
    """This is `nn.Dense` in the dtype of its input. On a CPU it uses C++ only if attention's `backend` may."""

    features: int
    kernel_role: Role
    use_bias: bool
    backend: str | OwnBackend
    std: float | None = None

    @nn.compact
    def __call__(self, x: Float[Array, "B T in"]) -> Float[Array, "B T out"]:
        draw = nn.initializers.lecun_normal() if self.std is None else nn.initializers.normal(self.std)
        kernel = self.param("kernel", draw, (x.shape[-1], self.features))
        if x.shape[1] == 1 and platform() == "gpu":
            # XLA joins products that share an input, and would copy their weights side by side for every token.
            x, _ = jax.lax.optimization_barrier((x, kernel))
        if self.has_variable(TRANSPOSED, "kernel"):
            y = match_rows(x, self.get_variable(TRANSPOSED, "kernel")).astype(x.dtype)
        else:
            y = by_token(matmul(by_token(x), kernel, self.backend in ("auto", "cpu")))
        return add_bias(y, self.param("bias", nn.initializers.zeros, (self.features,))) if self.use_bias else y


@jax.custom_vjp
def add_bias(y: Float[Array, "B T out"], bias: Float[Array, " out"]) -> Float[Array, "B T out"]:
    """Adds in the dtype of y, as cuBLAS can within its product. The bias's gradient is still summed in its own."""
    return y + bias.astype(y.dtype)


add_bias.defvjp(lambda y, bias: (add_bias(y, bias), bias), lambda bias, g: (g, g.sum((0, 1), bias.dtype)))


def match_rows(x: Float[Array, "B T in"], rows: Float[Array, "out in"]) -> Float[Array, "B T out"]:
    """Returns x @ rows.T in float32.

    On a CPU, XLA lays out a copy of a product's right operand, which for a decoder's few tokens takes longer than the
    product. So there the weights go on the left, and the barriers keep them there.
    """
    if x.shape[1] > 1 or not is_on_one_cpu():
        return matmul(x, rows.T, False, False)
    columns = x[0, 0] if len(x) == 1 else jax.lax.optimization_barrier(x[:, 0].T)
    by_output = jax.lax.optimization_barrier(dot("oi,i...->o...", rows.astype(x.dtype), columns))
    return by_output.T.reshape(len(x), 1, -1)


def is_on_one_cpu() -> bool:
    return platform() == "cpu" and jax.sharding.get_abstract_mesh().size <= 1


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def matmul(
    x: Float[Array, "B T in"], w: Float[Array, "in out"], may_use_cpp: bool = False, rounded: bool = True
) -> Float[Array, "B T out"]:
    """Returns x @ w. w is rounded to the dtype of x, and so is the result if `rounded`. The gradient of w is not."""

    def in_xla(x: Array, w: Array) -> Array:
        return dot("bti,io->bto", x, w.astype(x.dtype), rounded=rounded)

    suits_cpp = x.shape[:2] == (1, 1) and len(w) % 4 == 0 and x.dtype != jnp.float64 and is_on_one_cpu()
    if may_use_cpp and suits_cpp and has_cpu_kernel():
        from relpos_jax.attention.cpu import product

        # A trace on a CPU may yet be lowered for another platform.
        return jax.lax.platform_dependent(x, w, cpu=lambda x, w: product.multiply(x, w).astype(x.dtype), default=in_xla)
    return in_xla(x, w)


def _backward(may_use_cpp: bool, rounded: bool, saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    x, w = saved
    g = g.astype(x.dtype)
    if may_use_cpp and _is_split_by_rows_on_a_cpu(x) and has_cpu_kernel():
        from relpos_jax.attention.cpu import product

        d_w = jax.lax.platform_dependent(x, g, cpu=product.weight_gradient, default=_weight_gradient)
    else:
        d_w = _weight_gradient(x, g)
    return dot("bto,io->bti", g, w.astype(x.dtype), rounded=True), d_w.astype(w.dtype)


matmul.defvjp(lambda x, w, *options: (matmul(x, w, *options), (x, w)), _backward)


def _weight_gradient(x: Float[Array, "B T in"], g: Float[Array, "B T out"]) -> Float[Array, "in out"]:
    # Autodiff would write it as (g^T x)^T. On a CPU that transposes g in a slow loop, in which XLA also computes again
    # all that led to g. Where w is the transposed embedding, only the barrier keeps XLA from going back to that form.
    d_w = dot("bti,bto->io", x, g)
    return jax.lax.optimization_barrier(d_w) if platform() == "cpu" else d_w


def _is_split_by_rows_on_a_cpu(x: Float[Array, "B T in"]) -> bool:
    """Returns whether `x` is on CPUs, and is whole or split only by its rows and tokens. float64 is left to XLA."""
    mesh = jax.sharding.get_abstract_mesh()
    rows, tokens = mesh.shape.get("data", 0), mesh.shape.get(CONTEXT_AXIS, 1)
    by_rows = mesh.are_all_axes_auto and mesh.size == rows * tokens and len(x) % rows == x.shape[1] % tokens == 0
    is_whole = mesh.empty and jax.typeof(x).sharding.mesh.size <= 1
    return platform() == "cpu" and x.dtype != jnp.float64 and (by_rows or is_whole)
