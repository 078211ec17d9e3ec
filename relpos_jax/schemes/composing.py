"""Lets a scheme call the hooks of others, as plain functions.

Flax would have each be a submodule. Here one that has no variables of its own uses those of the outermost scheme,
so the rule stays that one name is one parameter.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from relpos_jax.attention.terms import OffsetTerms

if TYPE_CHECKING:
    from relpos_jax.schemes.base import Scheme

# In `Scheme.shared`, all of the parameters.
EVERY = "*"

# The collection in which `init` leaves the names that inner schemes share.
SHARED_BY_PARTS = "shared_by_parts"

_outermost: contextvars.ContextVar["Scheme | None"] = contextvars.ContextVar("outermost", default=None)


def run_hook(scheme: "Scheme", *inputs: object, hook: str) -> Any:
    """The `method` for a scheme's `init` or `apply`."""
    token = _outermost.set(scheme)
    try:
        return getattr(scheme, hook)(*inputs)
    finally:
        _outermost.reset(token)


def callable_as_a_part(hook: Callable[..., Any]) -> Callable[..., Any]:
    """An inner scheme's `shared` and `clamp_len` hold, and it refuses what it would refuse by itself."""

    @functools.wraps(hook)
    def call(scheme: "Scheme", *inputs: Any, **named: Any) -> Any:
        outer = _outermost.get()
        if outer is None or outer.scope is None:
            return hook(scheme, *inputs, **named)
        is_a_part, is_unbound = type(scheme) is not type(outer), scheme.scope is None
        if is_a_part and scheme.needs_causal_mask:
            scheme.check_mask((named["context"] if "context" in named else inputs[-1]).causal)
        if is_unbound:
            scheme = scheme.clone(parent=outer.scope.rewound())

        earlier = set(outer.variables.get("params", ()))
        result = hook(scheme, *inputs, **named)
        if is_unbound and outer.is_mutable_collection(SHARED_BY_PARTS):
            new = set(outer.variables.get("params", ())) - earlier
            for name in new if EVERY in scheme.shared else scheme.shared:
                outer.put_variable(SHARED_BY_PARTS, name, ())
        return result.clamped(scheme.clamp_len) if is_a_part and isinstance(result, OffsetTerms) else result

    return call
