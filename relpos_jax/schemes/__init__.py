"""Position schemes, one to a file. Importing this package registers them."""

from relpos_jax.schemes import alibi, learned, none, rope, shaw, sinusoidal, t5, xl

__all__ = ["alibi", "learned", "none", "rope", "shaw", "sinusoidal", "t5", "xl"]
