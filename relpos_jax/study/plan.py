"""A study's variants with their data, and the runs that each needs."""

import dataclasses
import functools
from typing import Self

import jax

from relpos_jax.data.config import DataConfig
from relpos_jax.data.dataset import Dataset, open_dataset
from relpos_jax.errors import RelposError
from relpos_jax.evaluation.evaluator import Evaluator
from relpos_jax.evaluation.evaluators import make_evaluator
from relpos_jax.mesh import MeshConfig, make_mesh
from relpos_jax.runs import identity
from relpos_jax.runs.config import RunConfig
from relpos_jax.runs.settings import Settings
from relpos_jax.study.config import in_variant, read_study

_ONE_DEVICE = MeshConfig(data=1)


@dataclasses.dataclass(frozen=True)
class Variant:
    name: str
    config: RunConfig
    dataset: Dataset

    def replaced(self, **sections: Settings) -> Self:
        return dataclasses.replace(self, config=self.config.replaced(**sections))

    @functools.cached_property
    def run_name(self) -> str:
        return identity.run_name(self.config, self.dataset.fingerprint)

    @property
    def seed(self) -> int:
        return self.config.train.seed

    @property
    def evaluator(self) -> Evaluator:
        return make_evaluator(self.config, self.dataset)


@dataclasses.dataclass(frozen=True)
class StudyPlan:
    variants: list[Variant]
    seeds: tuple[int, ...]
    learning_rates: tuple[float, ...] | None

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


def make_plan(settings: Settings) -> StudyPlan:
    """Checks every variant, so that a mistake in the last does not wait for the first to train."""
    study, configs = read_study(settings)
    if study.learning_rates and any(config.eval.split == "validation" for config in configs.values()):
        raise RelposError("study.learning_rates picks on validation, so eval.split must be another split.")

    # Variants may train at different lengths, and must still be measured at the same ones.
    lengths = min(configs.values(), key=lambda config: config.training_length).eval_lengths

    datasets: dict[DataConfig, Dataset] = {}
    variants = []
    for name, config in configs.items():
        with in_variant(name):
            if config.data not in datasets:
                datasets[config.data] = open_dataset(config.data)
            config = config.replaced(eval={"lengths": config.eval.lengths or lengths})
            variants.append(_make_variant(name, config, datasets[config.data]))
    return StudyPlan(variants, study.seeds or (variants[0].seed,), study.learning_rates)


def _make_variant(name: str, config: RunConfig, dataset: Dataset) -> Variant:
    if config.mesh == MeshConfig() and jax.default_backend() == "cpu" and jax.process_count() == 1:
        # A run on each core is faster than a share of each run: compiling overlaps, and no core waits.
        config = dataclasses.replace(config, mesh=_ONE_DEVICE)
    make_mesh(config.mesh, config.train.batch_size, config.model.num_heads)
    variant = Variant(name, config.fitted_to(dataset), dataset)
    variant.evaluator.check()
    return variant
