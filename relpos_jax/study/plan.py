"""Turns a study's settings into its variants and their runs."""

import dataclasses
import hashlib
import itertools
import json
import re
from typing import Annotated, Any

import jax

from relpos_jax import options
from relpos_jax.data.dataset import Dataset, open_dataset
from relpos_jax.errors import RelposError
from relpos_jax.mesh import MeshConfig, make_mesh
from relpos_jax.options import DISTINCT, NOT_EMPTY, Checked, Positive, Seed
from relpos_jax.schemes.base import make_scheme
from relpos_jax.training.config import RunConfig
from relpos_jax.training.settings import Settings, flatten, merge, nest, spell

DEFAULT_SCHEMES = ("shaw", "xl", "t5", "alibi", "rope", "sinusoidal", "none")
DEFAULT_SCHEME_OPTIONS = {"t5": {"gain": 8.0}}

# These bear on what a run records and how it is computed, not on the model that it trains.
_INCIDENTAL = re.compile(
    r"(data|eval|mesh)\..*|model\.(backend|remat|scan_layers)|train\.(\w+_every|validate_tokens|keep_checkpoints"
    r"|tensorboard|profile_steps)"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudyConfig(Checked):
    """The variants are every combination of one of `schemes`, one of `variants` and one point of `grid`.

    Attributes:
        schemes: Kinds of scheme. The default is seven of them, unless the settings name a scheme or variants.
        variants: For each name, the settings that it changes.
        grid: For each key, the values that it takes.
        seeds: The default is `train.seed`.
        learning_rates: Every variant trains at each, and reports the one that is best on validation.
        scheme_options: For each kind, options that hold unless a setting says otherwise.
    """

    schemes: Annotated[tuple[str, ...], NOT_EMPTY, DISTINCT] | None = None
    variants: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    grid: dict[str, Any] = dataclasses.field(default_factory=dict)
    seeds: Annotated[tuple[Seed, ...], NOT_EMPTY, DISTINCT] | None = None
    learning_rates: Annotated[tuple[Positive, ...], NOT_EMPTY, DISTINCT] | None = None
    scheme_options: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Variant:
    name: str
    config: RunConfig
    dataset: Dataset

    def at(self, **train: Any) -> "Variant":
        """With another seed or learning rate."""
        config = dataclasses.replace(self.config, train=dataclasses.replace(self.config.train, **train))
        return dataclasses.replace(self, config=config)

    @property
    def run_name(self) -> str:
        """The same for any two variants that train the same model, in any study and on any machine.

        Only what differs from the defaults is hashed, so that a new option does not rename old runs.
        """
        kind = self.config.model.scheme.kind
        defaults = flatten(RunConfig().to_settings())
        for field in dataclasses.fields(self.config.model.scheme):
            defaults[f"model.scheme.{field.name}"] = options.to_plain(field.default)
        flat = flatten(self.config.to_settings())
        differences = {k: v for k, v in flat.items() if v != defaults.get(k) and not _INCIDENTAL.fullmatch(k)}
        digest = hashlib.sha256(json.dumps([kind, differences, self.dataset.fingerprint], sort_keys=True).encode())
        return f"{re.sub('[^A-Za-z0-9_]', '_', kind)}-seed{self.config.train.seed}-{digest.hexdigest()[:10]}"


@dataclasses.dataclass(frozen=True)
class Plan:
    variants: list[Variant]
    seeds: tuple[int, ...]
    learning_rates: tuple[float, ...] | None

    def runs(self, variant: Variant) -> dict[float, list[Variant]]:
        """For each learning rate, a run for each seed."""
        rates = self.learning_rates or (variant.config.train.learning_rate,)
        return {rate: [variant.at(seed=seed, learning_rate=rate) for seed in self.seeds] for rate in rates}

    @property
    def devices(self) -> list[Any]:
        """One for each run that can go on at a time."""
        configs = (variant.config for variant in self.variants)
        # The profiler traces one run in a process.
        apart = all(each.mesh == MeshConfig(data=1) and not each.train.profile_steps for each in configs)
        return jax.local_devices() if apart else jax.local_devices()[:1]


def make_plan(settings: Settings) -> Plan:
    """Checks every variant, so that a mistake in the last does not wait for the first to train."""
    study = options.convert(settings.get("study", {}), StudyConfig, "study")
    base = {key: value for key, value in settings.items() if key != "study"}
    datasets: dict[Any, Dataset] = {}
    variants = []
    for name, changes in _combinations(study, base).items():
        try:
            config = RunConfig.from_settings(_with_scheme_options(study, base, changes))
            if config.mesh == MeshConfig() and jax.default_backend() == "cpu" and jax.process_count() == 1:
                # A run on each core is faster than a share of each run: compiling overlaps, and no core waits.
                config = dataclasses.replace(config, mesh=MeshConfig(data=1))
            if config.data not in datasets:
                datasets[config.data] = open_dataset(config.data)
            make_mesh(config.mesh, config.train.batch_size, config.model.num_heads)
            variants.append(Variant(name, config.fitted_to(datasets[config.data]), datasets[config.data]))
        except RelposError as error:
            raise RelposError(f"{error} (In the variant {name!r}.)") from None
    # Variants may train at different lengths, and must still be measured at the same ones.
    lengths = min(variants, key=lambda variant: variant.config.training_length).config.eval_lengths
    for i, variant in enumerate(variants):
        evaluation = dataclasses.replace(variant.config.eval, lengths=variant.config.eval.lengths or lengths)
        variants[i] = dataclasses.replace(variant, config=dataclasses.replace(variant.config, eval=evaluation))
        if study.learning_rates and evaluation.split == "validation":
            raise RelposError("study.learning_rates picks on validation, so eval.split must be another split.")
    return Plan(variants, study.seeds or (variants[0].config.train.seed,), study.learning_rates)


def _combinations(study: StudyConfig, base: Settings) -> dict[str, list[Settings]]:
    """Each variant's name, and the changes that make it, in the order in which they apply."""
    values = Annotated[tuple[Any, ...], NOT_EMPTY, DISTINCT]
    grid = {key: options.convert(each, values, f"study.grid.{key}") for key, each in flatten(study.grid).items()}
    variants = {name: flatten(changes) for name, changes in study.variants.items()}
    varied = {*grid, *(key for changes in variants.values() for key in changes)}
    if "train.seed" in varied:
        raise RelposError("Variants are compared seed by seed, so give the seeds in study.seeds, not as train.seed.")
    if "train.learning_rate" in varied and study.learning_rates:
        raise RelposError("study.learning_rates would replace the train.learning_rate that the variants set.")
    kind_keys = {"model.scheme", "model.scheme.kind"}
    if study.schemes and kind_keys & varied:
        raise RelposError("study.schemes and the variants or the grid both choose the scheme. Keep one of them.")
    schemes = study.schemes or (() if variants or kind_keys & {*grid, *flatten(base)} else DEFAULT_SCHEMES)

    def label(key: str, value: Any) -> str:
        twins = sum(other.rpartition(".")[2] == key.rpartition(".")[2] for other in grid) > 1
        return spell(value) if key in kind_keys else f"{key if twins else key.rpartition('.')[2]}={spell(value)}"

    axes = [[(kind, {"model.scheme.kind": kind}) for kind in schemes], list(variants.items())]
    axes += [[(label(key, value), {key: value}) for value in each] for key, each in grid.items()]
    points = list(itertools.product(*filter(None, axes)))
    combinations = {" ".join(name for name, _ in point): [nest(flat) for _, flat in point] for point in points}
    if len(combinations) < len(points):
        raise RelposError("Two of the study's variants come out with the same name. Rename one.")
    if list(combinations) == [""]:
        return {RunConfig.from_settings(base).model.scheme.kind: []}
    return combinations


def _with_scheme_options(study: StudyConfig, base: Settings, changes: list[Settings]) -> Settings:
    # A change of kind drops the old kind's options, so it goes before any options that a grid adds.
    settings = base
    for change in sorted(changes, key=lambda change: "model.scheme.kind" not in flatten(change)):
        settings = merge(settings, change)
    by_kind = merge(DEFAULT_SCHEME_OPTIONS, study.scheme_options)
    for kind, values in study.scheme_options.items():
        make_scheme(kind, **values)
    flat = flatten(settings)
    chosen = flat.get("model.scheme.kind", flat.get("model.scheme", RunConfig().model.scheme.kind))
    return merge({"model": {"scheme": by_kind.get(str(chosen), {})}}, settings)
