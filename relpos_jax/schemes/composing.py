"""Lets a scheme call the hooks of others, as plain functions.

Flax would have each be a submodule. Here one that has no variables of its own uses those of the outermost scheme,
so the rule stays that one name is one parameter.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.errors import RelposError

AnyScheme = Any  # `Scheme` builds on this file.

HOOKS = ("terms", "transform", "transform_far", "embed", "read_inputs", "bias_keys", "rewrite_scores")

# In `Scheme.shared`, all of the parameters.
EVERY = "*"

# The collection in which `init` leaves the names that inner schemes share.
SHARED_BY_PARTS = "shared_by_parts"

_outermost: contextvars.ContextVar[AnyScheme] = contextvars.ContextVar("outermost", default=None)
_asked: contextvars.ContextVar[dict[type[AnyScheme], set[str]]] = contextvars.ContextVar("asked")


@contextlib.contextmanager
def checking_the_hooks_of_parts() -> Iterator[None]:
    """Refuses to ask an inner scheme for a hook that it lacks in place of one that it has, which would lose it."""
    asked: dict[type[AnyScheme], set[str]] = {}
    token = _asked.set(asked)
    try:
        yield
    finally:
        _asked.reset(token)
    for part, hooks in asked.items():
        own = set(filter(part.overrides, HOOKS))
        if hooks - own and own - hooks:
            raise RelposError(f"{part.__name__} has no {min(hooks - own)}. Pass on its {min(own - hooks)} instead.")


def run_hook(scheme: AnyScheme, *inputs: object, hook: str) -> Any:
    """This is the `method` for a scheme's `init` or `apply`."""
    token = _outermost.set(scheme)
    try:
        return getattr(scheme, hook)(*inputs)
    finally:
        _outermost.reset(token)


def make_usable_as_a_part(cls: type[AnyScheme]) -> None:
    for name in HOOKS:
        if callable(vars(cls).get(name)):
            setattr(cls, name, _callable_as_a_part(vars(cls)[name], name))


def _callable_as_a_part(hook: Callable[..., Any], name: str) -> Callable[..., Any]:
    """An inner scheme's `shared` and `clamp_len` hold, and it refuses what it would refuse by itself."""

    @functools.wraps(hook)
    def call(scheme: AnyScheme, *inputs: Any, **named: Any) -> Any:
        outer = _outermost.get()
        if outer is None or outer.scope is None:
            return hook(scheme, *inputs, **named)
        is_a_part, is_unbound = type(scheme) is not type(outer), scheme.scope is None
        if is_a_part:
            _asked.get({}).setdefault(type(scheme), set()).add(name)
        if is_a_part and scheme.needs_causal_mask:
            scheme.check_mask((named["context"] if "context" in named else inputs[-1]).causal)
        if is_unbound:
            scheme = scheme.clone(parent=outer.scope.rewound())

        earlier = set(outer.variables.get("params", ()))
        result = hook(scheme, *inputs, **named)
        if is_unbound and outer.is_mutable_collection(SHARED_BY_PARTS):
            new = set(outer.variables.get("params", ())) - earlier
            for shared in new if EVERY in scheme.shared else scheme.shared:
                outer.put_variable(SHARED_BY_PARTS, shared, ())
        return result.clamped(scheme.clamp_len) if is_a_part and isinstance(result, OffsetTerms) else result

    return call
