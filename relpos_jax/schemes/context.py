"""What a scheme knows about a call."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from relpos_jax.attention.masks import Mask, visible_offsets
from relpos_jax.attention.rewrite import Features
from relpos_jax.errors import RelposError


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Facts:
    """The arrays behind the traced properties of a `Context`."""

    mask: Mask | None = None
    features: Features | None = None
    key: Array | None = None
    text_length: Int[Array, ""] | None = None
    deterministic: bool = dataclasses.field(default=True, metadata={"static": True})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Context:
    """Its fields and its offsets are static. `keys_seen`, `features` and `random_key` are traced.

    The keys are at positions 0 to `key_length` - 1, and the queries are the last `query_length` of them.
    In `rewrite_scores`, `keys_seen` and `features` are those of the strip. In `embed`, `keys_seen` counts the
    document's tokens so far in this segment. `embedding_size` is the root mean square of an untrained token
    embedding, as `embed` gets it.
    """

    query_length: int
    key_length: int
    num_heads: int
    head_dim: int
    d_model: int
    scale: float
    causal: bool
    window: int | None
    embedding_size: float = 1.0
    _facts: Facts | None = dataclasses.field(default=None, compare=False, repr=False)

    @property
    def offsets(self) -> np.ndarray:
        """Every key position - query position that can be visible, in rising order."""
        offsets = visible_offsets(self.query_length, self.key_length, self.causal, self.window)
        return np.arange(offsets.start, offsets.stop)

    @property
    def first_offset(self) -> int:
        return int(self.offsets[0])

    @property
    def most_keys(self) -> int | Int[Array, ""]:
        """That a query sees. Where evaluation has padded a text, the padding does not count, and this is traced."""
        if self._facts is None or self._facts.text_length is None:
            return self.window or self.key_length
        return jnp.minimum(self._facts.text_length, self.window or self.key_length)

    @property
    def keys_seen(self) -> Int[Array, "B T"]:
        """By each query, its own included. Less one, it is a position that does not depend on the segments."""
        if self._facts is None or self._facts.mask is None:
            raise RelposError("context.keys_seen is known only in embed, the transforms, bias_keys and rewrite_scores.")
        return self._facts.mask.count()

    @property
    def features(self) -> Features:
        """What the scheme's `read_inputs` made of each key's token, in float32."""
        if self._facts is None or self._facts.features is None:
            raise RelposError(
                "context.features needs read_inputs, and is known only in the transforms, bias_keys and rewrite_scores."
            )
        return self._facts.features

    @property
    def is_training(self) -> bool:
        return self._facts is not None and not self._facts.deterministic

    @property
    def random_key(self) -> Array:
        """The same in every layer. In training it is new in each call, and otherwise always the same."""
        if self._facts is None:
            raise RelposError("context.random_key is not known in terms, whose tables serve many calls.")
        if self._facts.deterministic:
            return jax.random.key(0)
        if self._facts.key is None:
            raise RelposError('With deterministic=False, a random scheme needs a key: rngs={"dropout": key}.')
        return self._facts.key
