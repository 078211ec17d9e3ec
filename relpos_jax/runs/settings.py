"""Settings as users give them: nested tables, which may be partial, and are laid over each other."""

import json
from collections.abc import Mapping
from typing import Any

from relpos_jax import options
from relpos_jax.errors import RelposError
from relpos_jax.model.config import LayerConfig, ModelConfig
from relpos_jax.schemes import registry
from relpos_jax.schemes.base import Scheme

Settings = dict[str, Any]

# The keys of these tables are names that users choose, so a dot in one is only a dot.
_TABLES_OF_NAMES = (("study", "variants"), ("study", "scheme_options"))


def merge(base: Mapping[str, object], overrides: Mapping[str, object]) -> Settings:
    """`overrides` laid over `base`."""
    merged = dict(base)
    for key, new in overrides.items():
        old = merged.get(key)
        if key == "scheme":
            new = merge_schemes(old, new)
        elif isinstance(old, Mapping) and isinstance(new, Mapping) and _is_of_the_same_type(old, new):
            new = merge(old, new)
        merged[key] = new
    return merged


def merge_schemes(old: Any, new: Any) -> Any:
    """A scheme of another kind keeps only the options that it has in common with the old one, as xPos keeps RoPE's."""
    old, new = _as_scheme_table(old), _as_scheme_table(new)
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return new
    is_the_same = new.get("kind") == old.get("kind") and (
        "built_in" not in new or registry.class_of(new) is registry.class_of(old)
    )
    if is_the_same or "kind" not in old or "kind" not in new:
        return merge(old, new)
    common = registry.common_options(registry.class_of(old), registry.class_of(new))
    return merge({name: old[name] for name in common if name in old}, new)


def as_given(value: object) -> Any:
    """In the types that JSON has. A scheme that is an object says no more than the table with the same words."""
    if isinstance(value, Scheme):
        return value.as_given()
    if isinstance(value, ModelConfig | LayerConfig):
        value = {name: getattr(value, name) for name in options.schema(type(value))}
    if isinstance(value, Mapping):
        return {key: as_given(each) for key, each in value.items()}
    return [as_given(each) for each in value] if isinstance(value, list | tuple) else options.to_plain(value)


def combine(first: Mapping[str, object], second: Mapping[str, object]) -> Settings:
    """Settings given together. A scheme keeps the options that came before its kind."""
    combined = dict(first)
    for key, new in second.items():
        old = combined.get(key)
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            new = combine(old, new)
        combined[key] = new
    return combined


def _as_scheme_table(scheme: object) -> object:
    """In `layers`, "model" is no kind."""
    return {"kind": scheme} if isinstance(scheme, str) and scheme != "model" else scheme


def _is_of_the_same_type(old: Mapping[str, object], new: Mapping[str, object]) -> bool:
    """As two of RoPE's scalings may not be."""
    tags = ("kind", "type", "rope_type")
    was, now = (next((table[tag] for tag in tags if tag in table), None) for table in (old, new))
    return None in (was, now) or was == now


def flatten(settings: Mapping[Any, object], prefix: str = "") -> Settings:
    """{"a": {"b": 1}} as {"a.b": 1}."""
    flat: Settings = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def nest(settings: Mapping[str, object], within: tuple[str, ...] = ()) -> Settings:
    """{"a.b": 1} as {"a": {"b": 1}}, at any depth. `within` is the path of `settings` itself."""
    nested: Settings = {}
    for key, value in settings.items():
        if not isinstance(key, str):
            raise RelposError(f"A key in {'.'.join(within) or 'the settings'} must be text, not {key!r}.")
        first, *rest = [key] if within in _TABLES_OF_NAMES else key.split(".")
        path = (*within, first, *rest)
        if isinstance(value, Mapping):
            value = nest(value, path)
        elif path[-2:] in (("model", "scheme"), ("layers", "scheme")):
            value = _as_scheme_table(value)
        elif path[-2:] == ("model", "layers") and isinstance(value, list):
            value = [nest(each, path) if isinstance(each, Mapping) else each for each in value]
        for part in reversed(rest):
            value = {part: value}
        nested = combine(nested, {first: value})
    return nested


def spell(value: object) -> str:
    """A value as `--set` takes it."""
    if value is None:
        return "none"
    return value if isinstance(value, str) else json.dumps(value)
