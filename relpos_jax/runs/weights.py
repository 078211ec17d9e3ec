"""Carries a base model's weights over to the model that a run trains or measures."""

import functools
import logging
import re
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh
from jaxtyping import Array

from relpos_jax import sharding
from relpos_jax.arrays import Params
from relpos_jax.config.schema import paired_schemes, takes_over
from relpos_jax.errors import RelposError, printable
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.transformer import owner_of_shared
from relpos_jax.model.weights import initial_weights, run_keys
from relpos_jax.runs.base_models import BaseModel, weights_by_name
from relpos_jax.runtime import RUN_ONCE
from relpos_jax.schemes.base import Scheme

log = logging.getLogger(__name__)


class NeedsTraining(RelposError):
    """A model has weights that its base model has no values for."""


def weights_to_measure(base: BaseModel, model: ModelConfig, mesh: Mesh) -> Params:
    """Loads a base model's weights, if `model` needs no others."""
    if new := _in_short(weights_by_name(model), but=_origins(base.model, model)):
        raise NeedsTraining(f"{printable(base.record.source)} has no values for {new}, so they need training.")
    return carry_over(base.weights(mesh), base.model, model, mesh, is_only_measured=True)


def measured_dtype(model: ModelConfig, name: str, ndim: int) -> str:
    """A Transformer's matrices are held in the model's dtype, to which each product would round them anyway."""
    return model.dtype if ndim > 1 and model.is_a_transformer and not name.startswith("positions_") else "float32"


def weights_to_train(base: BaseModel, model: ModelConfig, mesh: Mesh, seed: int) -> Params:
    """Loads a base model's weights, draws any others from `seed`, and warns of all that is not taken."""
    origins, source = _origins(base.model, model), base.record.source
    if dropped := _in_short(weights_by_name(base.model), but={origin.name for origin in origins.values()}):
        log.warning("These weights of %s are not used: %s.", source, dropped)
    if new := _in_short(weights_by_name(model), but=origins):
        log.warning("These weights are not from %s, but new: %s.", source, new)
    if base.dropout and not (model.dropout or model.attention_dropout):
        rates = ", ".join(f"{name} = {rate}" for name, rate in base.dropout.items())
        log.warning(
            f"The dropout in the config of {source} ({rates}) is not taken, since ours acts in other places. "
            "Training has none unless you set model.dropout or model.attention_dropout."
        )
    return carry_over(base.weights(mesh), base.model, model, mesh, seed)


class _Origin(NamedTuple):
    """A weight starts from the trained one `name`. `resize` fits that, given the values that would be drawn."""

    name: str
    resize: Callable[[Array, Array], Array | None] | None = None


def carry_over(
    weights: Iterable[tuple[str, np.ndarray | Array]],
    trained: ModelConfig,
    model: ModelConfig,
    mesh: Mesh,
    seed: int = 0,
    is_only_measured: bool = False,
) -> Params:
    """Places the `trained` model's weights that apply to `model` on the mesh, and draws any others from `seed`."""
    wanted, origins = flatten_dict(sharding.placed_weights(mesh, model), sep="/"), _origins(trained, model)
    to_draw = {name: shape for name, shape in wanted.items() if name not in origins or origins[name].resize}

    def draw() -> dict[str, Array]:
        every = flatten_dict(initial_weights(model, run_keys(seed)[0]), sep="/")
        return sharding.constrain({name: every[name] for name in to_draw}, to_draw)

    found = jax.jit(draw, compiler_options=RUN_ONCE)() if to_draw else {}
    for old_name, stored in weights:
        dtype = jnp.dtype(measured_dtype(model, old_name, stored.ndim) if is_only_measured else "float32")
        x = np.ascontiguousarray(stored, dtype) if isinstance(stored, np.ndarray) else stored.astype(dtype)
        for copies, name in enumerate(name for name, origin in origins.items() if origin.name == old_name):
            placed, resize = wanted[name].sharding, origins[name].resize
            if resize:
                found[name] = jax.jit(resize, out_shardings=placed)(x, found[name])
            elif isinstance(x, np.ndarray):
                found[name] = sharding.from_host(x.copy() if copies else x, placed)
            else:  # A step gives up its weights' buffers, so no two may share one.
                found[name] = jax.device_put(x.copy() if copies else x, placed)
    return unflatten_dict(found, sep="/")


def _origins(trained: ModelConfig, model: ModelConfig) -> dict[str, _Origin]:
    """Maps each weight of `model` to the trained weight that it starts from, if there is one."""
    old, new = weights_by_name(trained), weights_by_name(model)
    origins = {name: _Origin(name) for name in new if name in old and not name.startswith("positions_")}
    if "unembedding" in new and trained.tie_embeddings:
        origins["unembedding"] = _Origin("embedding")

    def link(owner: str, scheme: Scheme, old_owners: list[str], old_scheme: Scheme) -> None:
        for name in (name for name in new if name.startswith(f"{owner}/") and name not in origins):
            own = name.partition("/")[2]
            for old_name in (each for old_owner in old_owners if (each := f"{old_owner}/{own}") in old):
                resize = functools.partial(scheme.resized, own, old_scheme)
                if scheme == old_scheme and old[old_name].shape == new[name].shape:
                    origins[name] = _Origin(old_name)
                elif jax.eval_shape(resize, old[old_name], new[name]) is not None:
                    origins[name] = _Origin(old_name, resize)

    for i, scheme, old_scheme in paired_schemes(model, trained):
        if takes_over(scheme, old_scheme):
            old_shared = owner_of_shared(trained, old_scheme)
            link(f"positions_{i}", scheme, [f"positions_{i}", old_shared], old_scheme)
            link(owner_of_shared(model, scheme), scheme, [old_shared], old_scheme)
    return origins


def _in_short(names: Iterable[str], but: Container[str]) -> str:
    """Lists the weights that are not in `but`, and gives a name that several layers share only once."""
    alike: dict[str, list[str]] = {}
    for name in (name for name in names if name not in but):
        alike.setdefault(re.sub(r"_\d+/", "_*/", name), []).append(name)
    return ", ".join(f"{name} ({len(own)} layers)" if own[1:] else own[0] for name, own in alike.items())
