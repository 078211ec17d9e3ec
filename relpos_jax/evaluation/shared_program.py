"""One compiled program for all of a small model's scores, since compiling one takes longer than running it.

It is a stream in segments of a fixed size, whose window is an argument. Rows lie in it end to end, and one that fits
the window scores as in one pass. The kernels skip the keys that a query does not see, so a narrow window is cheap.
"""

from typing import NamedTuple

from jax.sharding import Mesh

from relpos_jax.attention.dispatch import has_cpu_kernel
from relpos_jax.evaluation import batching
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.weights import are_few, weight_shapes


class Sizes(NamedTuple):
    """Each device has one lane, of which a call reads `width` tokens. A call may be nearly all padding."""

    widest_window: int
    segment_length: int
    width: int


_ON_A_CPU, _ON_AN_ACCELERATOR = Sizes(1024, 512, 2048), Sizes(8192, 8192, 32_768)


def sizes(mesh: Mesh) -> Sizes:
    return _ON_A_CPU if batching.is_cpu(mesh) else _ON_AN_ACCELERATOR


def suits(config: ModelConfig, mesh: Mesh) -> bool:
    """Takes a model that scores the same in any segments. Returns whether it does so here too, and fast."""
    follows_the_window = config.follows_the_length or config.sinks
    rewrites = any(scheme.overrides("rewrite_scores") for scheme in config.schemes)
    if (
        follows_the_window
        or rewrites
        or config.backend in ("reference", "blockwise")
        or not are_few(weight_shapes(config))
    ):
        return False
    return not batching.is_cpu(mesh) or (batching.splits_only_lanes_on_one_cpu(mesh) and has_cpu_kernel())
