"""Puts a model's matrices, once for a whole text, in the form in which each token reads them fastest."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from relpos_jax.arrays import Params, Variables
from relpos_jax.model.linear import TRANSPOSED, is_on_one_cpu
from relpos_jax.model.transformer import Transformer

# This collection has fields for the model's `Readout`.
READOUT = "readout"

# Transposing costs about as much as it saves in half so many tokens. The copy is held beside the weights.
_LEAST_STEPS_TO_TRANSPOSE, _MOST_BYTES_TO_TRANSPOSE = 24, 2**31


def for_decoding(model: Any, variables: Variables, rows: int, steps: int) -> Variables:
    """Returns variables that give the same logits.

    Matrices and their biases are rounded to the model's dtype, as each product would do again. For several rows on a
    CPU the matrices are transposed, as `match_rows` takes them.
    """
    if type(model) is not Transformer:
        return variables
    params, dtype = flatten_dict(variables["params"]), jnp.dtype(model.config.dtype)
    own = {path: x for path, x in params.items() if path[0].startswith("layer_") and (*path[:-1], "kernel") in params}
    own[READOUT,] = params["embedding" if model.config.tie_embeddings else "unembedding",]
    if wider := {path: x for path, x in own.items() if x.dtype.itemsize > dtype.itemsize}:
        own |= _rounded(wider, dtype)
    found: dict[str, Params] = {READOUT: {"unembedding": own.pop((READOUT,))}, "params": unflatten_dict(params | own)}

    kernels = {path: x for path, x in own.items() if path[-1] == "kernel"}
    fits = sum(x.size for x in kernels.values()) * dtype.itemsize <= _MOST_BYTES_TO_TRANSPOSE
    if rows > 1 and steps >= _LEAST_STEPS_TO_TRANSPOSE and fits and is_on_one_cpu():
        found[TRANSPOSED] = unflatten_dict(_transposed(kernels))
    return {**variables, **found}


@functools.partial(jax.jit, static_argnums=1)
def _rounded(weights: Any, dtype: jnp.dtype) -> Any:
    return jax.tree.map(lambda x: x.astype(dtype), weights)


@jax.jit
def _transposed(matrices: Any) -> Any:
    return jax.tree.map(jnp.transpose, matrices)
