"""Lets a scheme rewrite whole rows of scores, where no table or bias can say what it does."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped

from relpos_jax.attention.masks import Mask

Features = Float[Array, "B S F"]


class Strip(NamedTuple):
    """A strip is t consecutive queries, and s consecutive keys among which are all that they see.

    A pair that is not `seen` may be padding. Its score is ignored, but must have a finite gradient.

    Attributes:
        scores: They follow the formula, in float32.
        q, k: They have been through the scheme's transform. Grouped keys are repeated for each head.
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
    """Holds a scheme's `rewrite_scores`, with what it knows of the tokens.

    Attributes:
        function: It is given a strip, its mask, `by_query` and `by_key`. It is a tree, with the scheme's parameters.
        by_query, by_key: Trees of arrays that are cut to each strip.
    """

    function: Callable[[Strip, Mask, PyTree, PyTree], Array]
    by_query: PyTree[Shaped[Array, "B T ..."]]
    by_key: PyTree[Shaped[Array, "B S ..."]]
