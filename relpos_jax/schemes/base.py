"""The interface that every scheme implements, and the registry of their names."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

import flax.linen as nn
import numpy as np

from relpos_jax import options
from relpos_jax.arrays import Activations, Keys, Queries
from relpos_jax.attention.masks import visible_offsets
from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.errors import RelposError, unknown
from relpos_jax.options import Natural


@dataclasses.dataclass(frozen=True, kw_only=True)
class Context:
    """What a scheme knows about a call. Everything in it is static.

    The keys are at positions 0 to `key_length` - 1, and the queries are the last `query_length` of them.
    """

    query_length: int
    key_length: int
    num_heads: int
    head_dim: int
    d_model: int
    scale: float
    causal: bool
    window: int | None

    @property
    def offsets(self) -> np.ndarray:
        """Every key position - query position that can be visible, in rising order."""
        offsets = visible_offsets(self.query_length, self.key_length, self.causal, self.window)
        return np.arange(offsets.start, offsets.stop)

    @property
    def first_offset(self) -> int:
        return int(self.offsets[0])


class Scheme(nn.Module, kw_only=True):
    """A position scheme. Subclass it, override what you need, and name it with `register_scheme`.

    A method that has parameters is decorated with `nn.compact`. Two methods that declare the same
    name get the same parameter. No parameter's shape may depend on a length.

    Attributes:
        clamp_len: Distances beyond this get the offset terms of this distance. It has no parameters,
            so it can be set after training.
        shared: Names of the parameters that all layers of a `Transformer` share. Each layer has its
            own copy of the others.
    """

    kind: ClassVar[str]

    clamp_len: Natural | None = None
    shared: tuple[str, ...] = ()

    def terms(self, context: Context) -> OffsetTerms:
        """Tables indexed by offset. They cannot depend on activations, so a scan builds them once."""
        return OffsetTerms()

    def transform(self, q: Queries, k: Keys, context: Context) -> tuple[Queries, Keys]:
        """The queries and keys to attend with. Remembered keys arrive here untransformed each time."""
        return q, k

    def embed(self, x: Activations, context: Context) -> Activations:
        """The token embeddings with absolute positions added. A relative scheme leaves this alone."""
        return x

    @nn.nowrap
    def longest_segment(self, trained: int) -> int | None:
        """The longest segment that means anything after training on segments of `trained`, if there is one."""
        return None

    def __post_init__(self) -> None:
        options.check_fields(self)
        if self.clamp_len is not None and not self.overrides("terms"):
            raise RelposError(f"clamp_len clamps offset terms, and {type(self).__name__} has none.")
        super().__post_init__()

    @classmethod
    def overrides(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(Scheme, method)

    @classmethod
    def is_relative(cls) -> bool:
        return not cls.overrides("embed")

    @staticmethod
    def from_plain(value: Any, path: str) -> "Scheme":
        """The scheme that a config describes: by its kind, or by a table of `kind` and options."""
        values = {"kind": value} if isinstance(value, str) else value
        if not isinstance(values, Mapping) or "kind" not in values:
            raise RelposError(f"{path} must be a scheme, the name of one, or a table with a kind, not {value!r}.")
        rest = {key: each for key, each in values.items() if key != "kind"}
        kind = options.convert(values["kind"], str, f"{path}.kind")
        if kind not in _REGISTRY:
            hint = "For a scheme of your own, import its module first, or name that in the setting `imports`."
            raise RelposError(f"{unknown('scheme', kind, _REGISTRY)} {hint}")
        return options.build(_REGISTRY[kind], rest, path, f"{kind} option").clone(name=None)

    @nn.nowrap
    def to_plain(self) -> dict[str, Any]:
        if "kind" not in vars(type(self)):
            raise RelposError(f"Name {type(self).__name__} with @register_scheme, so that its config can be saved.")
        return {"kind": self.kind} | {k: options.to_plain(getattr(self, k)) for k in options.schema(type(self))}


S = TypeVar("S", bound=Scheme)
_REGISTRY: dict[str, type[Scheme]] = {}


def register_scheme(kind: str) -> Callable[[type[S]], type[S]]:
    """A class decorator that makes a scheme known to `make_scheme` and to configs as `kind`."""
    kind = options.convert(kind, str, "The kind in @register_scheme(kind)")

    def register(cls: type[S]) -> type[S]:
        if not (isinstance(cls, type) and issubclass(cls, Scheme)):
            raise RelposError(f"Scheme {kind!r} must be a subclass of Scheme, not {cls!r}.")
        # The same class may register again, as it does when a notebook cell is rerun.
        taken = _REGISTRY.get(kind, cls)
        if (taken.__module__, taken.__qualname__) != (cls.__module__, cls.__qualname__):
            raise RelposError(f"The kind {kind!r} already names {taken.__module__}.{taken.__qualname__}.")
        cls.kind = kind
        _REGISTRY[kind] = cls
        return cls

    return register


def is_built_in(scheme: Scheme) -> bool:
    return type(scheme).__module__.startswith("relpos_jax.")


def make_scheme(kind: str, **scheme_options: Any) -> Scheme:
    """The registered scheme `kind` with these options.

    >>> make_scheme("t5", num_buckets=32, max_distance=128).num_buckets
    32
    """
    return Scheme.from_plain({"kind": kind, **scheme_options}, "")
