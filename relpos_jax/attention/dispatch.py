"""Chooses the kernel for a call, and runs it. The kernels and their self-test are imported when they are needed."""

import dataclasses
import functools
import logging
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
from jax.extend import core

from relpos_jax.arrays import Keys, Queries
from relpos_jax.attention import in_place, reference, sharding
from relpos_jax.attention.dropout import Dropout
from relpos_jax.attention.kernels import KERNELS, Backend, Kernel, kernels_of, refusal
from relpos_jax.attention.masks import Mask
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.terms import OffsetTerms
from relpos_jax.errors import RelposError

log = logging.getLogger(__name__)

BackendName = Literal["auto", "reference", "blockwise", "cpu", "tpu", "gpu"]

# What a user may pass in place of a name. It takes the fields of `Operands` one by one.
OwnBackend = Callable[[Queries, Keys, Keys, OffsetTerms, Mask, Dropout | None, float], Queries]

# A few large operations beat a loop over tiles while the scores fit in a CPU's cache.
_MOST_DENSE_SCORES = 1 << 20

# On an accelerator the limit is what the backward pass must keep for each layer. It has not been tuned.
_MOST_DENSE_SCORES_ON_AN_ACCELERATOR = 1 << 24

_ruled_out: set[str] = set()


def choose_kernel(operands: Operands, backend: str, platform: str, as_a_part: bool = False) -> str:
    """Returns the name of the kernel, or of the pure JAX backend, that computes this call.

    It is the first kernel that takes the call and passes its self-test. If there is none, `auto` takes pure JAX, and a
    backend that was asked for by name raises.
    """
    if backend in ("reference", "blockwise"):
        return backend
    is_named = backend != "auto"
    kernels = kernels_of(backend if is_named else platform)
    fitting = [kernel for kernel in kernels if kernel.takes(operands) and not (as_a_part and kernel.is_vendors)]
    if not is_named and in_place.takes(operands):  # Any other kernel would need a copy of the KV cache.
        return next((x.name for x in fitting if x.reads_packed_keys and _is_usable(x, operands)), "in_place")
    if kernels and (reason := refusal(kernels[0].platform, operands)):
        _fall_back(reason, may=not is_named)
    elif not is_named and platform == "tpu" and jax.device_count() > 1 and sharding.mesh_of(operands.q).empty:
        # `jit` may yet split the program over the chips, which a TPU kernel cannot survive.
        _fall_back("On several TPU chips, `auto` takes a kernel only under a mesh. Use jax.set_mesh, or ask for 'tpu'.")
        fitting = []
    for kernel in fitting:
        if _is_usable(kernel, operands, is_named, is_needed=is_named and kernel is fitting[-1]):
            return kernel.name

    if operands.needs_whole_rows:
        return "blockwise"
    most_dense = _MOST_DENSE_SCORES_ON_AN_ACCELERATOR
    if platform not in ("gpu", "tpu"):  # Where each core is a device, none has a cache to spare.
        most_dense = _MOST_DENSE_SCORES if jax.sharding.get_abstract_mesh().size <= 1 else 0
    return "reference" if math.prod(operands.q.shape[:3]) * operands.key_length <= most_dense else "blockwise"


def _is_usable(kernel: Kernel, operands: Operands | None, is_named: bool = False, is_needed: bool = False) -> bool:
    from relpos_jax.attention import selftest

    if reason := selftest.why_not(kernel, operands, may_be_untested=is_named):
        _fall_back(reason, may=not is_needed)
        _ruled_out.add(kernel.name)
    return not reason


@functools.cache  # It warns once for each reason.
def _fall_back(reason: str, may: bool = True) -> None:
    if not may:
        raise RelposError(f"{reason} Try 'auto'.")
    log.warning("%s Where no kernel serves, attention runs in pure JAX, which is slower.", reason)


def has_cpu_kernel() -> bool:
    """Builds and tests the C++ kernel if that has not been done, and warns once if it cannot be used."""
    return _is_usable(KERNELS["cpu"], None)


def ruled_out() -> list[str]:
    """Names the kernels that a call has had to do without. Several hosts get no names, since their calls may differ."""
    return [] if jax.process_count() > 1 else sorted(_ruled_out)


# As one jitted function, attention is traced and lowered once for all the layers of a model.
@functools.partial(jax.jit, static_argnames="backend")
def attend(operands: Operands, backend: str | OwnBackend) -> Queries:
    """Computes the formula, with each device on its own share of the operands."""
    operands.assert_shapes()
    with jax.named_scope("attention"):
        attend_part = as_function(backend, as_a_part=True) if isinstance(backend, str) else None
        on_one_device = sharding.Backend(as_function(backend), attend_part, must_be_mapped=backend != "reference")
        return sharding.on_each_device(on_one_device, operands.prepared())


def as_function(backend: str | OwnBackend, as_a_part: bool = False) -> Callable[[Operands], Any]:
    """Returns the function of one device's operands that a backend's name, or a user's function, stands for.

    Args:
        as_a_part: The function is the backend's `attend_part`, and not its `attend`.
    """
    function = "attend_part" if as_a_part else "attend"

    def on(platform: str, operands: Operands) -> Any:
        name = choose_kernel(operands, str(backend), platform, as_a_part)
        if not (KERNELS[name].reads_packed_keys if name in KERNELS else name == "in_place"):
            operands = operands.plain()
        with jax.named_scope(f"backend:{name}"):  # A profile, and a run's record, show what ran.
            if name == "blockwise":
                from relpos_jax.attention.blockwise import backend as blockwise

                return getattr(blockwise, function)(operands, platform=platform)
            in_plain_jax = {"reference": reference, "in_place": in_place}.get(name)
            return (getattr(in_plain_jax, function) if in_plain_jax else KERNELS[name].load(function))(operands)

    def by_name(operands: Operands) -> Any:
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
        left_out = {
            "a table of queries": x.terms.queries,
            "the positions that were passed": x.positions,
            "a bias for each key": x.key_bias,
            "far pairs": x.far,
            "rewritten scores": x.rewrite,
            "sinks": x.elsewhere,
        }
        for name, value in left_out.items():
            if value is not None:
                raise RelposError(f"A backend of your own is not given {name}, which this call needs. Try 'auto'.")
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
    """Wraps a function of `Operands` so that `RelativeAttention` takes it as a backend. Each one is traced anew."""

    attend: Backend

    def __call__(self, *fields: Any) -> Queries:
        return self.attend(Operands(*fields))


def kernels_in(program: core.Jaxpr) -> str:
    """Names the kernels and backends that attend in a traced program."""
    return " and ".join(sorted(set(_scopes(program))))


def _scopes(program: core.Jaxpr) -> Iterator[str]:
    for equation in program.eqns:
        if found := re.search(r"backend:([\w-]+)", str(equation.source_info.name_stack)):
            yield found[1]
        else:
            for inner in core.jaxprs_in_params(equation.params):
                yield from _scopes(inner)
