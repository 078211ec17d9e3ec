"""Finds a backend by its name, and calls it."""

import functools
import importlib
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp

from relpos_jax.arrays import Keys, Queries
from relpos_jax.attention.dropout import Dropout
from relpos_jax.attention.masks import Mask
from relpos_jax.attention.sharding import on_each_device
from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.errors import RelposError

BackendName = Literal["auto", "reference", "blockwise", "cpu", "tpu", "gpu"]
Backend = Callable[[Queries, Keys, Keys, OffsetTerms, Mask, Dropout | None, float], Queries]


def check_platform(name: str, platform: str) -> None:
    """Refuses a kernel that is about to be run, not just compiled, on devices of another kind."""
    if name in ("cpu", "tpu", "gpu") and name != platform:
        raise RelposError(f"model.backend is {name!r}, but JAX's devices are of the kind {platform!r}. Try 'auto'.")


def load(name: str) -> Backend:
    """The backend in the file of that name. A kernel's library is imported only here, on first use."""
    return importlib.import_module(f"relpos_jax.attention.{name}").attend


# As one jitted function, attention is traced and lowered once for all the layers of a model.
@functools.partial(jax.jit, static_argnames=("scale", "backend"))
def attend(
    q: Queries,
    k: Keys,
    v: Keys,
    terms: OffsetTerms,
    mask: Mask,
    dropout: Dropout | None,
    *,
    scale: float,
    backend: str | Backend,
) -> Queries:
    """The formula, by the backend of that name, or by a function with a backend's signature."""
    function: Callable[..., Queries] = load(backend) if isinstance(backend, str) else backend
    # A zero weight does not hide a NaN, and padding may hold anything.
    k, v = (jnp.where(mask.keys[:, :, None, None], x, 0) for x in (k, v))
    with jax.named_scope("attention"):
        return on_each_device(lambda *inputs: function(*inputs, scale), q, k, v, prepare(terms, mask, q), mask, dropout)


def prepare(terms: OffsetTerms, mask: Mask, q: Queries) -> OffsetTerms:
    """The terms as backends expect them: only visible rows, a float32 bias, and tables in `q`'s dtype."""
    wide = jnp.promote_types(q.dtype, jnp.float32)
    return terms.within(mask.offsets).map(lambda table: table.astype(wide if table.ndim == 2 else q.dtype))
