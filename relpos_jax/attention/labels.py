"""Each backend and kernel labels its own operations, so that a profile, and a run's record, show which one ran."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import ParamSpec

import jax
from jax.extend import core
from jaxtyping import Array

Arguments = ParamSpec("Arguments")


def label(name: str) -> Callable[[Callable[Arguments, Array]], Callable[Arguments, Array]]:
    def decorate(function: Callable[Arguments, Array]) -> Callable[Arguments, Array]:
        @functools.wraps(function)
        def labelled(*arguments: Arguments.args, **options: Arguments.kwargs) -> Array:
            with jax.named_scope(f"backend:{name}"):  # A new scope for each call: one cannot be shared by threads.
                return function(*arguments, **options)

        return labelled

    return decorate


def backends_in(program: core.Jaxpr) -> str:
    """The labels in a traced program, as words."""
    return " and ".join(sorted(set(_labels(program))))


def _labels(program: core.Jaxpr) -> Iterator[str]:
    for equation in program.eqns:
        if found := re.search(r"backend:([\w-]+)", str(equation.source_info.name_stack)):
            yield found[1]
        else:
            for inner in core.jaxprs_in_params(equation.params):
                yield from _labels(inner)
