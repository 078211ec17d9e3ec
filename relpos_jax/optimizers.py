"""`train.optimizer` names one of these optimizers. Each maps a learning rate to an optax transformation."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar, get_args

import jax
import optax
from jaxtyping import PyTree

from relpos_jax import options
from relpos_jax.errors import RelposError, unknown
from relpos_jax.options import Count, Positive, Rate

Factory = Callable[..., optax.GradientTransformation]
F = TypeVar("F", bound=Factory)

# A function that has an argument of one of these names gets the setting under `train`.
SHARED_SETTINGS = ("beta1", "beta2", "weight_decay")

_factories: dict[str, Factory] = {}


def register_optimizer(kind: str) -> Callable[[F], F]:
    """Returns a decorator that makes a function known to `train.optimizer` as `kind`.

    Its first argument is the step's learning rate, a traced number. An argument named `matrices` gets a tree of
    booleans that is true at the layers' weight matrices. Any others are its options.
    """
    kind = options.convert(kind, str, "The kind in @register_optimizer(kind)")

    def register(factory: F) -> F:
        options.check_name_is_free(kind, _factories.get(kind), factory)
        _factories[kind] = factory
        return factory

    return register


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    """Holds a kind, and the options that differ from its defaults. Only training needs the kind to be registered."""

    kind: str = "adamw"
    given: tuple[tuple[str, object], ...] = ()

    @classmethod
    def from_plain(cls, value: object, path: str) -> Self:
        table = {"kind": value} if isinstance(value, str) else options.convert(value, dict, path)
        kind = options.convert(table.pop("kind", cls.kind), str, f"{path}.kind")
        known = _arguments(_factories[kind]) if kind in _factories else None
        given = {}
        for name, each in sorted(table.items()):
            if known is not None and (name not in known or name == "matrices"):
                raise unknown(f"{kind} option", name, [each for each in known if each != "matrices"], f"{path}.")
            each = options.convert(each, known[name].annotation if known else Any, f"{path}.{name}")
            if not known or each != known[name].default or name in SHARED_SETTINGS:
                given[name] = _hashable(each, f"{path}.{name}")
        return cls(kind, tuple(given.items()))

    def to_plain(self) -> dict[str, Any]:
        return {"kind": self.kind, **options.to_plain(dict(self.given))}

    @property
    def factory(self) -> Factory:
        if self.kind not in _factories:
            advice = "For one of your own, import its module first, or name that in the setting `imports`."
            raise RelposError(f"{unknown('optimizer', self.kind, _factories)} {advice}")
        return _factories[self.kind]

    def arguments(self, shared: Mapping[str, float], changed: list[str]) -> dict[str, object]:
        """Returns the factory's arguments. A `shared` setting that was not `changed` gives way to its own default."""
        known, own = _arguments(self.factory), dict(self.given)
        for name in changed:
            if name not in known or name in own:
                raise RelposError(
                    f"train.{name} has no effect on the optimizer {self.kind}, as train.optimizer has it."
                )
        required = [name for name in known if known[name].default is inspect.Parameter.empty and name != "matrices"]
        arguments = {name: shared[name] for name in shared if name in changed or name in required} | own
        if missing := [name for name in required if name not in arguments]:
            raise RelposError(f"train.optimizer.{missing[0]} is required.")
        return arguments


def takes_matrices(factory: Factory) -> bool:
    return "matrices" in _arguments(factory)


@functools.cache
def _arguments(factory: Factory) -> dict[str, inspect.Parameter]:
    """Returns the arguments after the learning rate, with only those annotations that are meant to be enforced."""
    _, *others = inspect.signature(factory).parameters.values()
    named = [each for each in others if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return {each.name: each if _is_a_rule(each.annotation) else each.replace(annotation=Any) for each in named}


def _is_a_rule(hint: object) -> bool:
    """A flag or a range is a rule. Any other annotation, such as optax's, may be looser than its type says."""
    return hint is bool or isinstance(hint, options.Rule) or any(map(_is_a_rule, get_args(hint)))


def _hashable(value: object, path: str) -> object:
    if isinstance(value, list | tuple):
        return tuple(_hashable(each, path) for each in value)
    if value is not None and not isinstance(value, bool | int | float | str):
        raise RelposError(f"{path} must be a number, text, true or false, or a list of those, not {value!r}.")
    return None if value == "none" else value


@register_optimizer("adamw")
def adamw(
    learning_rate: float,
    matrices: PyTree[bool],
    beta1: Rate,
    beta2: Rate,
    weight_decay: options.NonNegative,
    eps: Positive = 1e-8,
    nesterov: bool = False,
) -> optax.GradientTransformation:
    return optax.adamw(learning_rate, beta1, beta2, eps, weight_decay=weight_decay, mask=matrices, nesterov=nesterov)


@register_optimizer("muon")
def muon(
    learning_rate: float,
    matrices: PyTree[bool],
    beta1: Rate,
    beta2: Rate,
    weight_decay: options.NonNegative,
    beta: Rate = 0.95,
    ns_steps: Count = 5,
    consistent_rms: Positive | None = 0.2,
) -> optax.GradientTransformation:
    """Uses Muon for the layers' matrices, and Adam for the embeddings, norms, biases and every scheme's tables.

    With `consistent_rms`, Muon's updates are as large as Adam's, so that one learning rate suits both.
    """

    def numbers(params: PyTree) -> PyTree:
        """Marks the weights for Muon, which have two axes. optax also calls this on the matrices alone."""

        def of_one(is_matrix: bool, x: Any) -> object:
            return optax.contrib.MuonDimensionNumbers() if is_matrix and getattr(x, "ndim", 0) == 2 else None

        return jax.tree.map(of_one, matrices, params)

    return optax.contrib.muon(
        learning_rate,
        ns_steps=ns_steps,
        beta=beta,
        weight_decay=weight_decay,
        adam_b1=beta1,
        adam_b2=beta2,
        muon_weight_dimension_numbers=numbers,
        consistent_rms=consistent_rms,
    )


@register_optimizer("adafactor")
def adafactor(
    learning_rate: float,
    matrices: PyTree[bool],
    weight_decay: options.NonNegative,
    min_dim_size_to_factor: Count = 128,
    decay_rate: Positive = 0.8,
    multiply_by_parameter_scale: bool = True,
    clipping_threshold: Positive | None = 1.0,
    momentum: Rate | None = None,
) -> optax.GradientTransformation:
    """Multiplies the decay by the learning rate, which optax does by itself for the other optimizers."""
    return optax.adafactor(
        learning_rate,
        min_dim_size_to_factor,
        decay_rate,
        multiply_by_parameter_scale=multiply_by_parameter_scale,
        clipping_threshold=clipping_threshold,
        momentum=momentum,
        weight_decay_rate=weight_decay * learning_rate,
        weight_decay_mask=matrices,
    )


@register_optimizer("sgd")
def sgd(
    learning_rate: float,
    matrices: PyTree[bool],
    weight_decay: options.NonNegative,
    momentum: Rate | None = None,
    nesterov: bool = False,
) -> optax.GradientTransformation:
    if nesterov and not momentum:
        raise RelposError("train.optimizer.nesterov has no effect without a momentum.")
    return optax.chain(optax.add_decayed_weights(weight_decay, matrices), optax.sgd(learning_rate, momentum, nesterov))


# The steps of these do not shrink with the weights' size, so there is no need to try them for that.
BLIND_TO_SIZE = (adamw, muon, sgd)
