"""Pairs a scheme with its parameters.

A scheme is never a live submodule. Flax would tie the weights of two layers that were handed one
instance, and untie them under `nn.remat`. Its owner declares the parameters by name instead, and
calls the scheme as a pure function of them, so sharing is exactly what `Scheme.shared` says.
"""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from relpos_jax.arrays import Activations, Keys, Params, Queries, check_array
from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.errors import RelposError, unknown
from relpos_jax.schemes.base import Context, Scheme


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BoundScheme:
    """A scheme, one layer's parameters for it, and the call's context. Its results are checked."""

    params: Params
    scheme: Scheme = dataclasses.field(metadata={"static": True})
    context: Context = dataclasses.field(metadata={"static": True})

    def terms(self) -> OffsetTerms:
        name, clamp = type(self.scheme).__name__, self.scheme.clamp_len
        terms = self._call("terms")
        if not isinstance(terms, OffsetTerms):
            raise RelposError(f"{name}.terms must return OffsetTerms, not {type(terms).__name__}.")
        terms.check(f"{name}.terms", self.context.num_heads, self.context.head_dim)
        return terms if clamp is None else terms.within(range(-clamp, clamp + 1))

    def transform(self, q: Queries, k: Keys) -> tuple[Queries, Keys]:
        new_q, new_k = self._call("transform", q, k)
        return self._like(q, new_q, "transform's q"), self._like(k, new_k, "transform's k")

    def embed(self, x: Activations) -> Activations:
        return self._like(x, self._call("embed", x), "embed's result")

    def _call(self, method: str, *inputs: Array) -> Any:
        return self.scheme.apply({"params": self.params}, *inputs, self.context, method=method)

    def _like(self, old: Array, new: Array, what: str) -> Array:
        axes = dict(zip(("batch", "length", "width", "head_dim"), old.shape, strict=False))
        check_array(f"{type(self.scheme).__name__}.{what}", new, "floating-point", **axes)
        return new.astype(old.dtype)


def parameter_names(scheme: Scheme, context: Context) -> tuple[list[str], list[str]]:
    """The names of the parameters that a model has once, and of those that it has in each layer."""
    by_method = _names_by_method(scheme, _shortest(context))
    names = sorted({name for each in by_method.values() for name in each})
    for name in scheme.shared:
        if name not in names:
            raise unknown(f"shared parameter of {type(scheme).__name__}", name, names)
    once = [name for name in names if name in scheme.shared or name in by_method["embed"]]
    return once, [name for name in names if name not in once]


def declare(owner: nn.Module, scheme: Scheme, context: Context, names: Iterable[str]) -> Params:
    """Declares these parameters of `scheme` as parameters of `owner`, and returns them."""

    def initial(key: Array, name: str) -> Any:
        return next(each[name] for each in _initialize(scheme, _shortest(context), key).values() if name in each)

    return {name: owner.param(name, functools.partial(initial, name=name)) for name in names}


def _shortest(context: Context) -> Context:
    return dataclasses.replace(context, query_length=1, key_length=1, window=None)


@functools.lru_cache(maxsize=256)
def _names_by_method(scheme: Scheme, context: Context) -> dict[str, list[str]]:
    shapes = jax.eval_shape(lambda: _initialize(scheme, context, jax.random.key(0)))
    return {method: list(params) for method, params in shapes.items()}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _initialize(scheme: Scheme, context: Context, key: Array) -> dict[str, Params]:
    head = jnp.zeros((1, 1, context.num_heads, context.head_dim))
    inputs = {"terms": (), "transform": (head, head), "embed": (jnp.zeros((1, 1, context.d_model)),)}
    return {method: scheme.init(key, *x, context, method=method).get("params", {}) for method, x in inputs.items()}
