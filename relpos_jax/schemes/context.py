"""What a scheme knows about a call."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from relpos_jax.attention.masks import Mask, visible_offsets
from relpos_jax.attention.rewrite import Features
from relpos_jax.errors import RelposError


class ByKey(NamedTuple):
    """What is known of each key's token. A model works out only what its schemes read."""

    features: Features | None = None
    tokens: Int[Array, "B S"] | None = None
    positions: Int[Array, "B S *axes"] | None = None
    text_lengths: Int[Array, "B S"] | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Facts:
    """The arrays behind the traced properties of a `Context`.

    Attributes:
        query_positions: None stands for those of the last keys.
        is_rotated: Whether `q` and `k` have been through the scheme's `transform` already.
    """

    mask: Mask | None = None
    by_key: ByKey = dataclasses.field(default_factory=ByKey)
    query_positions: Int[Array, "B T *axes"] | None = None
    key: Array | None = None
    deterministic: bool = dataclasses.field(default=True, metadata={"static": True})
    has_given_positions: bool = dataclasses.field(default=False, metadata={"static": True})
    is_rotated: bool = dataclasses.field(default=False, metadata={"static": True})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Context:
    """What a hook knows. The fields and `offsets` are static, and the properties with a batch axis are traced.

    The queries are the last `query_length` of the keys. In `rewrite_scores` the traced properties are those of the
    strip, and in `embed` and `read_inputs` they are those of the tokens that the hook is given.

    Attributes:
        value_dim: The head size of the values, if that is not `head_dim`.
        embedding_size: The root mean square of an untrained token embedding, as `embed` gets it.
        max_offset: Where positions are given, no two of them are further apart.
    """

    query_length: int
    key_length: int
    num_heads: int
    head_dim: int
    d_model: int
    scale: float
    causal: bool
    window: int | None
    value_dim: int | None = None
    embedding_size: float = 1.0
    max_offset: int | None = None
    _facts: Facts | None = dataclasses.field(default=None, compare=False, repr=False)
    _reads: set[str] = dataclasses.field(default_factory=set, compare=False, repr=False)

    @property
    def offsets(self) -> np.ndarray:
        """Returns every key position - query position that can be visible, in rising order."""
        if self.max_offset is not None:
            return np.arange(-self.max_offset, self.max_offset + 1)
        offsets = visible_offsets(self.query_length, self.key_length, self.causal, self.window)
        return np.arange(offsets.start, offsets.stop)

    @property
    def first_offset(self) -> int:
        return int(self.offsets[0])

    @property
    def positions(self) -> Int[Array, "B S *axes"]:
        """Returns each key's position: the one that was given, its place in its document in a model, or its index."""
        return self._of_each_key("positions")

    @property
    def query_positions(self) -> Int[Array, "B T *axes"]:
        positions = self.positions[:, -self.query_length :]
        return positions if self._facts is None or self._facts.query_positions is None else self._facts.query_positions

    @property
    def has_given_positions(self) -> bool:
        """Without them, the distance between two tokens of a document is that between their indices."""
        return self._facts is not None and self._facts.has_given_positions

    @property
    def tokens(self) -> Int[Array, "B S"]:
        return self._of_each_key("tokens")

    @property
    def features(self) -> Features:
        """Returns what the scheme's `read_inputs` made of each key's token, in float32."""
        if self._facts is None or self._facts.by_key.features is None:
            raise RelposError(
                "context.features needs read_inputs, and is known only in the transforms, bias_keys and rewrite_scores."
            )
        return self._facts.by_key.features

    @property
    def most_keys(self) -> int | Int[Array, "B S"]:
        """Returns the most keys that a query sees: in each key's own document, if one pass reads that whole."""
        self._reads.add("most_keys")
        if self._facts is None or self._facts.by_key.text_lengths is None:
            return self.window or self.key_length
        return jnp.minimum(self._facts.by_key.text_lengths, self.window or 2**31 - 1)

    @property
    def keys_seen(self) -> Int[Array, "B T"]:
        """Counts the keys that each query sees, its own included. In `embed` it counts those in the segment."""
        if self._facts is None or self._facts.mask is None:
            raise RelposError("context.keys_seen is known only in embed, the transforms, bias_keys and rewrite_scores.")
        return self._facts.mask.count()

    @property
    def is_training(self) -> bool:
        return self._facts is not None and not self._facts.deterministic

    @property
    def random_key(self) -> Array:
        """Returns one key for all layers. In training it is new in each call, and otherwise always the same."""
        if self._facts is None:
            raise RelposError("context.random_key is not known in terms, whose tables serve many calls.")
        if self._facts.deterministic:
            return jax.random.key(0)
        if self._facts.key is None:
            raise RelposError('With deterministic=False, a random scheme needs a key: rngs={"dropout": key}.')
        return self._facts.key

    def _of_each_key(self, name: str) -> Any:
        if self._facts is None:
            raise RelposError(f"context.{name} is not known in terms, whose tables serve many calls.")
        self._reads.add(f"given {name}" if self.has_given_positions else name)
        if (found := getattr(self._facts.by_key, name)) is None:
            raise RelposError(f"context.{name} is kept only for a scheme that reads it in every call, even of 1 token.")
        return found
