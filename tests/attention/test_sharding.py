"""The layer inside a caller's own parallelism and transformations."""

import functools
import itertools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import relpos_jax as rp
from tests.helpers import SCHEMES, assert_close, normal, random_variables

(X,) = normal(0, (2, 70, 2, 4))


def gradients(attend):
    return jax.jit(jax.grad(lambda variables, x: (attend(variables, x) ** 2).sum(), (0, 1)))


def by_vmap(attend, variables):
    return gradients(lambda variables, x: jax.vmap(attend, (None, 0))(variables, x[:, None]))(variables, X)


def by_shard_map(attend, variables):
    mesh = jax.make_mesh((2, 2), ("rows", "idle"), (AxisType.Auto,) * 2)
    return gradients(jax.shard_map(attend, mesh=mesh, in_specs=(P(), P("rows")), out_specs=P("rows")))(variables, X)


def by_partial_shard_map(attend, variables):
    mesh = jax.make_mesh((2, 2), ("rows", "tensor"), (AxisType.Auto,) * 2)
    mapped = jax.shard_map(attend, mesh=mesh, in_specs=(P(), P("rows")), out_specs=P("rows"), axis_names={"rows"})
    return gradients(mapped)(variables, X)


def on_a_mesh(kind, spec):
    def run(attend, variables):
        with jax.set_mesh(mesh := jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2)):
            return gradients(attend)(variables, jax.device_put(X, NamedSharding(mesh, spec)))

    return run


WAYS = {
    "vmap": by_vmap,
    "shard_map": by_shard_map,
    "shard_map over one axis": by_partial_shard_map,
    "auto axes": on_a_mesh(AxisType.Auto, P("a")),
    "explicit rows": on_a_mesh(AxisType.Explicit, P("a")),
    "explicit heads": on_a_mesh(AxisType.Explicit, P("a", None, "b")),
    "explicit, not split": on_a_mesh(AxisType.Explicit, P()),
}


def attend_to_itself(layer, variables, x):
    return layer.apply(variables, x, x, x, inputs=x.sum(2))


@functools.cache
def on_one_device(kind):
    reference = rp.RelativeAttention(SCHEMES[kind], backend="reference")
    variables = random_variables(reference, X, X, X, inputs=X.sum(2))
    return variables, gradients(functools.partial(attend_to_itself, reference))(variables, X)


def trials():
    """`make test` tries the CPU kernel in every way, and each other call in one. `make test-kernels` has the rest."""
    quick_way = {
        ("cpu", "shaw"): None,
        ("blockwise", "shaw"): "shard_map",
        ("auto", "t5"): "auto axes",
        ("cpu", "fox"): "explicit heads",
        ("auto", "fire"): "explicit heads",
        ("auto", "cope"): "shard_map over one axis",
    }
    for (call, quick), way in itertools.product(quick_way.items(), WAYS):
        yield pytest.param(*call, way, marks=() if quick in (None, way) else pytest.mark.kernels)


@pytest.mark.parametrize(("backend", "kind", "way"), list(trials()))
def test_gradients_are_those_of_one_device(backend, kind, way):
    variables, expected = on_one_device(kind)
    layer = rp.RelativeAttention(SCHEMES[kind], backend=backend)
    found = WAYS[way](functools.partial(attend_to_itself, layer), variables)
    assert_close(jax.tree.map(np.asarray, found), expected)
