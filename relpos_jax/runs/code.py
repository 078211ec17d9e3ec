"""Knows code by the programs that JAX traces from it. Those hold all that a user's code reaches, in any file."""

import dataclasses
import functools
import hashlib
import secrets
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from relpos_jax import runtime, storage
from relpos_jax.model.architectures import language_model
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.weights import forget_shapes, weight_shapes
from relpos_jax.schemes import binding

# The Python that these run is no part of a program, so a program that has one never counts as unchanged.
_CALLS_INTO_PYTHON = {"pure_callback", "io_callback"}

_digests: dict[Hashable, str] = {}


def _sources() -> str:
    paths = Path(__file__).parents[1].rglob("[!.]*")
    return storage.digest_of_files(path for path in paths if path.suffix in (".py", ".cc", ".h"))


SOURCES_AT_IMPORT = _sources()


def look_again() -> None:
    """Forgets all that was traced. JAX knows a program by its config, and would go on with one from before an edit."""
    package.cache_clear()
    _digests.clear()
    forget_shapes()
    binding.forget_shapes()
    jax.clear_caches()


@functools.cache
def package() -> str:
    """Returns a digest of this package and its libraries. It covers the files both as imported and as they are now."""
    return "code-" + storage.digest([SOURCES_AT_IMPORT, _sources(), runtime.software()])[:12]


def of_program(key: Hashable, trace: Callable[[], jax.stages.Traced]) -> str:
    """Returns a digest of the program that `trace` gives, constants included. A job works it out once for a key."""
    if key not in _digests:
        traced = trace()
        digest = hashlib.sha256(traced.lower().as_text().encode())
        for equation in _equations(traced.jaxpr.jaxpr):
            if equation.primitive.name in _CALLS_INTO_PYTHON:
                digest.update(secrets.token_bytes())
            for constant in (each.val for each in equation.invars if isinstance(each, core.Literal)):
                digest.update(np.asarray(constant).tobytes())  # JAX may pass one beside the program's text.
        _digests.setdefault(key, "code-" + digest.hexdigest()[:12])
    return _digests[key]


def _equations(program: core.Jaxpr) -> Iterator[Any]:
    for equation in program.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from _equations(inner)


def of_model(config: ModelConfig, length: int) -> str:
    """Returns a digest of one pass over `length` tokens after the model's memory, whatever kernel would run it."""
    plain = dataclasses.replace(config, backend="reference", remat=False)

    def trace() -> jax.stages.Traced:
        model, tokens = language_model(plain), jax.ShapeDtypeStruct((1, length), jnp.int32)
        forward = jax.jit(lambda params, x: model.apply({"params": params}, x, model.init_memory(1), x))
        return forward.trace(weight_shapes(config), tokens)

    return of_program((plain, length), trace)
