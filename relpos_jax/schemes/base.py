"""The interface that every scheme implements."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self, TypeVar

import flax.errors
import flax.linen as nn
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from relpos_jax import options
from relpos_jax.arrays import Activations, Keys, Queries
from relpos_jax.attention import dispatch
from relpos_jax.attention.dispatch import OwnBackend
from relpos_jax.attention.key_bias import KeyBias
from relpos_jax.attention.operands import FarPairs
from relpos_jax.attention.rewrite import Strip
from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.errors import RelposError
from relpos_jax.options import Natural
from relpos_jax.schemes import composing, registry
from relpos_jax.schemes.context import Context
from relpos_jax.schemes.scaling import Scaling


class Scheme(nn.Module, kw_only=True):
    """A position scheme. Subclass it, override the hooks that you need, and name it with `register_scheme`.

    A hook that has parameters is decorated with `nn.compact`. Two that declare the same name get the same
    parameter. No parameter's shape may depend on a length. A hook may call those of other schemes.

    Attributes:
        clamp_len: Distances beyond this get the offset terms of this distance. It has no parameters,
            so it can be set after training.
        shared: Names of the parameters that all layers of a `Transformer` share, or "*" for all.
            Each layer has its own copy of the others.
        needs_causal_mask: A class sets this if it has no meaning for later keys.
        allows_memory: A class clears this if one call's positions have nothing to do with another's.
        stands_in_for: A kind whose options and weights this class takes over, even after training.
    """

    kind: ClassVar[str]
    needs_causal_mask: ClassVar[bool] = False
    allows_memory: ClassVar[bool] = True
    stands_in_for: ClassVar[str | None] = None

    clamp_len: Natural | None = None
    shared: tuple[str, ...] = ()

    def terms(self, context: Context) -> OffsetTerms:
        """Returns tables indexed by offset. They cannot depend on activations, so a scan builds them once."""
        return OffsetTerms()

    def transform(self, q: Queries, k: Keys, context: Context) -> tuple[Queries, Keys]:
        """Returns the queries and keys to attend with, which may be wider. Remembered keys arrive untransformed."""
        return q, k

    def transform_far(self, q: Queries, k: Keys, context: Context) -> FarPairs | None:
        """Makes, from what `transform` gave, the queries and keys for pairs that are some distance or more apart."""
        return None

    def embed(self, x: Activations, context: Context) -> Activations:
        """Adds absolute positions to the token embeddings. A relative scheme leaves this alone."""
        return x

    def read_inputs(self, x: Activations, context: Context) -> Float[Array, "B T F"] | None:
        """Makes features of each token by itself from the layer's input. They are remembered as `context.features`."""
        return None

    def bias_keys(self, context: Context) -> KeyBias | None:
        """Returns a bias for each row, key and head."""
        return None

    def rewrite_scores(self, strip: Strip, context: Context) -> Float[Array, "B H t s"]:
        """Returns new scores for a strip of queries with whole rows. No kernel can, so this hook costs the most."""
        return strip.scores

    @nn.nowrap
    def longest_segment(self, trained: int) -> int | None:
        """Returns the longest segment that means anything after training on segments of `trained`, if there is one."""
        return None

    @nn.nowrap
    def trained_positions(self, length: int) -> int:
        """Returns how many absolute positions training reaches, on texts of up to `length` tokens."""
        return length

    @nn.nowrap
    def most_queries(self, dtype: DTypeLike) -> int | None:
        """Returns the most queries that `transform` can take, if it has a limit. A longer causal call is split."""
        return None

    @classmethod
    def training_defaults(cls, embedding_size: float) -> dict[str, object]:
        """Returns options that give the scheme a fair trial. A run has them unless its settings say otherwise."""
        return {}

    @nn.nowrap
    def resized(self, name: str, trained: Self, old: Array, drawn: Array) -> Array | None:
        """Fits the weight `name` of a scheme that was trained with other options to these. `drawn` is a new one.

        None says that nothing of the old one applies.
        """
        return old if old.shape == drawn.shape else None

    @nn.nowrap
    def restarts_in_each_document(self) -> bool:
        """Returns whether a token's position is its place in its document, however a segment packs them."""
        return False

    @nn.nowrap
    def rope_scaling(self) -> Scaling | None:
        return None

    def __init_subclass__(cls, **flax_options: Any) -> None:
        super().__init_subclass__(**flax_options)
        cls.__init__ = _noting_what_is_given(cls.__init__)  # type: ignore[method-assign]
        composing.make_usable_as_a_part(cls)

    def __post_init__(self) -> None:
        options.check_fields(self)
        if self.clamp_len is not None and not self.overrides("terms"):
            raise RelposError(f"clamp_len clamps offset terms, and {type(self).__name__} has none.")
        try:
            super().__post_init__()
        except flax.errors.AssignSubModuleError:  # It was made in a plain method, where it is only a value.
            object.__setattr__(self, "parent", None)

    @classmethod
    def overrides(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(Scheme, method)

    @classmethod
    def is_relative(cls) -> bool:
        return not cls.overrides("embed")

    @classmethod
    def is_rotary(cls) -> bool:
        """Returns whether each key can be rotated just once. A subclass with a `transform` of its own cannot."""
        author = next(each for each in cls.__mro__ if "transform" in vars(each))
        return "_is_rotary" in vars(author) and not any(map(cls.overrides, ("transform_far", "rewrite_scores")))

    @classmethod
    def check_mask(cls, causal: bool) -> None:
        if (cls.needs_causal_mask or cls.overrides("transform_far")) and not causal:
            raise RelposError(f"{title(cls)} is defined only for earlier keys, so it needs causal=True.")

    @classmethod
    def check_backend(cls, backend: str | OwnBackend) -> None:
        rewrites, has_more = cls.overrides("rewrite_scores"), any(map(cls.overrides, ("bias_keys", "transform_far")))
        dispatch.check_takes(backend, title(cls), rewrites=rewrites, has_more_than_terms=has_more)

    @staticmethod
    def from_plain(value: Any, path: str) -> "Scheme":
        """Makes the scheme that a config describes: by its kind, or by a table of `kind` and options."""
        values = {"kind": value} if isinstance(value, str) else value
        if not isinstance(values, Mapping) or "kind" not in values:
            raise RelposError(f"{path} must be a scheme, the name of one, or a table with a kind, not {value!r}.")
        cls, rest = registry.find(values, path)
        return options.build(cls, rest, path, f"{values['kind']} option").clone(name=None)

    @nn.nowrap
    def to_plain(self) -> dict[str, Any]:
        cls = type(self)
        if "kind" not in vars(cls):
            raise RelposError(f"Name {cls.__name__} with @register_scheme, so that its config can be saved.")
        own = {name: options.to_plain(getattr(self, name)) for name in options.schema(cls)}
        return {"kind": self.kind, "built_in": registry.is_built_in(cls), **own}

    @nn.nowrap
    def as_given(self) -> dict[str, Any]:
        """Returns the table that says what its constructor was told: its kind, and only the options passed."""
        plain, given = self.to_plain(), vars(self)["_given"]
        passed = {name: given[name] or plain[name] for name in plain if name in given}
        return {"kind": self.kind, "built_in": plain["built_in"], **passed}

    @nn.nowrap
    def clone(
        self, *, parent: Any = None, _deep_clone: Any = False, _reset_names: bool = False, **updates: Any
    ) -> Self:
        copy = super().clone(parent=parent, _deep_clone=_deep_clone, _reset_names=_reset_names, **updates)
        vars(copy)["_given"] = vars(self).get("_given", {}) | _noted(updates)
        return copy


composing.make_usable_as_a_part(Scheme)


def _noting_what_is_given(init: Callable[..., None]) -> Callable[..., None]:
    """Laid over a trained model, `RoPE()` keeps that model's base, and `RoPE(base=10000)` does not."""
    names = list(inspect.signature(init).parameters)[1:]

    @functools.wraps(init)
    def noting(self: Scheme, *positional: Any, **named: Any) -> None:
        init(self, *positional, **named)
        vars(self)["_given"] = _noted(dict(zip(names, positional, strict=False)) | named)

    return noting


def _noted(given: Mapping[str, object]) -> dict[str, object]:
    """Returns the names, each with its value if that is a table, which may also leave options out."""
    return {name: options.to_plain(value) if isinstance(value, Mapping) else None for name, value in given.items()}


S = TypeVar("S", bound=Scheme)


def register_scheme(kind: str) -> Callable[[type[S]], type[S]]:
    """Returns a class decorator that makes a scheme known to `make_scheme` and to configs as `kind`."""
    kind = options.convert(kind, str, "The kind in @register_scheme(kind)")

    def register(cls: type[S]) -> type[S]:
        if not (isinstance(cls, type) and issubclass(cls, Scheme)):
            raise RelposError(f"Scheme {kind!r} must be a subclass of Scheme, not {cls!r}.")
        registry.add(kind, cls)
        cls.kind = kind
        return cls

    return register


def title(cls: type[Scheme]) -> str:
    """Names the class in a message, with its kind if it has one."""
    return f"{cls.__name__} ({cls.kind!r})" if "kind" in vars(cls) else cls.__name__


def make_scheme(kind: str, **scheme_options: Any) -> Scheme:
    """Makes the registered scheme `kind` with these options.

    >>> make_scheme("t5", num_buckets=32, max_distance=128).num_buckets
    32
    """
    return Scheme.from_plain({"kind": kind, **scheme_options}, "")
