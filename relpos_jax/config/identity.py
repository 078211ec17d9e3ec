"""Decides when two configs are the same run, by what each setting declares that it affects."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Collection
from typing import Any

from relpos_jax import legacy, options
from relpos_jax.config.layering import Settings, spell
from relpos_jax.config.schema import RunConfig
from relpos_jax.model.config import DEFAULT_SCHEME
from relpos_jax.optimizers import OptimizerConfig
from relpos_jax.options import Checked
from relpos_jax.schemes.base import Scheme
from relpos_jax.scopes import NAMES_A_RUN, Scope


def run_name(config: RunConfig, fingerprint: str, also: Collection[str] = ()) -> str:
    """Names a run. Two configs that train the same model on this corpus get one name, in any study on any machine.

    Only what differs from its default is hashed, so that a new option, at any depth, renames no run.
    `also` are settings of speed that a study compares, and that must tell its runs apart.
    """
    kind = config.model.kind
    defaults = _defaults(config) | {"model.scheme.kind": DEFAULT_SCHEME}
    named = config.select(NAMES_A_RUN) | {key: config.select({Scope.SPEED})[key] for key in also}
    changed = {key: value for key, value in named.items() if value != defaults.get(key)}
    digest = hashlib.sha256(json.dumps([kind, changed, fingerprint], sort_keys=True).encode())
    return f"{re.sub('[^A-Za-z0-9_]', '_', kind)}-seed{config.train.seed}-{digest.hexdigest()[:10]}"


def _defaults(config: Any, prefix: str = "") -> Settings:
    """Returns the defaults by dotted key. It skips a user's own groups of options, whose defaults may move."""
    defaults: Settings = {}
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if isinstance(value, Checked | Scheme):
            defaults |= _defaults(value, f"{prefix}{field.name}.")
        elif isinstance(value, OptimizerConfig):
            defaults[f"{prefix}{field.name}.kind"] = OptimizerConfig.kind
        elif isinstance(value, tuple) and value and isinstance(value[0], Checked):
            for i, each in enumerate(value):
                defaults |= _defaults(each, f"{prefix}{field.name}.{i}.")
        else:
            defaults[prefix + field.name] = options.to_plain(field.default)
    return defaults | {prefix + name: value for name, value in legacy.defaults_in_names(config).items()}


def how_it_computes(config: RunConfig) -> Settings:
    """Returns the settings that change a training step's program, but not what it computes."""
    return {key: value for key, value in config.select({Scope.SPEED}).items() if key.startswith(("model.", "mesh."))}


def how_it_picks_the_best(config: RunConfig) -> Settings:
    """Returns the settings that decide which checkpoint is kept as the best, if the run keeps that one."""
    picks = {"train.validate_every": config.train.validate_every, "train.validate_tokens": config.train.validate_tokens}
    return picks if config.eval.checkpoint == "best" else {}


def differences(begun: RunConfig, wanted: RunConfig, scopes: Collection[Scope]) -> dict[str, str]:
    """Maps each differing setting of these scopes to a text that gives both of its values."""
    old, new = begun.select(scopes), wanted.select(scopes)
    differing = [key for key in new | old if old.get(key) != new.get(key)]
    return {key: f"{key} = {spell(old.get(key))}, not {spell(new.get(key))}" for key in differing}
