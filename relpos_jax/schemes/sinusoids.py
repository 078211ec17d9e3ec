"""Sines and cosines of position x frequency, for RoPE, Transformer-XL and the sinusoidal baseline."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

_BLOCK = 256

Frequencies = Float[np.ndarray | Array, "*tokens F"]


def frequencies(dim: int, base: float = 10000.0) -> Float[np.ndarray, "dim/2"]:
    return base ** (-np.arange(0, dim, 2) / dim)


def sin_cos(positions: range, f: Frequencies) -> tuple[Float[Array, "N F"], Float[Array, "N F"]]:
    """Returns sin and cos of position x f, correct to float32's last digits at any position.

    A float32 angle is off by 0.03 radians at position 2^20. So the host computes, in float64, the
    rotations to each block's start and within a block, and the device composes them.
    """

    def rotations(steps: range) -> tuple[np.ndarray, np.ndarray]:
        angles = np.outer(steps, f)
        return np.sin(angles).astype(np.float32), np.cos(angles).astype(np.float32)

    if len(positions) <= _BLOCK:
        return jax.tree.map(jnp.asarray, rotations(positions))
    # The barrier stops the compiler from folding the whole table into the program as a constant.
    sin_a, cos_a = (x[:, None] for x in jax.lax.optimization_barrier(rotations(positions[::_BLOCK])))
    sin_b, cos_b = rotations(range(0, _BLOCK * positions.step, positions.step))
    sin, cos = sin_a * cos_b + cos_a * sin_b, cos_a * cos_b - sin_a * sin_b
    return sin.reshape(-1, len(f))[: len(positions)], cos.reshape(-1, len(f))[: len(positions)]


def sin_cos_at(positions: Int[Array, "*n #F"], f: Frequencies) -> tuple[Float[Array, "*n F"], Float[Array, "*n F"]]:
    """Returns the same at any int32 positions that only the device knows.

    An angle is a whole number of steps, of which 2^32 make a turn. Overflow then drops the whole turns, exactly.
    Frequencies that only the device knows give float32 angles.
    """
    if isinstance(f, jax.Array):
        return jnp.sin(positions * f), jnp.cos(positions * f)
    step = 2 * np.pi / 2**32
    whole, fraction = np.divmod(f / step % 2**32, 1)
    p = positions.astype(jnp.int32)
    steps = p * whole.astype(np.uint32).view(np.int32) + (p * fraction.astype(np.float32)).astype(jnp.int32)
    angles = step * steps.astype(jnp.float32)
    return jnp.sin(angles), jnp.cos(angles)
