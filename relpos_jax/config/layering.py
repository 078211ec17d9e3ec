"""Lays settings over each other. As users give them they are nested tables, which may be partial."""

import itertools
import json
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from relpos_jax import options
from relpos_jax.errors import RelposError
from relpos_jax.model.config import LayerConfig, ModelConfig
from relpos_jax.schemes import registry
from relpos_jax.schemes.base import Scheme

Settings = dict[str, Any]

# The keys of these tables are names that users choose, so a dot in one is only a dot.
_TABLES_OF_NAMES = (("study", "variants"), ("study", "scheme_options"))


class Defaults(NamedTuple):
    """An earlier release had these default `settings`, and went `without` these training defaults of schemes."""

    settings: Settings
    without: Collection[str] = ()


def merge(base: Mapping[str, object], overrides: Mapping[str, object]) -> Settings:
    """Lays `overrides` over `base`."""
    merged = dict(base)
    for key, new in overrides.items():
        old = merged.get(key)
        if key == "scheme":
            new = merge_schemes(old, new)
        elif key == "data" and isinstance(old, Mapping) and isinstance(new, Mapping):
            if "source" in new or new.get("mixture") not in (None, "none"):  # Either takes the place of the other.
                old = {name: value for name, value in old.items() if name not in ("source", "mixture")}
            new = merge(old, new)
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
    """Converts a value to the types that JSON has. A scheme becomes the table of the options that it was given."""
    if isinstance(value, Scheme):
        return value.as_given()
    if isinstance(value, ModelConfig | LayerConfig):
        value = {name: getattr(value, name) for name in options.schema(type(value))}
    if isinstance(value, Mapping):
        return {key: as_given(each) for key, each in value.items()}
    return [as_given(each) for each in value] if isinstance(value, list | tuple) else options.to_plain(value)


def settings_of_a_run(stored: Settings) -> Settings:
    """Returns the resolved settings in a run's config.json, without the records that lie beside them."""
    records = ("format_version", "corpus", "batches", "rules", "given", "check_lengths")
    return {key: value for key, value in stored.items() if key not in records}


def combine(first: Mapping[str, object], second: Mapping[str, object]) -> Settings:
    """Joins settings that were given together. Unlike in `merge`, a scheme keeps options that came before its kind."""
    combined = dict(first)
    for key, new in second.items():
        old = combined.get(key)
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            new = combine(old, new)
        combined[key] = new
    return combined


def _as_scheme_table(scheme: object) -> object:
    """Turns a bare kind into a table. In `layers`, "model" means the model's scheme, and is no kind."""
    return {"kind": scheme} if isinstance(scheme, str) and scheme != "model" else scheme


def _is_of_the_same_type(old: Mapping[str, object], new: Mapping[str, object]) -> bool:
    """Tables of different types, such as two of RoPE's scalings, replace each other and are not merged."""
    tags = ("kind", "type", "rope_type")
    was, now = (next((table[tag] for tag in tags if tag in table), None) for table in (old, new))
    return None in (was, now) or was == now


def flatten(settings: Mapping[Any, object], prefix: str = "") -> Settings:
    """Turns {"a": {"b": 1}} into {"a.b": 1}."""
    flat: Settings = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def nest(settings: Mapping[str, object], within: tuple[str, ...] = ()) -> Settings:
    """Turns {"a.b": 1} into {"a": {"b": 1}}, at any depth. `within` is the path of `settings` itself."""
    nested: Settings = {}
    for key, value in settings.items():
        if not isinstance(key, str):
            raise RelposError(f"A key in {'.'.join(within) or 'the settings'} must be text, not {key!r}.")
        first, *rest = [key] if within in _TABLES_OF_NAMES else key.split(".")
        path = (*within, first, *rest)
        if ("data", "mixture") in itertools.pairwise(path[:-1]):
            raise RelposError('Give data.mixture as one table, as in data.mixture={"books/" = 3, "code.jsonl" = 1}.')
        if path[-2:] == ("data", "mixture") and isinstance(value, Mapping):
            # Pairs keep a dot in a file's name whole, and make one mixture replace another.
            value = [[options.to_plain(source), share] for source, share in value.items()]
        elif isinstance(value, Mapping):
            value = nest(value, path)
        elif path[-2:] in (("model", "scheme"), ("layers", "scheme")):
            value = _as_scheme_table(value)
        elif path[-2:] == ("train", "optimizer") and isinstance(value, str):
            value = {"kind": value}
        elif path[-2:] == ("model", "layers") and isinstance(value, list):
            value = [nest(each, path) if isinstance(each, Mapping) else each for each in value]
        for part in reversed(rest):
            value = {part: value}
        nested = combine(nested, {first: value})
    return nested


def spell(value: object) -> str:
    """Writes a value as `--set` takes it."""
    if value is None:
        return "none"
    return value if isinstance(value, str) else json.dumps(value)


def lay_over(base: Settings, given: Settings) -> Settings:
    """Merges a model's settings. A layer keeps what its entry leaves out, and its scheme starts from the model's."""
    merged = merge(base, given)
    if not _are_tables(merged.get("layers")):
        return merged
    old = base["layers"] if _are_tables(base.get("layers")) else [{}]
    new = given.get("layers", [{}])
    depth = options.convert(merged.get("num_layers", ModelConfig.num_layers), int, "model.num_layers")
    period = max(min(math.lcm(len(old), len(new)), depth), len(old), len(new))

    def layer(old: Settings, new: Settings) -> Settings:
        if old.get("scheme") == base.get("scheme"):  # It was the model's scheme, spelt out, and stays so.
            old = old | {"scheme": merged["scheme"]}
        own = merge(old, new)
        if isinstance(own.get("scheme"), Mapping):
            own["scheme"] = merge_schemes(merged["scheme"], own["scheme"])
        return own

    return merged | {"layers": [layer(old[i % len(old)], new[i % len(new)]) for i in range(period)]}


def _are_tables(layers: Any) -> bool:
    return isinstance(layers, list) and bool(layers) and all(isinstance(each, Mapping) for each in layers)


def scheme_tables(model: Settings) -> Iterator[Settings]:
    """Yields the table of the model's scheme, and those of its layers' schemes."""
    holders = [model, *(model["layers"] if _are_tables(model.get("layers")) else ())]
    return (each["scheme"] for each in holders if isinstance(each.get("scheme"), dict))


def add_training_defaults(model: Settings, but: Collection[str]) -> None:
    """Gives each scheme the options for a fair trial that it has not been given."""
    sizes = {name: model[name] for name in ("d_model", "scale_embeddings", "init_std") if name in model}
    embedding_size = options.build(ModelConfig, sizes | {"scheme": "none", "head_dim": 2}, "model").embedding_size
    for table in scheme_tables(model):
        if cls := registry.class_of(table):
            defaults = registry.training_defaults(cls, embedding_size)
            table |= {name: value for name, value in defaults.items() if name not in table and name not in but}


def check_takes_effect(given: Settings, before: Settings, model: ModelConfig) -> None:
    """Refuses a `scheme` or a `window` that every entry of `layers` overrules."""
    was = {"scheme": Scheme.from_plain(before["scheme"], "model.scheme"), "window": before.get("window")}
    changed = [key for key in was if key in given and getattr(model, key) != was[key]]
    if "window" in changed and model.window not in [each.window for each in model.period]:
        raise RelposError(f"model.window = {spell(model.window)} has no effect: each of model.layers has its own.")
    if "scheme" in changed and not any(_has_options_of(each, model.scheme, given["scheme"]) for each in model.schemes):
        raise RelposError("model.scheme has no effect: each of model.layers has its own. Set it there.")


def _has_options_of(used: Scheme, scheme: Scheme, given: object) -> bool:
    own = options.schema(type(scheme))
    shared = own if type(used) is type(scheme) else registry.common_options(type(scheme), type(used))
    names = [name for name in own if isinstance(given, Mapping) and name in given]
    return bool(shared) and all(name in shared and getattr(used, name) == getattr(scheme, name) for name in names)


def check_keeps_scaling(given: Settings, trained: ModelConfig, model: ModelConfig) -> None:
    """Refuses a new type of scaling, since it would replace the one that the weights need, unless that is meant."""
    on_purpose = [flatten(table).get("scaling.replaces") for table in scheme_tables(given)]
    for i in range(min(trained.num_layers, model.num_layers)):
        old, new = (each.layer(i).scheme.rope_scaling() for each in (trained, model))
        if old and new and old.type != new.type and old.type not in on_purpose:
            raise RelposError(
                f"The weights were trained with a {old.type} scaling of {old.factor:g}, and the {new.type} scaling "
                f'would take its place, not add to it. To replace it on purpose, put replaces = "{old.type}" in the '
                "new scaling's table."
            )
