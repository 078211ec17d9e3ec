"""Reads the options under [study], and the settings of each variant that they describe."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Annotated, NamedTuple

from relpos_jax import options
from relpos_jax.config.layering import Settings, flatten, nest, spell
from relpos_jax.config.resolve import resolve
from relpos_jax.config.schema import RunConfig
from relpos_jax.errors import RelposError, printable
from relpos_jax.options import DISTINCT, NOT_EMPTY, Checked, Positive, Seed
from relpos_jax.runs.base_models import open_base_model
from relpos_jax.schemes.base import make_scheme

DEFAULT_SCHEMES = ("shaw", "xl", "t5", "alibi", "rope", "sinusoidal", "none")
MOST_RUNS = 10_000

_KIND = "model.scheme.kind"
_KIND_KEYS = {"model.scheme", _KIND}


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudyConfig(Checked):
    """The variants are every combination of one of `schemes`, one of `variants` and one point of `grid`.

    Attributes:
        schemes: Kinds of scheme. The default is seven of them, unless the settings name a scheme, layers,
            variants or a model to start from.
        variants: For each name, the settings that it changes. One that names a scheme is not combined with `schemes`.
        grid: For each key, the values that it takes.
        seeds: The default is `train.seed`.
        learning_rates: Every variant trains at each, and reports the one that is best on validation.
        scheme_options: For each kind, options that hold unless a setting says otherwise.
    """

    schemes: Annotated[tuple[str, ...], NOT_EMPTY, DISTINCT] | None = None
    variants: dict[str, Settings] = dataclasses.field(default_factory=dict)
    grid: Settings = dataclasses.field(default_factory=dict)
    seeds: Annotated[tuple[Seed, ...], NOT_EMPTY, DISTINCT] | None = None
    learning_rates: Annotated[tuple[Positive, ...], NOT_EMPTY, DISTINCT] | None = None
    scheme_options: dict[str, Settings] = dataclasses.field(default_factory=dict)


class _Choice(NamedTuple):
    """A scheme, a variant or a value of the grid gives a part of a variant's name, and settings by dotted key."""

    name: str
    changes: Settings


def read_study(settings: Settings) -> tuple[StudyConfig, dict[str, Callable[..., RunConfig]]]:
    """Returns the options under [study] and, by each variant's name, the call of `resolve` that gives its config."""
    study = options.convert(settings.get("study", {}), StudyConfig, "study")
    base = {key: value for key, value in settings.items() if key != "study"}
    for kind, values in study.scheme_options.items():
        make_scheme(kind, **values)

    axes = _axes(study, base)
    count = math.prod(map(len, axes)) * len(study.seeds or [0]) * len(study.learning_rates or [0])
    if count > MOST_RUNS:
        raise RelposError(f"The study has {count:,} runs (variants x seeds x rates), and the limit is {MOST_RUNS:,}.")

    shared = base | {"study": {"scheme_options": study.scheme_options}}
    config_of = functools.partial(resolve, shared, functools.cache(open_base_model))
    variants: dict[str, Callable[..., RunConfig]] = {}
    for choices in itertools.product(*axes):
        name = printable(" ".join(choice.name for choice in choices) or config_of().model.kind)
        if name in variants:
            raise RelposError("Two of the study's variants come out with the same name. Rename one.")
        # A change of kind drops the old kind's options, so it goes before any options that a grid adds.
        changes = sorted((nest(choice.changes) for choice in choices), key=lambda change: _KIND not in flatten(change))
        variants[name] = functools.partial(config_of, variant=changes)
    return study, variants


@contextlib.contextmanager
def in_variant(name: str) -> Iterator[None]:
    try:
        yield
    except RelposError as error:
        raise RelposError(f"{error} (In the variant {name!r}.)") from None


def _axes(study: StudyConfig, base: Settings) -> list[list[_Choice]]:
    """Returns the axes of a study. A variant takes one choice from each."""
    values = Annotated[tuple[object, ...], NOT_EMPTY, DISTINCT]
    grid = {key: options.convert(each, values, f"study.grid.{key}") for key, each in flatten(study.grid).items()}
    variants = [_Choice(name, flatten(changes)) for name, changes in study.variants.items()]
    _check_varied(study, set(grid), {key for variant in variants for key in variant.changes})

    schemes = study.schemes or ()
    if not (schemes or variants or {*_KIND_KEYS, "init_from", "model.layers"} & {*grid, *flatten(base)}):
        schemes = DEFAULT_SCHEMES
    if schemes:  # A variant that names its own scheme runs once, beside that scheme's others.
        for_all = [each for each in variants or [_Choice("", {})] if not _KIND_KEYS & each.changes.keys()]
        own = [each for each in variants if each not in for_all]
        crossed = [_Choice(f"{kind} {x.name}".strip(), {_KIND: kind} | x.changes) for kind in schemes for x in for_all]
        if not crossed:
            raise RelposError("study.schemes has no effect, since every variant names its own scheme.")
        order = {kind: i for i, kind in enumerate(schemes)}
        variants = sorted(crossed + own, key=lambda each: order.get(str(each.changes.get(_KIND)), len(order)))
    axes = [variants]
    for key, each in grid.items():
        prefix = _grid_prefix(key, list(grid))
        axes.append([_Choice(prefix + spell(value), {key: value}) for value in each])
    return [axis for axis in axes if axis]


def _check_varied(study: StudyConfig, in_the_grid: set[str], in_variants: set[str]) -> None:
    varied = in_the_grid | in_variants
    if both := in_the_grid & in_variants or (in_the_grid & _KIND_KEYS and in_variants & _KIND_KEYS):
        raise RelposError(f"study.grid would replace the {min(both)} that a variant sets. Keep one of them.")
    if "study" in {key.partition(".")[0] for key in varied}:
        raise RelposError("The options under study hold for all variants, so neither one nor the grid can set them.")
    if "train.seed" in varied:
        raise RelposError("Variants are compared seed by seed, so give the seeds in study.seeds, not as train.seed.")
    if "train.learning_rate" in varied and study.learning_rates:
        raise RelposError("study.learning_rates would replace the train.learning_rate that the variants set.")
    if study.schemes and _KIND_KEYS & in_the_grid:
        raise RelposError("study.schemes and study.grid both choose the scheme. Keep one of them.")


def _grid_prefix(key: str, grid_keys: list[str]) -> str:
    """Returns what stands before a value in a name: the key's last word, unless another key ends in it too."""
    if key in _KIND_KEYS:
        return ""
    last_words = [each.rpartition(".")[2] for each in grid_keys]
    word = key.rpartition(".")[2]
    return f"{word}=" if last_words.count(word) == 1 else f"{key}="
