"""Reads and writes RoPE, in each of the ways that a config.json spells it."""

import dataclasses
from typing import Any

import numpy as np

from relpos_jax import options
from relpos_jax.errors import RelposError
from relpos_jax.options import Count
from relpos_jax.pretrained.stored import Options
from relpos_jax.schemes.base import Scheme
from relpos_jax.schemes.rope import RoPE
from relpos_jax.schemes.scaling import Scaling

_ORIGINAL = "original_max_position_embeddings"

# These scalings do not name the length that they stretch, so a config's own length is that one.
_WITH_NO_LENGTH = ("linear", "proportional")


def read_rope(given: Options, head_dim: int, length: int, base: float, share: float) -> RoPE:
    """Reads RoPE. `base` and the rotated `share` of a head hold unless the table of RoPE's options has its own."""
    older, newer = (given.get(name, dict | None, None) for name in ("rope_scaling", "rope_parameters"))
    table = {key: value for key, value in (older or newer or {}).items() if value is not None}
    base = table.pop("rope_theta", base)
    share = options.convert(table.pop("partial_rotary_factor", share), options.Share, "partial_rotary_factor")
    original = given.get(_ORIGINAL, Count | None, None)
    scaling = _read_scaling(table, length, original)
    if (
        scaling and scaling.type == "proportional"
    ):  # It pairs the features of the whole head, and turns a share of them.
        return RoPE(base=base, scaling=dataclasses.replace(scaling, partial_rotary_factor=share))
    return RoPE(base=base, rotary_dim=None if share == 1 else int(head_dim * share), scaling=scaling)


def _read_scaling(table: dict[str, Any], length: int, original: int | None) -> Scaling | None:
    kind = table.pop("rope_type", table.pop("type", "default"))
    table.pop("finetuned", None)  # YaRN's authors note this in their checkpoints.
    original = original or options.convert(table.get(_ORIGINAL, length), Count, _ORIGINAL)
    table.pop(_ORIGINAL, None)
    if kind == "default":
        if table:
            raise RelposError(f"RoPE has no scaling, and so no use for {', '.join(table)}.")
        return None
    if kind == "dynamic":
        table[_ORIGINAL] = length
    elif kind not in _WITH_NO_LENGTH:
        table = {_ORIGINAL: original, "factor": length / original} | table
    return Scaling.from_plain({"type": kind} | table, "rope_scaling")


def write_rope(scheme: Scheme, length: int) -> dict[str, Any]:
    """Spells RoPE so that transformers 4 and 5 read it alike. Any other scheme gets a plain RoPE."""
    written = {"max_position_embeddings": length, "rope_theta": getattr(scheme, "base", RoPE.base)}
    if (scaling := scheme.rope_scaling()) is None:
        return written | {"rope_scaling": None}
    if scaling.type == "longrope":  # Version 4 looks for its length outside the table, and infers a factor from that.
        written[_ORIGINAL] = scaling.original_max_position_embeddings
        if scaling.factor != length / written[_ORIGINAL]:
            scaling = with_its_gain(scaling)
    given = [field.name for field in dataclasses.fields(scaling) if getattr(scaling, field.name) != field.default]
    table = {"rope_type" if name == "type" else name: options.to_plain(getattr(scaling, name)) for name in given}
    if scaling.type == "dynamic":  # Here too, a config has the length before stretching.
        written["max_position_embeddings"] = table.pop(_ORIGINAL)
    if scaling.type in _WITH_NO_LENGTH:
        written["max_position_embeddings"] = round(length / scaling.factor)
    return written | {"rope_scaling": table}


def with_its_gain(scaling: Scaling) -> Scaling:
    """Returns the same scaling, with LongRoPE's gain on q and k spelt out."""
    if scaling.type != "longrope":
        return scaling
    _, gain = scaling.stretch(np.ones(len(scaling.short_factor or ())), RoPE.base, 1)
    return dataclasses.replace(scaling, attention_factor=gain)
