"""One compiled program for all of a small model's scores, since compiling one takes longer than running it.

It is a stream in segments of a fixed size, whose window is an argument. Rows lie in it end to end, and one that fits
the window scores as in one pass. The CPU kernel skips the keys that a query does not see, so a narrow window is cheap.
"""

import jax

from relpos_jax.attention.dispatch import has_cpu_kernel
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.weights import weight_shapes

WIDEST_WINDOW, SEGMENT_LENGTH, WIDTH = 1024, 512, 2048

# A call may be nearly all padding. Beyond this, that could cost more than compiling.
_MOST_PARAMETERS = 4_000_000


def suits(config: ModelConfig) -> bool:
    """Takes a model that scores the same in any segments. Returns whether it does so here too, and fast on a CPU."""
    follows_the_window = config.follows_the_length or config.sinks
    is_fused = config.backend in ("auto", "cpu") and not any(x.overrides("rewrite_scores") for x in config.schemes)
    if follows_the_window or not (is_fused and has_cpu_kernel()):
        return False
    return sum(x.size for x in jax.tree.leaves(weight_shapes(config))) <= _MOST_PARAMETERS
