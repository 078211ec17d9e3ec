"""A study's variants with their data, and the runs that each needs."""

import dataclasses
import functools
from typing import Self

import jax
from etils import epath

from relpos_jax.attention.backends import check_platform
from relpos_jax.bearings import Bearing
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.dataset import Dataset
from relpos_jax.errors import RelposError, printable
from relpos_jax.evaluation import corpora
from relpos_jax.evaluation.evaluator import Evaluator
from relpos_jax.evaluation.evaluators import make_evaluator
from relpos_jax.mesh import MeshConfig, make_mesh
from relpos_jax.runs import identity
from relpos_jax.runs.config import RunConfig
from relpos_jax.runs.settings import Settings, spell
from relpos_jax.study.config import in_variant, read_study
from relpos_jax.study.reuse import Corpora
from relpos_jax.training.limits import check_size

_ONE_DEVICE = MeshConfig(data=1)


@dataclasses.dataclass(frozen=True)
class Variant:
    """
    Attributes:
        compared: The settings of speed in which the study's variants differ. Each value gets runs of its own.
        unasked: The protocols that are measured for the report alone. results.csv has only what was asked for.
    """

    name: str
    config: RunConfig
    dataset: Dataset
    measured_on: Dataset
    compared: tuple[str, ...] = ()
    unasked: tuple[str, ...] = ()

    def replaced(self, **sections: Settings) -> Self:
        return dataclasses.replace(self, config=self.config.replaced(**sections))

    @functools.cached_property
    def run_name(self) -> str:
        return identity.run_name(self.config, self.dataset.fingerprint, self.compared)

    @property
    def seed(self) -> int:
        return self.config.train.seed

    @property
    def evaluator(self) -> Evaluator:
        return make_evaluator(self.config, self.measured_on)

    @property
    def validator(self) -> Evaluator:
        """Measures the training corpus's validation split, the way that the model was trained."""
        return make_evaluator(self.config.at_training_length(), self.dataset).within_reach()


@dataclasses.dataclass(frozen=True)
class StudyPlan:
    variants: list[Variant]
    seeds: tuple[int, ...]
    learning_rates: tuple[float, ...] | None
    warnings: list[str]

    def runs(self, variant: Variant) -> dict[float, list[Variant]]:
        """For each learning rate, a run for each seed."""
        return {
            rate: [variant.replaced(train={"seed": seed, "learning_rate": rate}) for seed in self.seeds]
            for rate in self.learning_rates or (variant.config.train.learning_rate,)
        }

    @property
    def all_runs(self) -> list[Variant]:
        return [run for variant in self.variants for runs in self.runs(variant).values() for run in runs]

    @property
    def devices(self) -> list[jax.Device]:
        """One for each run that can go on at a time. The profiler traces one run in a process."""
        configs = [variant.config for variant in self.variants]
        if all(each.mesh == _ONE_DEVICE and not each.train.profile_steps for each in configs):
            return jax.local_devices()
        return jax.local_devices()[:1]


def make_plan(settings: Settings, root: epath.Path | None = None) -> StudyPlan:
    """Checks every variant, so that a mistake in the last does not wait for the first to train.

    Args:
        root: The study's folder, whose runs may have begun on an earlier release's split.
    """
    study, configs, with_default_protocols = read_study(settings)
    for config in configs.values():
        if study.learning_rates and config.eval.source is None and config.eval.split in ("validation", "all"):
            raise RelposError("study.learning_rates picks on validation, so eval.split must be another split.")

    # Variants may train at different lengths, and must still be measured at the same ones.
    shortest = min(configs, key=lambda name: configs[name].training_length)
    lengths = configs[shortest].eval_lengths
    warnings = []
    if any(not each.eval.lengths and each.eval_lengths != lengths for each in configs.values()):
        warnings.append(
            f"Where eval.lengths is not set, the lengths are {spell(lengths)}, from the variant that trains shortest, "
            f"{shortest}. Others train at up to {max(each.training_length for each in configs.values()):,}."
        )

    opened, variants = Corpora(root), []
    for name, config in configs.items():
        with in_variant(name):
            config = config.replaced(eval={"lengths": config.eval.lengths or lengths})
            variant = _make_variant(name, config, opened)
            variants.append(_with_context(variant) if name in with_default_protocols else variant)
    warnings += [*opened.warnings, *_about_the_data(variants)]
    return StudyPlan(_told_apart(variants), study.seeds or (variants[0].seed,), study.learning_rates, warnings)


def _make_variant(name: str, config: RunConfig, opened: Corpora) -> Variant:
    if config.mesh == MeshConfig() and jax.default_backend() == "cpu" and jax.process_count() == 1:
        # A run on each core is faster than a share of each run: compiling overlaps, and no core waits.
        config = dataclasses.replace(config, mesh=_ONE_DEVICE)
    dataset = opened.open(config.data)
    variant = Variant(name, config.fitted_to(dataset), dataset, opened.measured_by(config))
    variant.evaluator.check()
    for model in (config.model, config.eval_model):
        check_platform(model.backend, jax.default_backend())
    check_size(variant.config, make_mesh(config.mesh, config.train.batch_size, config.model.num_heads))
    return variant


def _with_context(variant: Variant) -> Variant:
    """On text, the report says from this protocol who gains from length."""
    if not isinstance(variant.measured_on, Corpus):
        return variant
    wider = variant.replaced(eval={"protocols": (*variant.config.eval.protocols, "context")})
    wider.evaluator.check()
    return dataclasses.replace(wider, unasked=("context",))


def _told_apart(variants: list[Variant]) -> list[Variant]:
    """Variants that differ only in how they compute, as by a backend, would otherwise be one run reported twice."""
    values: dict[tuple[str, str], set[object]] = {}
    for variant in variants:
        for key, value in variant.config.select({Bearing.SPEED}).items():
            if key.startswith(("model.", "mesh.")):
                values.setdefault((variant.run_name, key), set()).add(value)

    def compared(variant: Variant) -> tuple[str, ...]:
        return tuple(key for (name, key), found in values.items() if name == variant.run_name and len(found) > 1)

    return [dataclasses.replace(variant, compared=compared(variant)) for variant in variants]


def _about_the_data(variants: list[Variant]) -> list[str]:
    warnings: list[str] = []
    by_data = {(v.dataset.fingerprint, v.measured_on.fingerprint, v.config.eval.split): v for v in variants}
    for (*_, split), variant in by_data.items():
        warnings += [*variant.dataset.warnings, *variant.measured_on.warnings]
        warnings += corpora.warnings_for(variant.measured_on, split, variant.dataset)
    for name in dict.fromkeys(variant.config.init_from for variant in variants if variant.config.init_from):
        warnings.append(f"The text that is scored was not checked against what {printable(name)} was trained on.")
    return list(dict.fromkeys(warnings))
