"""Defines the batch on which a model is trained and scored."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Int


class Batch(NamedTuple):
    """Holds `inputs`, and the `targets` that follow them. The loss counts those that are `scored`."""

    inputs: Int[np.ndarray, "B T"]
    targets: Int[np.ndarray, "B T"]
    document_ids: Int[np.ndarray, "B T"]
    scored: Bool[np.ndarray, "B T"]

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> Self:
        return cls._make(np.zeros(shape, kind) for kind in (np.int32, np.int32, np.int32, bool))

    def fill(self, where: np.ndarray, part: "Batch") -> None:
        for own, new in zip(self, part, strict=True):
            own[where] = new
