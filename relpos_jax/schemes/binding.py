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
from jaxtyping import Array

from relpos_jax.arrays import Activations, Keys, Params, Queries, at_least_float32, check_array
from relpos_jax.attention.key_bias import KeyBias
from relpos_jax.attention.masks import Mask, make_mask
from relpos_jax.attention.operands import FarPairs, Positions
from relpos_jax.attention.rewrite import Features, Rewrite, Strip
from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.errors import RelposError, unknown
from relpos_jax.schemes.base import Scheme
from relpos_jax.schemes.composing import EVERY, SHARED_BY_PARTS, checking_the_hooks_of_parts, run_hook
from relpos_jax.schemes.context import ByKey, Context, Facts


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BoundScheme:
    """A scheme, one layer's parameters for it, and what is known of the call so far. Its results are checked.

    Attributes:
        terms: They are built once, and serve every call at the same lengths.
    """

    params: Params
    scheme: Scheme = dataclasses.field(metadata={"static": True})
    context: Context = dataclasses.field(metadata={"static": True})
    terms: OffsetTerms = dataclasses.field(default_factory=OffsetTerms)
    facts: Facts = dataclasses.field(default_factory=Facts)

    @classmethod
    def of(cls, params: Params, scheme: Scheme, context: Context) -> Self:
        bound = cls(params, scheme, context)
        terms = bound._call("terms")
        if not isinstance(terms, OffsetTerms):
            raise RelposError(f"{bound.name}.terms must return OffsetTerms, not {type(terms).__name__}.")
        terms.check(f"{bound.name}.terms", context.num_heads, None, None)  # The transform may yet widen the heads.
        return dataclasses.replace(bound, terms=terms.clamped(scheme.clamp_len))

    def given(self, **facts: Any) -> Self:
        return dataclasses.replace(self, facts=dataclasses.replace(self.facts, **facts))

    def with_features(self, features: Features | None) -> Self:
        return self.given(by_key=self.facts.by_key._replace(features=features))

    def for_the_last(self, keys: int) -> Self:
        return self.given(by_key=jax.tree.map(lambda x: x[:, -keys:], self.facts.by_key))

    def at_lengths(self, query_length: int, key_length: int) -> Self:
        context = dataclasses.replace(self.context, query_length=query_length, key_length=key_length)
        return dataclasses.replace(self, context=context)

    @property
    def given_positions(self) -> Positions | None:
        keys = self.facts.by_key.positions if self.facts.has_given_positions else None
        return None if keys is None else Positions(keys[:, -self.context.query_length :], keys)

    def transform(self, q: Queries, k: Keys) -> tuple[Queries, Keys]:
        """The two may come back wider than they were."""
        new_q, new_k = self._call("transform", q, k)
        width = max(jnp.shape(new_q)[-1:] + q.shape[-1:])
        return self._like(q, new_q, "transform's q", width), self._like(k, new_k, "transform's k", width)

    def rotate_from(self, position: Any, q: Queries, k: Keys) -> tuple[Queries, Keys, Self]:
        """Rotates the newest tokens of a stream, of which the first stands at `position`, once and for all."""
        by_key = ByKey(positions=position + jnp.arange(q.shape[1], dtype=jnp.int32)[None])
        return *self.given(by_key=by_key, has_given_positions=True).transform(q, k), self.given(is_rotated=True)

    def transform_far(self, q: Queries, k: Keys) -> FarPairs | None:
        far = self._call("transform_far", q, k)
        if far is None:
            return None
        if not (isinstance(far, FarPairs) and isinstance(far.distance, int) and far.distance >= 1):
            raise RelposError(f"{self.name}.transform_far must return FarPairs, whose distance is an int from 1 up.")
        q, k = self._like(q, far.q, "transform_far's q"), self._like(k, far.k, "transform_far's k")
        return FarPairs(q, k, far.distance)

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
            raise RelposError(f"{self.name}.bias_keys must return a KeyBias, not {type(bias).__name__}.")
        axes = {"batch": batch, "keys": self.context.key_length, "heads": self.context.num_heads}
        check_array(f"{self.name}.bias_keys", bias.key, "floating-point", **axes)
        return KeyBias._make(map(at_least_float32, bias)).for_the_last(self.context.query_length)

    def rewrite(self) -> Rewrite | None:
        if not self.scheme.overrides("rewrite_scores"):
            return None
        by_key, alone = (
            self.facts.by_key,
            dataclasses.replace(self, terms=OffsetTerms()).given(mask=None, by_key=ByKey()),
        )
        of_queries = jax.tree.map(lambda x: x[:, -self.context.query_length :], by_key.positions)
        return Rewrite(jax.tree_util.Partial(BoundScheme._rewrite_scores, alone), of_queries, by_key)

    def _rewrite_scores(self, strip: Strip, mask: Mask, query_positions: Array | None, by_key: ByKey) -> Array:
        scores = self.given(mask=mask, query_positions=query_positions, by_key=by_key)._call("rewrite_scores", strip)
        axes = dict(zip(("batch", "heads", "queries", "keys"), strip.scores.shape, strict=True))
        check_array(f"{self.name}.rewrite_scores", scores, "floating-point", **axes)
        return scores.astype(strip.scores.dtype)

    @property
    def name(self) -> str:
        return type(self.scheme).__name__

    def _call(self, hook: str, *inputs: object) -> Any:
        context = self.context if hook == "terms" else dataclasses.replace(self.context, _facts=self.facts)
        return self.scheme.apply({"params": self.params}, *inputs, context, method=run_hook, hook=hook)

    def _like(self, old: Array, new: Array, what: str, width: int | None = None) -> Array:
        shape = (*old.shape[:-1], width or old.shape[-1])
        axes = dict(zip(("batch", "length", "width", "head_dim"), shape, strict=False))
        check_array(f"{self.name}.{what}", new, "floating-point", **axes)
        return new.astype(old.dtype)


def _check_features(scheme: Scheme, features: object, batch: int, length: int) -> None:
    name = f"{type(scheme).__name__}.read_inputs"
    check_array(name, features, "floating-point", batch=batch, length=length, features=None)


class Survey(NamedTuple):
    """What a scheme has and needs.

    Attributes:
        shared, own: The names of the parameters that a model has once, and of those that it has in each layer.
        feature_width: That of `read_inputs`, or 0.
        reads: The properties of its `Context` that it reads, of those that a model works out only on demand.
    """

    shared: list[str]
    own: list[str]
    feature_width: int
    reads: frozenset[str]


class _Trial(NamedTuple):
    """What a scheme made when each hook ran on one token. The two sets of names are dicts, to pass through `jit`."""

    params: Params
    features: Features | None
    shared_by_parts: dict[str, tuple[()]]
    reads: dict[str, tuple[()]]


def survey(scheme: Scheme, context: Context) -> Survey:
    return _survey(scheme, _shortest(context))


@functools.lru_cache(maxsize=256)
def _survey(scheme: Scheme, context: Context) -> Survey:
    trial = jax.eval_shape(lambda: _try(scheme, context, jax.random.key(0)))
    names = sorted(trial.params)
    for name in scheme.shared:
        if name not in (*names, EVERY):
            raise unknown(f"shared parameter of {type(scheme).__name__}", name, names)
    shared = [name for name in names if {name, EVERY} & {*scheme.shared} or name in trial.shared_by_parts]
    width = 0 if trial.features is None else trial.features.shape[-1]
    return Survey(shared, [name for name in names if name not in shared], width, frozenset(trial.reads))


def declare(owner: nn.Module, scheme: Scheme, context: Context, names: Iterable[str]) -> Params:
    """Declares these parameters of `scheme` as parameters of `owner`, and returns them."""

    def initial(key: Array, name: str) -> Any:
        return _try(scheme, _shortest(context), key).params[name]

    return {name: owner.param(name, functools.partial(initial, name=name)) for name in names}


def _shortest(context: Context) -> Context:
    return dataclasses.replace(context, query_length=1, key_length=1, window=None, max_offset=None)


def forget_shapes() -> None:
    """Drops what is known of every scheme, as an edit to the code requires."""
    _survey.cache_clear()


@functools.partial(jax.jit, static_argnums=(0, 1))
def _try(scheme: Scheme, context: Context, key: Array) -> _Trial:
    x, head = jnp.zeros((1, 1, context.d_model)), jnp.zeros((1, 1, context.num_heads, context.head_dim))
    mask, zero = make_mask(1, 1, 1, causal=context.causal), jnp.zeros((1, 1), jnp.int32)
    params: dict[tuple[str, ...], Array] = {}
    shared: list[str] = []
    reads: set[str] = set()

    def run(hook: str, facts: Facts | None, *inputs: object) -> Any:
        if not scheme.overrides(hook):
            return inputs[:2] if hook == "transform" else None
        given = dataclasses.replace(context, _facts=facts, _reads=reads)
        result, made = scheme.init_with_output(key, *inputs, given, method=run_hook, hook=hook)
        params.update(flatten_dict(made.get("params", {})) | params)  # The first to declare a name gives its value.
        shared.extend(made.get("params" if hook == "embed" else SHARED_BY_PARTS, ()))
        return result

    with checking_the_hooks_of_parts():
        run("terms", None)
        features = run("read_inputs", Facts(by_key=ByKey(None, zero, zero)), x)
        if scheme.overrides("read_inputs"):
            _check_features(scheme, features, 1, 1)
        facts = Facts(mask, ByKey(features, zero, zero))
        q, k = run("transform", facts, head, head)
        run("transform", dataclasses.replace(facts, has_given_positions=True), head, head)
        run("transform_far", facts, q, k)
        run("bias_keys", facts)
        run("rewrite_scores", facts, Strip(jnp.zeros((1, context.num_heads, 1, 1)), q, k, zero, mask.dense()))
        run("embed", Facts(mask, ByKey(None, zero, zero)), x)
    return _Trial(unflatten_dict(params), features, dict.fromkeys(shared, ()), dict.fromkeys(reads, ()))
