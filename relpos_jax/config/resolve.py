"""Turns settings into a config. Every command, and every variant of a study, gets its config here."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

from relpos_jax import options, storage
from relpos_jax.config import layering
from relpos_jax.config.layering import Defaults, Settings, flatten, merge
from relpos_jax.config.schema import BaseModelRecord, RunConfig
from relpos_jax.data.dataset import given_splits, refuse_idle_settings
from relpos_jax.errors import RelposError
from relpos_jax.model.config import DEFAULT_SCHEME, ModelConfig

_OF_FILES = ("text_field", "encoding", "dtype", "splits")
_FOR_ONE_PROTOCOL = {"stride": "sliding", "short_length": "context", "key_tokens_from": "context"}


class Base(Protocol):
    """Settings need this much from the model that `init_from` names."""

    model: ModelConfig
    record: BaseModelRecord

    def settings_for(self, given: Settings) -> Settings: ...

    def record_for(self, config: RunConfig) -> BaseModelRecord: ...


def resolve(
    given: Settings,
    open_base: Callable[[str, str | None], Base] | None,
    *,
    variant: Sequence[Settings] = (),
    stored: Settings | None = None,
    given_before: Settings | None = None,
    defaults: Defaults | None = None,
) -> RunConfig:
    """Makes a config. Each of these is laid over those before it:

    1. the defaults, with each scheme's `training_defaults`
    2. the model, tokenizer and rate of `init_from`
    3. `stored`, the settings of the run that is in the folder
    4. `study.scheme_options`
    5. `given`: a file, and then --set or a mapping
    6. `variant`: a study's choice of scheme, variant and point of the grid
    7. `eval.model`, for evaluation alone, which makes `RunConfig.eval_model`

    Args:
        open_base: Opens `init_from` at a revision. A run that has weights of its own needs none.
        given_before: The part of `stored` that the user set.
        defaults: The defaults that a run or a study began with, if they are not today's.
    """
    stored, defaults, given = stored or {}, defaults or Defaults({}), functools.reduce(merge, variant, given)
    record, is_resolved = merge(given_before or {}, given), "origin" in given  # Only a run's config.json has an origin.
    given = _with_stored_base_model(given, stored)
    name = options.convert(given.get("init_from"), str | None, "init_from")
    base = open_base(name, _recorded_revision(given, name)) if open_base and name is not None else None
    given_model = options.convert(given.get("model", {}), dict, "model")

    below: Settings = {"model": {"scheme": {"kind": DEFAULT_SCHEME}}}
    for layer in (base.settings_for(merge(stored, given)) if base else {}, defaults.settings, stored):
        below = merge(below, layer)
    model = copy.deepcopy(layering.lay_over(below["model"], _over_scheme_options(given, below["model"])))
    layering.add_training_defaults(model, but=defaults.without)

    settings = merge(below, given) | {"model": model}
    settings["recorded_lengths"] = stored.get("recorded_lengths")
    if base:
        settings |= {"init_from": base.record.source, "origin": options.to_plain(base.record)}
    config = _with_default_split(dataclasses.replace(RunConfig.from_settings(settings), given=record), given)

    if not is_resolved:  # A config.json spells out every setting, whether it had an effect or not.
        layering.check_takes_effect(_meant_to_count(given_model, variant), below["model"], config.model)
        if base and not stored:
            layering.check_keeps_scaling(given_model, base.model, config.model)
    if given_for_eval := given.get("eval", {}).get("model"):
        layering.check_takes_effect(given_for_eval, options.to_plain(config.model), config.eval_model)
        layering.check_keeps_scaling(config.eval.model, config.model, config.eval_model)
    return dataclasses.replace(config, origin=base.record_for(config)) if base else config


def _meant_to_count(model: Settings, variant: Sequence[Settings]) -> Settings:
    """Returns the settings that must take effect. `layers` may overrule a bare kind, and a variant's any shared one."""
    varied: Settings = functools.reduce(merge, variant, {"model": {}})["model"]
    if "layers" in varied:
        return varied
    is_a_name = isinstance(model.get("scheme"), dict) and model["scheme"].keys() <= {"kind", "built_in"}
    return {key: value for key, value in model.items() if key != "scheme" or "scheme" in varied or not is_a_name}


def _with_stored_base_model(given: Settings, stored: Settings) -> Settings:
    """Holds a stored run to the base model, and the revision of it, that the run began with."""
    record = stored.get("origin")
    if record and ("init_from" not in given or _is_named(record["source"], given["init_from"])):
        return given | {"init_from": stored["init_from"], "origin": record}
    if "origin" in stored and given.get("init_from") != stored["init_from"] and "init_from" in given:
        raise RelposError("init_from cannot be set or changed here. It starts a run in a new folder.")
    return given


def _is_named(source: str, name: object) -> bool:
    return isinstance(name, str) and source in (name, str(storage.resolve(name)))


def _recorded_revision(given: Settings, name: str) -> str | None:
    record = given.get("origin")
    return record.get("revision") if isinstance(record, Mapping) and record.get("source") == name else None


def _over_scheme_options(given: Settings, below: Settings) -> Settings:
    """Returns the given model with `study.scheme_options` under each scheme. Layers of its kind inherit them."""
    study = options.convert(given.get("study", {}), dict, "study")
    by_kind = options.convert(study.get("scheme_options", {}), dict[str, dict], "study.scheme_options")
    model = copy.deepcopy(merge({"scheme": {}}, given.get("model", {})))
    own_kind = flatten(model).get("scheme.kind", below["scheme"]["kind"])
    for table in layering.scheme_tables(model):
        kind = table.get("kind", own_kind)
        if table is model["scheme"] or kind != own_kind:
            table |= merge(by_kind.get(str(kind), {}), table)
    return model


def _with_default_split(config: RunConfig, given: Settings) -> RunConfig:
    """Picks the test split, or validation if there is none. Another corpus is scored whole unless it has splits."""
    flat, data, source = flatten(given), config.data, config.eval.source
    if "eval.split" in flat or not flat.keys() & {"eval.source", "data.source", "data.mixture", "data.splits"}:
        return config
    sources = map(data.of_source, [source] if source else data.sources) if source or data.mixture else [data]
    splits, absolute = [given_splits(each) for each in sources], config.with_absolute_source()
    is_whole = absolute.eval.source not in (None, *absolute.data.sources) and data.splits != "hash" and not splits[0]
    if "eval.split" in flatten(config.given) and not (is_whole and "eval.source" in flat):
        return config
    default = "validation" if any(each and "test" not in each for each in splits) else "test"
    return config.replaced(eval={"split": "all" if is_whole else default})


def refuse_idle_data_settings(config: RunConfig, begun: RunConfig | None) -> None:
    """Refuses a setting that has no effect on the data's files, unless the run has `begun` with it."""
    if begun is None or any(getattr(config.data, name) != getattr(begun.data, name) for name in _OF_FILES):
        refuse_idle_settings(config.data, config.eval.source)


def refuse_idle_options(given: Settings, protocols: Collection[str]) -> None:
    """Refuses an option of a protocol that is not among `protocols`. Training only stores these, and does not ask."""
    for name, protocol in _FOR_ONE_PROTOCOL.items():
        if flatten(given).get(f"eval.{name}") not in (None, "none") and protocol not in protocols:
            raise RelposError(f"eval.{name} has no effect, since eval.protocols does not have `{protocol}`.")
