"""The scope of each setting: what it affects. A config's field declares it once, and these follow from that:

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


class Scope(enum.Enum):
    WEIGHTS = "the model that is trained, or the batches that it is trained on"
    WEIGHTS_AND_USE = "the same, but trained weights still mean something under another value"
    LATER_STEPS = "the weights, from the step at which it is set"
    DATA = "the tokens"
    MEASUREMENT = "a score of the trained weights"
    SPEED = "only how the work is done, and what is logged"


NAMES_A_RUN = {Scope.WEIGHTS, Scope.WEIGHTS_AND_USE, Scope.LATER_STEPS}
FIXED_ONCE_BEGUN = {Scope.WEIGHTS, Scope.WEIGHTS_AND_USE}
FREE_AT_EVALUATION = {Scope.WEIGHTS_AND_USE, Scope.MEASUREMENT, Scope.SPEED}


def setting(default: T, scope: Scope) -> T:
    """Makes a dataclass field with a scope. Any options inside it have the same."""
    return dataclasses.field(default=default, metadata={"scope": scope})


def made_setting(make_default: Callable[[], T], scope: Scope) -> T:
    return dataclasses.field(default_factory=make_default, metadata={"scope": scope})


def select(config: Any, scopes: Collection[Scope]) -> dict[str, object]:
    """Returns the fields of a config that have one of these scopes. A field that declares none is a fault."""
    fields = dataclasses.fields(config)
    return {field.name: getattr(config, field.name) for field in fields if field.metadata["scope"] in scopes}
