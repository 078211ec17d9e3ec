"""Makes dropout a function of position, so that every backend and tiling drops the same weights."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

WEYL_STEP = 0x9E3779B9


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dropout:
    """Holds a random seed for each row of attention weights, from which `multiplier` derives the row.

    From one key to the next, the seed moves on by `step`.
    """

    seeds: UInt32[Array, "B T H"]
    rate: float = dataclasses.field(metadata={"static": True})
    step: int = dataclasses.field(default=WEYL_STEP, metadata={"static": True})

    def from_key(self, first: Array) -> "Dropout":
        """Returns the same draws, for keys that are numbered from this one."""
        return dataclasses.replace(self, seeds=self.seeds + first.astype(jnp.uint32) * np.uint32(self.step))

    def every(self, stride: int) -> "Dropout":
        """Returns the same draws, for a call that has only one in every `stride` keys."""
        return dataclasses.replace(self, step=self.step * stride % 2**32)


def make_dropout(key: Array | None, rate: float, q: Float[Array, "B T H D"]) -> Dropout | None:
    """Draws a seed for each query and head. With no key or no rate, there is no dropout."""
    return Dropout(jax.random.bits(key, q.shape[:3], jnp.uint32), rate) if rate and key is not None else None


def multiplier(
    seeds: UInt32[Array, "... 1"], j: Int[Array, "S"], rate: float, step: int = WEYL_STEP
) -> Float[Array, "... S"]:
    """Returns 0 for a dropped weight and 1 / (1 - rate) for a kept one, at the key positions `j`.

    The bits are a Weyl sequence from the row's seed, put through MurmurHash3's finalizer.
    """
    x = seeds + j.astype(jnp.uint32) * np.uint32(step)
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    kept = (x ^ (x >> 16)) >= np.uint32(rate * 2**32)
    return jnp.where(kept, np.float32(1 / (1 - rate)), np.float32(0))
