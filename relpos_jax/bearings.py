"""What each setting bears on. A config's field declares it once, and these follow from that:

                     names a run   fixed once training has begun   free at evaluation
WEIGHTS                  yes                   yes
WEIGHTS_AND_USE          yes                   yes                        yes
LATER_STEPS              yes
DATA                  by the corpus's fingerprint, and not by value
MEASUREMENT                                                               yes
SPEED                                                                     yes
"""

import dataclasses
import enum
from collections.abc import Callable, Collection
from typing import Any, TypeVar

T = TypeVar("T")


class Bearing(enum.Enum):
    WEIGHTS = "the model that is trained, or the batches that it is trained on"
    WEIGHTS_AND_USE = "the same, but trained weights still mean something under another value"
    LATER_STEPS = "the weights, from the step at which it is set"
    DATA = "the tokens"
    MEASUREMENT = "a score of the trained weights"
    SPEED = "only how the work is done, and what is logged"


NAMES_A_RUN = {Bearing.WEIGHTS, Bearing.WEIGHTS_AND_USE, Bearing.LATER_STEPS}
FIXED_ONCE_BEGUN = {Bearing.WEIGHTS, Bearing.WEIGHTS_AND_USE}
FREE_AT_EVALUATION = {Bearing.WEIGHTS_AND_USE, Bearing.MEASUREMENT, Bearing.SPEED}


def setting(default: T, bearing: Bearing) -> T:
    """A dataclass field, with what it bears on. Any options inside it bear on the same."""
    return dataclasses.field(default=default, metadata={"bearing": bearing})


def made_setting(make_default: Callable[[], T], bearing: Bearing) -> T:
    return dataclasses.field(default_factory=make_default, metadata={"bearing": bearing})


def always_named(default: T) -> T:
    """An option that is part of a run's name even at its default, because it was so in format 1."""
    return dataclasses.field(default=default, metadata={"always_named": True})


def select(config: Any, bearings: Collection[Bearing]) -> dict[str, object]:
    """The fields of a config that have one of these bearings. A field that declares none is a fault."""
    fields = dataclasses.fields(config)
    return {field.name: getattr(config, field.name) for field in fields if field.metadata["bearing"] in bearings}
