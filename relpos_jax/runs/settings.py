"""Settings as users give them: nested tables, which may be partial, and are laid over each other."""

import json
from collections.abc import Mapping
from typing import Any

from relpos_jax.errors import RelposError
from relpos_jax.schemes import registry

Settings = dict[str, Any]

# The keys of these tables are names that users choose, so a dot in one is only a dot.
_TABLES_OF_NAMES = (("study", "variants"), ("study", "scheme_options"))


def merge(base: Mapping[str, object], overrides: Mapping[str, object]) -> Settings:
    """`overrides` laid over `base`. A scheme of another kind replaces the old one with all its options,
    unless it stands in for that kind, as ReRoPE does for RoPE."""
    merged = dict(base)
    for key, new in overrides.items():
        old = merged.get(key)
        if key == "scheme":
            old, new = _as_scheme_table(old), _as_scheme_table(new)
        if isinstance(old, Mapping) and isinstance(new, Mapping) and _keeps_options(old, new):
            new = merge(old, new)
        merged[key] = new
    return merged


def of_a_run(stored: Settings) -> Settings:
    """The settings in a run's config.json."""
    settings = {key: value for key, value in stored.items() if key not in ("format_version", "corpus")}
    return settings | {"model": registry.as_saved(settings.get("model", {}))}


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
    return {"kind": scheme} if isinstance(scheme, str) else scheme


def _keeps_options(old: Mapping[str, object], new: Mapping[str, object]) -> bool:
    tags = ("kind", "type", "rope_type")
    was, now = (next((table[tag] for tag in tags if tag in table), None) for table in (old, new))
    return None in (was, now) or was == now or ("kind" in new and registry.stands_in(new, was))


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
        elif path == ("model", "scheme"):
            value = _as_scheme_table(value)
        for part in reversed(rest):
            value = {part: value}
        nested = combine(nested, {first: value})
    return nested


def spell(value: object) -> str:
    """A value as `--set` takes it."""
    if value is None:
        return "none"
    return value if isinstance(value, str) else json.dumps(value)
