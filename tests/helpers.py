"""What several test files share."""

import dataclasses
import json
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.model.weights import weight_shapes

ROOT = Path(__file__).parents[1]
VECTORS = ROOT / "tests" / "reference_vectors"

# Every relative scheme that can have memory, each set so that its table ends, or it bends, within a dozen keys.
SCHEMES = {
    "shaw": rp.Shaw(left=3, right=2),
    "xl": rp.TransformerXL(),
    "t5": rp.T5(num_buckets=8, max_distance=6),
    "alibi": rp.ALiBi(learned=True),
    "rope": rp.RoPE(),
    "none": rp.NoPositions(),
    "kerple": rp.KERPLE(),
    "sandwich": rp.Sandwich(sinusoid_dim=8),
    "fire": rp.FIRE(hidden_dim=4, threshold=5),
    "xpos": rp.XPos(decay_length=4),
    "fox": rp.ForgettingTransformer(),
    "cope": rp.CoPE(num_positions=4),
    "deberta": rp.DeBERTa(max_distance=8, num_buckets=4),
    "rerope": rp.ReRoPE(max_distance=3, leak_factor=4, log_length=3),
}
TWO_SIDED = [kind for kind, scheme in SCHEMES.items() if not scheme.needs_causal_mask]
WITH_SINKS = [
    kind
    for kind, scheme in SCHEMES.items()
    if not any(map(scheme.overrides, ("transform_far", "bias_keys", "rewrite_scores")))
]
ON_EVERY_KERNEL = [kind for kind in WITH_SINKS if kind != "deberta"]  # A GPU or a TPU takes no table of queries.
WITH_EVERY_HOOK = ["shaw", "xl", "rope", "fox", "cope", "deberta", "rerope"]  # Each hook is used by one of these.


_STATIC = ("deterministic", "method", "mutable")
# An eager call compiles a hundred small programs, and these compile one.
apply = jax.jit(lambda module, *x, **named: module.apply(*x, **named), static_argnums=0, static_argnames=_STATIC)
scan = jax.jit(rp.scan_segments, static_argnums=(0, 4))


def only_quick(quick, every):
    """Returns each case as a parameter. `make test` runs the quick ones, and `make test-jobs` the rest."""
    return [pytest.param(case, marks=() if case in quick else pytest.mark.exhaustive) for case in every]


def unpack(fixture, folder):
    """What a release stored, from its archive in tests/formats."""
    with tarfile.open(ROOT / "tests" / "formats" / f"{fixture}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def load_vectors(name):
    arrays = dict(np.load(VECTORS / f"{name}.npz"))
    return arrays, json.loads(str(arrays.pop("meta")))


def normal(seed, *shapes):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def random_variables(module, *arrays, seed=0, **named):
    """Random values for every parameter, because one that starts at zero would hide a fault."""
    return _random_like(jax.eval_shape(lambda: module.init(jax.random.key(0), *arrays, **named)), seed)


def _random_like(shapes, seed=0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: rng.normal(0, 0.4, x.shape).astype(np.float32), shapes)


def tiny_model(scheme, **options):
    """A model, and random variables for it. Models that differ only in what they see share one trace for the shapes."""
    sizes = {"vocab_size": 11, "num_layers": 2, "d_model": 8, "num_heads": 2}
    config = rp.ModelConfig(scheme=scheme, **(sizes | options))
    shapes = weight_shapes(dataclasses.replace(config, window=None, memory_length=0, backend="auto"))
    return rp.Transformer(config), {"params": _random_like(shapes)}


def random_tokens(batch, length, seed=0):
    return np.random.default_rng(seed).integers(0, 11, (batch, length), dtype=np.int32)


def assert_close(actual, expected, tolerance=1e-4):
    """Every leaf is finite and within an absolute tolerance."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), e in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        a, e = np.asarray(a, np.float64), np.asarray(e, np.float64)
        np.testing.assert_allclose(a, e, rtol=0, atol=tolerance, equal_nan=False, err_msg=str(path))
