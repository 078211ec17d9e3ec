"""Pairs a scheme with its parameters.

A scheme is never a live submodule. Flax would tie the weights of two layers that were handed one
instance, and untie them under `nn.remat`. Its owner declares the parameters by name instead, and
calls the scheme as a pure function of them, so sharing is exactly what `Scheme.shared` says.
"""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Int

from relpos_jax.arrays import Activations, Keys, Params, Queries, at_least_float32, check_array
from relpos_jax.attention.key_bias import KeyBias
from relpos_jax.attention.masks import Mask, make_mask
from relpos_jax.attention.operands import FarPairs
from relpos_jax.attention.rewrite import Features, Rewrite, Strip
from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.errors import RelposError, unknown
from relpos_jax.schemes.base import Scheme
from relpos_jax.schemes.composing import EVERY, SHARED_BY_PARTS, checking_the_hooks_of_parts, run_hook
from relpos_jax.schemes.context import Context, Facts


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BoundScheme:
    """A scheme, one layer's parameters for it, and what is known of the call so far. Its results are checked."""

    params: Params
    scheme: Scheme = dataclasses.field(metadata={"static": True})
    context: Context = dataclasses.field(metadata={"static": True})
    facts: Facts = dataclasses.field(default_factory=Facts)

    def given(self, **facts: Any) -> Self:
        return dataclasses.replace(self, facts=dataclasses.replace(self.facts, **facts))

    def at_lengths(self, query_length: int, key_length: int) -> Self:
        context = dataclasses.replace(self.context, query_length=query_length, key_length=key_length)
        return dataclasses.replace(self, context=context)

    def terms(self) -> OffsetTerms:
        terms = self._call("terms")
        if not isinstance(terms, OffsetTerms):
            raise RelposError(f"{self._name}.terms must return OffsetTerms, not {type(terms).__name__}.")
        terms.check(f"{self._name}.terms", self.context.num_heads, self.context.head_dim)
        return terms.clamped(self.scheme.clamp_len)

    def transform(self, q: Queries, k: Keys) -> tuple[Queries, Keys]:
        new_q, new_k = self._call("transform", q, k)
        return self._like(q, new_q, "transform's q"), self._like(k, new_k, "transform's k")

    def transform_far(self, q: Queries, k: Keys) -> FarPairs | None:
        far = self._call("transform_far", q, k)
        if far is None:
            return None
        if not (isinstance(far, FarPairs) and isinstance(far.distance, int) and far.distance >= 1):
            raise RelposError(f"{self._name}.transform_far must return FarPairs, whose distance is an int from 1 up.")
        q, k = self._like(q, far.q, "transform_far's q"), self._like(k, far.k, "transform_far's k")
        return FarPairs(q, k, far.distance)

    @property
    def rotates_each_token(self) -> bool:
        """Whether `rotate_from` can stand in for `transform`. A class must define both, or inherit both."""
        author = next(cls for cls in type(self.scheme).__mro__ if "transform" in vars(cls))
        return "_rotate_from" in vars(author) and not any(
            map(self.scheme.overrides, ("transform_far", "rewrite_scores"))
        )

    def rotate_from(self, x: Keys, position: Int[Array, ""] | int) -> Keys:
        """Queries or keys with any number of heads, of which the first stands at `position`."""
        return self._like(x, self._call("_rotate_from", x, position), "_rotate_from")

    def embed(self, x: Activations) -> Activations:
        return self._like(x, self._call("embed", x), "embed's result")

    def read_inputs(self, x: Activations) -> Features | None:
        if not self.scheme.overrides("read_inputs"):
            return None
        features = self._call("read_inputs", at_least_float32(x))
        _check_features(self.scheme, features, *x.shape[:2])
        return features.astype(jnp.float32)

    def bias_keys(self, batch: int) -> KeyBias | None:
        bias = self._call("bias_keys") if self.scheme.overrides("bias_keys") else None
        if bias is None:
            return None
        if not isinstance(bias, KeyBias):
            raise RelposError(f"{self._name}.bias_keys must return a KeyBias, not {type(bias).__name__}.")
        axes = {"batch": batch, "keys": self.context.key_length, "heads": self.context.num_heads}
        check_array(f"{self._name}.bias_keys", bias.key, "floating-point", **axes)
        return KeyBias._make(map(at_least_float32, bias)).for_the_last(self.context.query_length)

    def rewrite(self) -> Rewrite | None:
        if not self.scheme.overrides("rewrite_scores"):
            return None
        function = jax.tree_util.Partial(BoundScheme._rewrite_scores, self.given(mask=None, features=None))
        return Rewrite(function, None, self.facts.features)

    def _rewrite_scores(self, strip: Strip, mask: Mask, _: None, features: Features | None) -> Array:
        scores = self.given(mask=mask, features=features)._call("rewrite_scores", strip)
        axes = dict(zip(("batch", "heads", "queries", "keys"), strip.scores.shape, strict=True))
        check_array(f"{self._name}.rewrite_scores", scores, "floating-point", **axes)
        return scores.astype(strip.scores.dtype)

    @property
    def _name(self) -> str:
        return type(self.scheme).__name__

    def _call(self, hook: str, *inputs: object) -> Any:
        context = self.context if hook == "terms" else dataclasses.replace(self.context, _facts=self.facts)
        return self.scheme.apply({"params": self.params}, *inputs, context, method=run_hook, hook=hook)

    def _like(self, old: Array, new: Array, what: str) -> Array:
        axes = dict(zip(("batch", "length", "width", "head_dim"), old.shape, strict=False))
        check_array(f"{self._name}.{what}", new, "floating-point", **axes)
        return new.astype(old.dtype)


def _check_features(scheme: Scheme, features: object, batch: int, length: int) -> None:
    name = f"{type(scheme).__name__}.read_inputs"
    check_array(name, features, "floating-point", batch=batch, length=length, features=None)


class _Trial(NamedTuple):
    """What a scheme made when each hook ran on one token. `once` has the names that it asks a model to have once."""

    params: Params
    once: dict[str, tuple[()]]
    features: Features | None


def parameter_names(scheme: Scheme, context: Context) -> tuple[list[str], list[str]]:
    """The names of the parameters that a model has once, and of those that it has in each layer."""
    trial = _shapes(scheme, _shortest(context))
    names = sorted(trial.params)
    for name in scheme.shared:
        if name not in (*names, EVERY):
            raise unknown(f"shared parameter of {type(scheme).__name__}", name, names)
    once = [name for name in names if {name, EVERY} & {*scheme.shared} or name in trial.once]
    return once, [name for name in names if name not in once]


def feature_width(scheme: Scheme, context: Context) -> int:
    features = _shapes(scheme, _shortest(context)).features
    return 0 if features is None else features.shape[-1]


def declare(owner: nn.Module, scheme: Scheme, context: Context, names: Iterable[str]) -> Params:
    """Declares these parameters of `scheme` as parameters of `owner`, and returns them."""

    def initial(key: Array, name: str) -> Any:
        return _try(scheme, _shortest(context), key).params[name]

    return {name: owner.param(name, functools.partial(initial, name=name)) for name in names}


def _shortest(context: Context) -> Context:
    return dataclasses.replace(context, query_length=1, key_length=1, window=None)


def forget_shapes() -> None:
    """Call it after an edit to a scheme's code."""
    _shapes.cache_clear()


@functools.lru_cache(maxsize=256)
def _shapes(scheme: Scheme, context: Context) -> _Trial:
    return jax.eval_shape(lambda: _try(scheme, context, jax.random.key(0)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _try(scheme: Scheme, context: Context, key: Array) -> _Trial:
    x, head = jnp.zeros((1, 1, context.d_model)), jnp.zeros((1, 1, context.num_heads, context.head_dim))
    mask = make_mask(1, 1, 1, causal=context.causal)
    strip = Strip(jnp.zeros((1, context.num_heads, 1, 1)), head, head, jnp.zeros((1, 1), jnp.int32), mask.dense())
    params: dict[tuple[str, ...], Array] = {}
    once: list[str] = []

    def run(hook: str, facts: Facts | None, *inputs: object) -> Any:
        given = dataclasses.replace(context, _facts=facts)
        result, made = scheme.init_with_output(key, *inputs, given, method=run_hook, hook=hook)
        params.update(flatten_dict(made.get("params", {})) | params)  # The first to declare a name gives its value.
        once.extend(made.get("params" if hook == "embed" else SHARED_BY_PARTS, ()))
        return result

    with checking_the_hooks_of_parts():
        run("terms", None)
        features = run("read_inputs", Facts(), x)
        if scheme.overrides("read_inputs"):
            _check_features(scheme, features, 1, 1)
        run("transform", Facts(mask, features), head, head)
        run("transform_far", Facts(mask, features), head, head)
        run("bias_keys", Facts(mask, features))
        run("rewrite_scores", Facts(mask, features), strip)
        run("embed", Facts(mask), x)
    return _Trial(unflatten_dict(params), dict.fromkeys(once, ()), features)
