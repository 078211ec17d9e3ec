"""How a scheme rewrites whole rows of scores, where no table or bias can say what it does."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
from jaxtyping import Array, Bool, Float, Int

from relpos_jax.attention.masks import Mask

Features = Float[Array, "B S F"]


class Strip(NamedTuple):
    """t consecutive queries, and s consecutive keys among which are all that they see.

    A pair that is not `seen` may be padding. Its score is ignored, but must have a finite gradient.

    Attributes:
        scores: By the formula, in float32.
        q, k: After the scheme's transform. Grouped keys are repeated for each head.
        offsets: Key position - query position.
    """

    scores: Float[Array, "B H t s"]
    q: Float[Array, "B t H D"]
    k: Float[Array, "B s H D"]
    offsets: Int[Array, "t s"]
    seen: Bool[Array, "B t s"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rewrite:
    """
    Attributes:
        function: The new scores of a strip, given its mask and features. It is a tree, with the scheme's parameters.
        features: Of the keys, if the scheme has any.
        keys_after: How many keys come after the last query. Only a strip of a longer call has any.
    """

    function: Callable[[Strip, Mask, Features | None], Array]
    features: Features | None
    keys_after: int = dataclasses.field(default=0, metadata={"static": True})
