"""Finds out, on a real batch, whether a model can see the tokens that it predicts."""

from collections.abc import Callable

import jax
import numpy as np

from relpos_jax.arrays import ceil_div, chosen_precision
from relpos_jax.data.batch import Batch
from relpos_jax.errors import SeesTargetsError
from relpos_jax.model.config import ModelConfig

# Each row of a trial is cut at a place of its own, so a large batch needs only one trial.
_CUTS, _MOST_TRIALS = 32, 4

# In nats. Less than this may be rounding, in full float32 and where a product rounds to fewer bits.
_ROUNDING, _COARSE_ROUNDING = 1e-3, 5e-2


def check_causal(config: ModelConfig, losses_of: Callable[[Batch], np.ndarray], batch: Batch) -> None:
    """Changes every input from some place in each row on, and raises if the loss of an earlier token moves."""
    is_coarse = config.dtype == "bfloat16" or chosen_precision() or jax.default_backend() != "cpu"
    rows, length = batch.inputs.shape
    rng, expected = np.random.default_rng(0), losses_of(batch)
    for trial in range(min(ceil_div(_CUTS, rows), _MOST_TRIALS)):
        cuts = [_cut(scored, trial * rows + row, rng) for row, scored in enumerate(batch.scored)]
        is_earlier = np.arange(length) < np.array(cuts)[:, None]
        inputs = np.where(is_earlier, batch.inputs, (batch.inputs + 1) % config.vocab_size)
        moved = np.abs(losses_of(batch._replace(inputs=inputs)) - expected)[is_earlier & batch.scored]
        if (moved > (_COARSE_ROUNDING if is_coarse else _ROUNDING)).any():
            name = f"scheme {config.kind}" if config.is_a_transformer else f"model {config.architecture}"
            raise SeesTargetsError(
                f"The {name} can see the tokens that it predicts, so its scores would mean nothing. "
                f"Changing only later inputs moved a token's loss by {np.nanmax(moved):.2g} nats."
            )


def _cut(scored: np.ndarray, number: int, rng: np.random.Generator) -> int:
    """Picks an input that is a scored target. The edge of a block and the end of a row go first, as likely leaks."""
    places = np.flatnonzero(scored[:-1]) + 1
    if not places.size:
        return len(scored)
    likely = {0: places[(places & -places).argmax()], 1: places[-1]}
    return int(likely.get(number, rng.choice(places)))
