"""What a config.json of format 1 meant, in today's terms."""

from collections.abc import Collection
from typing import NamedTuple

from relpos_jax.runs.model_settings import scheme_tables
from relpos_jax.runs.settings import Settings, merge
from relpos_jax.schemes import registry

_CAP = 32768  # The default of eval.max_tokens, which every run saved as if it had been asked for.


class EarlierDefaults(NamedTuple):
    """For work that began under earlier defaults: settings, and the schemes' training defaults that it lacks."""

    settings: Settings
    without: Collection[str] = ()


TODAYS = EarlierDefaults({})
OF_A_RUN = EarlierDefaults({"data": {"shuffle": False, "eos": []}}, ("gain", "per_document", "amplitude"))
OF_A_STUDY_ON_TEXT = OF_A_RUN._replace(without=("per_document",))


def upgraded(stored: Settings) -> Settings:
    """A run's config.json, of any format, as today's."""
    stored = stored | {"model": registry.as_saved(stored.get("model", {}))}
    return _from_format_1(stored) if stored.get("format_version") == 1 else stored


def settings_in(stored: Settings) -> Settings:
    """Of an upgraded config.json."""
    return {key: value for key, value in stored.items() if key not in ("format_version", "corpus", "batches", "rules")}


def _from_format_1(stored: Settings) -> Settings:
    stored = merge(OF_A_RUN.settings, stored) | {"batches": stored.get("corpus"), "rules": 2}
    if isinstance(stored.get("eval"), dict) and stored["eval"].get("max_tokens") == _CAP:
        stored["eval"]["max_tokens"] = None
    if isinstance(origin := stored.get("origin"), dict):
        origin["lengths"] = {"keys": origin.pop("keys", 0), "positions": origin.pop("segment_length", 0)}
    for table in scheme_tables(stored["model"]):
        if cls := registry.class_of(table):
            table |= {name: getattr(cls, name) for name in cls.training_defaults(1.0) if name not in table}
    return stored
