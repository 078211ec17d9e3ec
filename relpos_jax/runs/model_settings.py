"""How the settings under `model` are laid over a model, so that none of its options is lost and none of theirs idle."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from relpos_jax import options
from relpos_jax.errors import RelposError
from relpos_jax.model.config import ModelConfig
from relpos_jax.runs.settings import Settings, flatten, merge, merge_schemes, spell
from relpos_jax.schemes import registry
from relpos_jax.schemes.base import Scheme


def lay_over(base: Settings, given: Settings) -> Settings:
    """What an entry of `layers` leaves out stays as that layer had it. Its scheme starts from the model's options."""
    merged = merge(base, given)
    if not _are_tables(merged.get("layers")):
        return merged
    old = base["layers"] if _are_tables(base.get("layers")) else [{}]
    new = given.get("layers", [{}])
    period = max(min(math.lcm(len(old), len(new)), _depth(merged)), len(old), len(new))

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


def _depth(model: Settings) -> int:
    return options.convert(model.get("num_layers", ModelConfig.num_layers), int, "model.num_layers")


def scheme_tables(model: Settings) -> Iterator[Settings]:
    """The model's, and those of its layers."""
    holders = [model, *(model["layers"] if _are_tables(model.get("layers")) else ())]
    return (each["scheme"] for each in holders if isinstance(each.get("scheme"), dict))


def add_training_defaults(model: Settings, but: Collection[str]) -> None:
    """Gives each scheme the options for a fair trial that it has not been given."""
    sizes = {name: model[name] for name in ("d_model", "scale_embeddings") if name in model}
    embedding_size = options.build(ModelConfig, sizes | {"scheme": "none", "head_dim": 2}, "model").embedding_size
    for table in scheme_tables(model):
        if cls := registry.class_of(table):
            defaults = registry.training_defaults(cls, embedding_size)
            table |= {name: value for name, value in defaults.items() if name not in table and name not in but}


def remove_scheme_defaults(model: Settings, embedding_size: float) -> None:
    """From tables that have every option."""
    for table in scheme_tables(model):
        cls = registry.class_of(table)
        defaults = {field.name: options.to_plain(field.default) for field in dataclasses.fields(cls)}
        for name, value in (defaults | registry.training_defaults(cls, embedding_size)).items():
            if name in table and table[name] == value:
                del table[name]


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
    """A new type of scaling does not add to the one that the weights need. It takes its place."""
    on_purpose = [flatten(table).get("scaling.replaces") for table in scheme_tables(given)]
    for i in range(min(trained.num_layers, model.num_layers)):
        old, new = (each.layer(i).scheme.rope_scaling() for each in (trained, model))
        if old and new and old.type != new.type and old.type not in on_purpose:
            raise RelposError(
                f"The weights were trained with a {old.type} scaling of {old.factor:g}, and the {new.type} scaling "
                f'would take its place, not add to it. To replace it on purpose, put replaces = "{old.type}" in the '
                "new scaling's table."
            )
