"""RoPE, in each of the ways that a config.json spells it."""

import dataclasses
from typing import Any

from relpos_jax import options
from relpos_jax.errors import RelposError
from relpos_jax.options import Count
from relpos_jax.pretrained.stored import Options
from relpos_jax.schemes.base import Scheme
from relpos_jax.schemes.rope import RoPE
from relpos_jax.schemes.scaling import Scaling

_ORIGINAL = "original_max_position_embeddings"


def read_rope(given: Options, head_dim: int, length: int, base: float, share: float) -> RoPE:
    """`base` and the rotated `share` of a head hold unless the table of RoPE's options has its own."""
    older, newer = (given.get(name, dict | None, None) for name in ("rope_scaling", "rope_parameters"))
    table = {key: value for key, value in (older or newer or {}).items() if value is not None}
    base = table.pop("rope_theta", base)
    share = options.convert(table.pop("partial_rotary_factor", share), options.Share, "partial_rotary_factor")
    original = given.get(_ORIGINAL, Count | None, None)
    scaling = _read_scaling(table, length, original)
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
    elif kind != "linear":
        table = {_ORIGINAL: original, "factor": length / original} | table
    return Scaling.from_plain({"type": kind} | table, "rope_scaling")


def write_rope(scheme: Scheme, length: int) -> dict[str, Any]:
    """In the spelling that every version of transformers reads. Any other scheme gets a plain RoPE."""
    scaling, table = scheme.rope_scaling(), None
    if scaling:
        given = [field.name for field in dataclasses.fields(scaling) if getattr(scaling, field.name) != field.default]
        table = {"rope_type" if name == "type" else name: options.to_plain(getattr(scaling, name)) for name in given}
        if scaling.type == "dynamic":
            length = table.pop(_ORIGINAL)
        if scaling.type == "linear":  # For these two, a config has the length before stretching.
            length = round(length / scaling.factor)
    return {"max_position_embeddings": length, "rope_theta": getattr(scheme, "base", RoPE.base), "rope_scaling": table}
