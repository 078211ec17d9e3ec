"""What a model is trained and scored on."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int


class Batch(NamedTuple):
    """`targets` are the tokens that follow `inputs`. The loss counts those that are `scored`."""

    inputs: Int[np.ndarray, "B T"]
    targets: Int[np.ndarray, "B T"]
    document_ids: Int[np.ndarray, "B T"]
    scored: Bool[np.ndarray, "B T"]
