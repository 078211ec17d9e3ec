"""The weights that a run starts from, and those that it is measured with."""

import collections
import logging
import re

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh
from jaxtyping import Array

from relpos_jax import mesh as meshes
from relpos_jax.arrays import Params
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.transformer import owner_of_shared
from relpos_jax.model.weights import initial_weights, run_keys
from relpos_jax.runs.config import RunConfig
from relpos_jax.runs.folder import RunFolder
from relpos_jax.runs.origins import Origin, open_origin
from relpos_jax.runtime import RUN_ONCE
from relpos_jax.schemes.base import is_built_in

log = logging.getLogger(__name__)


def trained_weights(folder: RunFolder, config: RunConfig, model: ModelConfig, mesh: Mesh) -> tuple[int, Params]:
    """The step and weights of the checkpoint that `config.eval` names. A run of no steps has its origin's."""
    if config.train.steps:
        return folder.read_weights(model, mesh, config.eval.checkpoint)
    return 0, starting_weights(config, model, mesh)


def starting_weights(config: RunConfig, model: ModelConfig, mesh: Mesh) -> Params:
    """The origin's weights that fit `model`, on the mesh. Any others are new, as from scratch with the run's seed."""
    assert config.origin is not None
    origin = open_origin(config.origin.source, config.origin.revision)
    return fitting_weights(origin, model, mesh, config.train.seed)


def fitting_weights(origin: Origin, model: ModelConfig, mesh: Mesh, seed: int = 0) -> Params:
    wanted = flatten_dict(meshes.placed_weights(mesh, model), sep="/")
    old_kinds, new_kinds = _kinds_by_owner(origin.model), _kinds_by_owner(model)
    found, dropped = {}, []
    for name, x in origin.weights(mesh):
        owner = name.partition("/")[0]
        if name in wanted and x.shape == wanted[name].shape and old_kinds.get(owner) == new_kinds.get(owner):
            sharding = wanted[name].sharding
            found[name] = meshes.from_host(x, sharding) if isinstance(x, np.ndarray) else jax.device_put(x, sharding)
        else:
            dropped.append(name)

    if dropped:
        log.warning("These weights of %s are not used: %s.", origin.record.source, _in_short(dropped))
    if new := {name: shape for name, shape in wanted.items() if name not in found}:
        log.warning("These weights are not from %s, but new: %s.", origin.record.source, _in_short(list(new)))

        def draw() -> dict[str, Array]:
            weights_key, _ = run_keys(seed)
            every = flatten_dict(initial_weights(model, weights_key), sep="/")
            return meshes.constrain({name: every[name] for name in new}, new)

        found |= jax.jit(draw, compiler_options=RUN_ONCE)()
    return unflatten_dict(found, sep="/")


def _kinds_by_owner(model: ModelConfig) -> dict[str, object]:
    """Two schemes may give one name to weights that mean different things. So may ours and a user's of one kind."""
    schemes = {f"positions_{i}": model.layer(i).scheme for i in range(model.num_layers)}
    schemes |= {owner_of_shared(model, scheme): scheme for scheme in model.schemes}
    return {owner: (each.stands_in_for or each.kind, is_built_in(each)) for owner, each in schemes.items()}


def _in_short(names: list[str]) -> str:
    """With each name that several layers have given once."""
    counts = collections.Counter(re.sub(r"_\d+/", "_*/", name) for name in names)
    singles = {re.sub(r"_\d+/", "_*/", name): name for name in names}
    return ", ".join(f"{name} ({count} layers)" if count > 1 else singles[name] for name, count in counts.items())
