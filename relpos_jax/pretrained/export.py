"""Writes a model as a folder that transformers opens.

Each family writes the nearest config.json that it can, and reads it back. What then differs from the model either
has an exact rewriting of the weights, or stands in the way.
"""

import dataclasses
import json
import math
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict

from relpos_jax import options, scopes
from relpos_jax.arrays import Params
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.errors import RelposError, needs_extra
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.weights import weight_shapes
from relpos_jax.pretrained import companions
from relpos_jax.pretrained.checkpoint import FAMILIES
from relpos_jax.pretrained.companions import Files
from relpos_jax.pretrained.family import Json, Link
from relpos_jax.pretrained.rope import with_its_gain
from relpos_jax.pretrained.stored import Options
from relpos_jax.schemes.alibi import ALiBi, paper_slopes
from relpos_jax.schemes.learned import Learned
from relpos_jax.schemes.none import NoPositions
from relpos_jax.schemes.rope import RoPE
from relpos_jax.scopes import Scope

# A subclass of one of these may compute anything, so only the exact classes can be exported.
_SCHEMES = (RoPE, ALiBi, Learned, NoPositions)

# These settings change no logit of one pass over one document.
_IDLE = {"memory_length", "dropout", "attention_dropout", "init_std", "dtype"}
_IDLE_IN_A_SCHEME = {"shared", "per_document", "max_length", "built_in"}

_BIASES = ("qkv_bias", "out_bias", "ff_bias", "norm_bias")
_OF_Q_AND_K = ("scale", "scheme.interleaved")
_BYTES_IN_A_FILE = 4 << 30
_LONGEST, _THROUGH_A_WINDOW = "max_position_embeddings", 2**16


class _Fit(NamedTuple):
    """Holds a family's nearest model, and the settings in which it differs, by their values in ours."""

    model_type: str
    written: Json
    theirs: ModelConfig
    obstacles: Json
    rewritten: list[str]


def export(config: ModelConfig, params: Params, length: int, tokenizer: Tokenizer, base: Files, folder: Path) -> None:
    """Writes the model, with the files that its `base` model came with. The folder appears whole, or not at all."""
    with needs_extra("pretrained", "Exporting a model"):
        from safetensors import SafetensorError
        from safetensors.numpy import save_file
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise RelposError(f"{folder} is not empty. Export to a new folder.")
    longest = _longest_text(config, length, base)
    files = companions.of_a_run(tokenizer, base, longest)
    fit = _best_fit(config, length, base, files.get("tokenizer.json"))
    weights = _rewritten(config, fit, flatten_dict(params, sep="/"))
    dtype = max((x.dtype for x in weights.values() if x.ndim > 1), key=lambda each: each.itemsize)
    named = {"model_type": fit.model_type, "architectures": [FAMILIES[fit.model_type].architecture]}
    written = named | fit.written | companions.read(files, "config.json") | {"dtype": str(dtype)}
    if written.get(_LONGEST) == length:
        written[_LONGEST] = longest
    files["config.json"] = json.dumps(written, indent=2)

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".export-") as scratch:
        (draft := Path(scratch, "model")).mkdir()
        places: dict[str, str] = {}
        for number, tensors in enumerate(_in_files(_as_theirs(fit, weights)), 1):
            try:
                save_file(tensors, draft / (name := f"model-{number:05d}.safetensors"), {"format": "pt"})
            except SafetensorError as error:
                raise RelposError(f"The weights could not be written to {folder}: {error}") from None
            places |= dict.fromkeys(tensors, name)
        if number == 1:
            shutil.move(draft / name, draft / "model.safetensors")
        else:
            files["model.safetensors.index.json"] = json.dumps({"metadata": {}, "weight_map": places}, indent=2)
        for name, text in files.items():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_text(text, "utf-8")
        draft.replace(folder)


def _longest_text(config: ModelConfig, length: int, base: Files) -> int:
    """Returns the length at which other programs should cut a text. A model that has filled its window reads on."""
    if length != config.widest_window:
        return length
    return max(length, companions.read(base, "config.json").get(_LONGEST, _THROUGH_A_WINDOW))


def _best_fit(config: ModelConfig, length: int, base: Files, tokenizer: str | None) -> _Fit:
    """Picks among the families under which transformers would keep this tokenizer. The base model's wins a tie."""
    fits, own = [], companions.read(base, "config.json").get("model_type")
    for model_type in sorted(FAMILIES, key=lambda name: name != own):
        try:
            fits.append(_fit(config, length, model_type))
        except RelposError:  # It cannot even come near, as with heads that do not divide its width.
            continue
    fits.sort(key=lambda fit: ("scheme.kind" in fit.obstacles, len(fit.obstacles), len(fit.rewritten)))
    best = next(fit for fit in fits if not tokenizer or FAMILIES[fit.model_type].keeps_tokenizer(tokenizer))
    if "scheme.kind" in best.obstacles:
        raise RelposError(f"No family of transformers that we write has model.scheme.kind = {config.kind}.")
    if best.obstacles:
        listed = ", ".join(f"model.{key} = {json.dumps(value)}" for key, value in best.obstacles.items())
        raise RelposError(f"No family of transformers fits this model. The nearest, {best.model_type}, lacks {listed}.")
    return best


def _fit(config: ModelConfig, length: int, model_type: str) -> _Fit:
    family, nearest = FAMILIES[model_type], config
    if config.scale_embeddings != family.table.get("scale_embeddings", False):
        nearest = dataclasses.replace(config, tie_embeddings=False)  # Only the input's copy takes the scale.
    written = family.write(nearest, length)
    theirs, _ = family.read(Options(json.loads(json.dumps(written))))
    obstacles, rewritten = {}, []
    their_facts = _facts(theirs)
    for key, ours in _facts(nearest).items():
        other = their_facts.get(key)
        if ours != other and not (isinstance(ours, float) and isinstance(other, float) and math.isclose(ours, other)):
            is_plain_q = not (config.qk_norm or config.clip_qkv)
            if key == "scale_embeddings" or (key in _BIASES and other) or (key in _OF_Q_AND_K and is_plain_q):
                rewritten.append(key)
            else:
                obstacles[key] = ours
    return _Fit(model_type, written, theirs, obstacles, rewritten)


def _facts(config: ModelConfig) -> Json:
    """Returns every setting that the model computes with, with nothing left to a default."""
    fields = scopes.select(config, {Scope.WEIGHTS, Scope.WEIGHTS_AND_USE})
    facts = {key: value for key, value in fields.items() if key not in (*_IDLE, "scheme", "layers")}
    facts |= {"head_dim": config.head_size, "num_kv_heads": config.kv_heads, "d_ff": config.ff_width}
    facts |= {"scale": config.context(1, 1).scale, "norm_bias": config.norm_bias and config.norm_type == "layer"}
    layers = [config.layer(i) for i in range(config.num_layers)]
    schemes = [each.scheme for each in layers] + ([] if config.is_relative else [config.scheme])
    tables = [_scheme_facts(config, each) for each in schemes]
    for name in dict.fromkeys(name for table in tables for name in table):
        facts[f"scheme.{name}"] = _once([table.get(name) for table in tables])
    return facts | {"window": _once([each.window for each in layers])}


def _scheme_facts(config: ModelConfig, scheme: Any) -> Json:
    table = {name: options.to_plain(getattr(scheme, name)) for name in options.schema(type(scheme))}
    if "scaling" in table and (scaling := scheme.rope_scaling()):
        table["scaling"] = options.to_plain(with_its_gain(scaling))
    usual = {"rotary_dim": config.head_size, "slopes": paper_slopes(config.num_heads).tolist()}
    table = {name: None if x == usual.get(name) else x for name, x in table.items() if name not in _IDLE_IN_A_SCHEME}
    return {"kind": scheme.kind if type(scheme) in _SCHEMES else None, **table}


def _once(values: list[object]) -> object:
    """Returns the layers' values, or the one that they all have."""
    return values[0] if values.count(values[0]) == len(values) else values


def _rewritten(config: ModelConfig, fit: _Fit, ours: dict[str, Any]) -> dict[str, Any]:
    """Returns the weights with which `fit.theirs` gives the logits of `config`."""
    theirs, weights = fit.theirs, dict(ours)
    if "scale_embeddings" in fit.rewritten:
        weights.setdefault("unembedding", ours["embedding"])
        weights["embedding"] = np.float32(ours["embedding"]) * config.d_model ** (config.scale_embeddings - 0.5)
    for name in ours:
        *layer, projection, _ = ["", *name.split("/")]
        if projection == "query" and "scale" in fit.rewritten:
            weights[name] = np.float32(weights[name]) * (config.context(1, 1).scale / theirs.context(1, 1).scale)
        if projection in ("query", "key") and "scheme.interleaved" in fit.rewritten:
            scheme = config.layer(int(layer[-1].removeprefix("layer_"))).scheme
            weights[name] = _pairs_in_halves(np.asarray(weights[name]), config.head_size, scheme)
    # A bias that we lack is zeros, and a table of positions keeps only the rows that trained.
    shapes = flatten_dict(weight_shapes(theirs), sep="/")
    return {name: weights.get(name, np.zeros(x.shape, np.float32))[: x.shape[0]] for name, x in shapes.items()}


def _pairs_in_halves(x: np.ndarray, head_size: int, scheme: Any) -> np.ndarray:
    """Reorders each head's outputs, from RoPE's pairs (2m, 2m + 1) to (m, m + rotary_dim / 2)."""
    rotated = (scheme.rotary_dim or head_size) if getattr(scheme, "interleaved", False) else 0
    order = np.r_[0:rotated:2, 1:rotated:2, rotated:head_size]
    return x.reshape(*x.shape[:-1], -1, head_size)[..., order].reshape(x.shape)


def _as_theirs(fit: _Fit, weights: dict[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    family = FAMILIES[fit.model_type]
    links = [link._replace(theirs=family.prefix + link.theirs) for link in family.links(fit.theirs)]
    for link in links + ([] if fit.theirs.tie_embeddings else [Link(family.heads[0], ("unembedding",))]):
        parts = [np.asarray(weights[name]) for name in link.ours]
        groups = [part.reshape(*part.shape[:-1], link.groups, -1) for part in parts]
        x = (np.stack(groups, axis=-2) if groups[1:] else parts[0]).reshape(*parts[0].shape[:-1], -1)
        x = x - np.float32(link.plus) if link.plus else x
        yield link.theirs, np.ascontiguousarray(x.T if link.is_transposed else x)


def _in_files(tensors: Iterator[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    """Groups the tensors into files, so that the host holds only one file's worth at a time."""
    held: dict[str, np.ndarray] = {}
    for name, x in tensors:
        if held and sum(each.nbytes for each in (x, *held.values())) > _BYTES_IN_A_FILE:
            yield held
            held = {}
        held[name] = x
    yield held
