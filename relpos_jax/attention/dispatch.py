"""Chooses the kernel for a call, and runs it."""

import dataclasses
import functools
import logging
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.extend import core

from relpos_jax.arrays import Keys, Queries
from relpos_jax.attention import reference, sharding
from relpos_jax.attention.blockwise import backend as blockwise
from relpos_jax.attention.cpu import build
from relpos_jax.attention.dropout import Dropout
from relpos_jax.attention.kernels import KERNELS, SelfTestResults, kernels_of, results_in_force
from relpos_jax.attention.masks import Mask
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.errors import RelposError

log = logging.getLogger(__name__)

BackendName = Literal["auto", "reference", "blockwise", "cpu", "tpu", "gpu"]
Backend = Callable[[Operands], Queries]

# What a user may pass in place of a name. It takes the fields of `Operands` one by one.
OwnBackend = Callable[[Queries, Keys, Keys, OffsetTerms, Mask, Dropout | None, float], Queries]

# A few large operations beat a loop over tiles while the scores fit in a CPU's cache.
_MOST_DENSE_SCORES = 1 << 20

# On an accelerator the limit is what the backward pass must keep for each layer. It has not been tuned.
_MOST_DENSE_SCORES_ON_AN_ACCELERATOR = 1 << 24


def choose_kernel(operands: Operands, backend: str, platform: str, tested: SelfTestResults) -> str:
    """The name of the kernel, or of the pure JAX backend, that computes this call.

    `auto` takes the first kernel that has passed its self-test and takes the operands, and otherwise pure JAX.
    A platform's backend that is asked for by name takes any that has not failed, and never falls back.
    """
    if backend in ("reference", "blockwise"):
        return backend
    if operands.needs_whole_rows and "cpu" not in (backend, platform):
        return "blockwise"
    faults = {name: fault for name, result in tested.items() if result and (fault := result.fault_on(operands))}
    passed = {name for name, result in tested.items() if result and name not in faults}

    if backend != "auto":
        kernels = kernels_of(backend)
        fitting = [each.name for each in kernels if each.takes(operands)]
        if not fitting:
            given = f"{operands.q.dtype} at a head size of {operands.head_dim}"
            if operands.terms.queries is not None:
                given += ", with a table of queries"
            raise RelposError(f"The {backend} backend takes {kernels[-1].limits}. It was given {given}. Try 'auto'.")
        if usable := [name for name in fitting if name not in faults]:
            return usable[0]
        raise RelposError(f"The kernel {fitting[-1]!r} failed its self-test here: {faults[fitting[-1]]}. Try 'auto'.")

    if platform == "cpu" and KERNELS["cpu"].takes(operands) and has_cpu_kernel():
        return "cpu"
    # With no mesh in sight, `jit` may yet split the program over several chips, which a TPU kernel cannot survive.
    may_be_split = platform == "tpu" and jax.device_count() > 1 and sharding.mesh_of(operands).empty
    is_tested = operands.q.dtype in (jnp.float32, jnp.bfloat16)
    if platform != "cpu" and is_tested and not may_be_split:
        for kernel in kernels_of(platform):
            if kernel.name in passed and kernel.takes(operands):
                return kernel.name
    if operands.needs_whole_rows:
        return "blockwise"
    most_dense = _MOST_DENSE_SCORES_ON_AN_ACCELERATOR
    if platform not in ("gpu", "tpu"):  # Where each core is a device, none has a cache to spare.
        most_dense = _MOST_DENSE_SCORES if jax.sharding.get_abstract_mesh().size <= 1 else 0
    return "reference" if math.prod(operands.q.shape[:3]) * operands.key_length <= most_dense else "blockwise"


def has_cpu_kernel() -> bool:
    """The project's own tests execute this kernel, so only a failed self-test rules it out."""
    result = results_in_force().get("cpu")
    return not (result and result.fault) and can_build_cpu_kernel()


def ruled_out() -> list[str]:
    """Returns the kernels of this platform that are not installed, or that have failed a self-test."""
    return sorted(name for name, result in results_in_force().items() if result and result.fault)


@functools.cache
def can_build_cpu_kernel() -> bool:
    try:
        build.target()
    except RelposError as error:
        log.warning("Attention runs in pure JAX, at about half the speed. %s", error)
        return False
    return True


# As one jitted function, attention is traced and lowered once for all the layers of a model.
@functools.partial(jax.jit, static_argnames="backend")
def attend(operands: Operands, backend: str | OwnBackend) -> Queries:
    """The formula, on each device's own share of the operands."""
    operands.assert_shapes()
    with jax.named_scope("attention"):
        may_use_a_kernel = backend not in ("reference", "blockwise") and not operands.needs_whole_rows
        return sharding.on_each_device(as_function(backend), operands.prepared(), may_use_a_kernel)


def as_function(backend: str | OwnBackend) -> Backend:
    def on(platform: str, operands: Operands) -> Queries:
        choose = functools.partial(choose_kernel, backend=str(backend), platform=platform, tested=results_in_force())
        name = choose(operands)
        if platform == "gpu" and not operands.mask.by_offset_alone:
            # cuDNN takes no documents, so each batch goes to it if that turns out to have no boundary or padding.
            unmasked = dataclasses.replace(operands, mask=dataclasses.replace(operands.mask, by_offset_alone=True))
            if (faster := choose(unmasked)) != name:
                branches = (lambda: run(faster, platform, unmasked), lambda: run(name, platform, operands))
                return jax.lax.cond(operands.mask.hides_by_offset_alone(), *branches)
        return run(name, platform, operands)

    def run(name: str, platform: str, operands: Operands) -> Queries:
        operands = operands if name == "cpu" else operands.plain()
        with jax.named_scope(f"backend:{name}"):  # A profile, and a run's record, show what ran.
            if name == "blockwise":
                return blockwise.attend(operands, platform=platform)
            return reference.attend(operands) if name == "reference" else KERNELS[name].attend(operands)

    def by_name(operands: Operands) -> Queries:
        here = sharding.platform()
        if backend != "auto" or jax.sharding.get_abstract_mesh().abstract_device:
            return on(here, operands)
        # With no mesh to name the devices, this trace may yet be lowered for another platform.
        on_this_platform = {"cuda" if here == "gpu" else here: functools.partial(on, here)}
        return jax.lax.platform_dependent(operands, **on_this_platform, default=functools.partial(on, "other"))

    def of_the_user(operands: Operands) -> Queries:
        assert callable(backend)
        x = operands.plain()
        if isinstance(backend, Unnamed):
            return backend.attend(x)
        if x.terms.queries is not None:
            raise RelposError("A backend of your own is not given a table of queries, which this scheme has.")
        return backend(x.q, x.k, x.v, x.terms, x.mask, x.dropout, x.scale)

    return by_name if isinstance(backend, str) else of_the_user


def check_platform(name: str, platform: str) -> None:
    """Refuses a kernel that is about to be run, not just compiled, on devices of another kind."""
    if name in ("cpu", "tpu", "gpu") and name != platform:
        raise RelposError(f"model.backend is {name!r}, but JAX's devices are of the kind {platform!r}. Try 'auto'.")


def check_takes(backend: str | OwnBackend, scheme: str, *, rewrites: bool, has_more_than_terms: bool) -> None:
    """Refuses a backend that would leave out part of a scheme."""
    if backend in ("tpu", "gpu") and rewrites:
        raise RelposError(f"{scheme} rewrites whole rows of scores, which the kernel {backend!r} cannot. Use 'auto'.")
    if not isinstance(backend, str | Unnamed) and (rewrites or has_more_than_terms):
        raise RelposError(f"{scheme} needs more than the offset terms that a backend of your own is given.")


@dataclasses.dataclass(frozen=True, eq=False)
class Unnamed:
    """A function of `Operands`, in the form that `RelativeAttention` takes. Each one is traced anew."""

    attend: Backend

    def __call__(self, *fields: Any) -> Queries:
        return self.attend(Operands(*fields))


def kernels_in(program: core.Jaxpr) -> str:
    """What attends in a traced program, as words."""
    return " and ".join(sorted(set(_scopes(program))))


def _scopes(program: core.Jaxpr) -> Iterator[str]:
    for equation in program.eqns:
        if found := re.search(r"backend:([\w-]+)", str(equation.source_info.name_stack)):
            yield found[1]
        else:
            for inner in core.jaxprs_in_params(equation.params):
                yield from _scopes(inner)
