"""Plans a study: gives each variant its data, and lists the runs that it needs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Self

import jax
from etils import epath

from relpos_jax.attention.dispatch import check_platform
from relpos_jax.config import identity
from relpos_jax.config.layering import Settings, flatten, merge
from relpos_jax.config.resolve import refuse_idle_data_settings, refuse_idle_options
from relpos_jax.config.schema import RunConfig
from relpos_jax.data.config import RULES, DataConfig
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.dataset import Dataset
from relpos_jax.data.mixture import short_names
from relpos_jax.data.tasks import Task
from relpos_jax.distributed import MeshConfig
from relpos_jax.errors import RelposError, printable
from relpos_jax.evaluation import run
from relpos_jax.evaluation.evaluator import Evaluator
from relpos_jax.evaluation.harness.measuring import benchmarks_of
from relpos_jax.model.weights import are_few, weight_shapes
from relpos_jax.runs.folder import RunFolder
from relpos_jax.runs.history import History
from relpos_jax.runs.subjects import is_only_measured, subject_of
from relpos_jax.runtime import usable_cores
from relpos_jax.study import legacy
from relpos_jax.study.variants import StudyConfig, in_variant, read_study
from relpos_jax.training.optimizer import check_schedule
from relpos_jax.training.state import check_devices
from relpos_jax.training.step import is_small

ONE_DEVICE = MeshConfig(data=1)

# Each holds a run's weights and a batch's activations.
_MOST_THREADS_ON_A_DEVICE = 8


@dataclasses.dataclass(frozen=True)
class Variant:
    """This is one variant of a study or, with a seed and a learning rate filled in, one of its runs.

    Attributes:
        measured_on: The data to score, less what any variant that is scored on it trained on.
        validated_on: The training data, with the same left out of its validation split.
        seeds: The seeds that it runs with.
        learning_rates: The rates that it picks among, if any.
        compared: The settings of speed in which the study's variants differ. Each value gets runs of its own.
    """

    name: str
    config: RunConfig
    dataset: Dataset
    measured_on: Dataset
    validated_on: Dataset
    seeds: tuple[int, ...]
    learning_rates: tuple[float, ...] | None
    compared: tuple[str, ...] = ()

    def replaced(self, **sections: Settings) -> Self:
        config = dataclasses.replace(self.config.replaced(**sections), given=merge(self.config.given, sections))
        return dataclasses.replace(self, config=config)

    def at_rate(self, rate: float) -> list[Self]:
        """Returns a run for each seed."""
        return [self.replaced(train={"seed": seed, "learning_rate": rate}) for seed in self.seeds]

    @property
    def runs(self) -> list[Self]:
        return [run for rate in self.learning_rates or [self.config.train.learning_rate] for run in self.at_rate(rate)]

    @functools.cached_property
    def run_name(self) -> str:
        return identity.run_name(self.config, self.dataset.training_fingerprint, self.compared)

    def folder(self, root: epath.Path) -> RunFolder:
        return RunFolder(root / "runs" / self.run_name)

    @property
    def seed(self) -> int:
        return self.config.train.seed

    @property
    def label(self) -> str:
        rate = f", rate {self.config.train.learning_rate:g}" if self.learning_rates else ""
        return f"{self.name}, seed {self.seed}{rate}"

    @property
    def evaluator(self) -> Evaluator:
        return run.make_evaluator(self.config, self.measured_on)

    @property
    def validators(self) -> list[tuple[str | None, float, Evaluator]]:
        return run.validators(self.config, self.validated_on)


@dataclasses.dataclass(frozen=True)
class StudyPlan:
    """A plan lists the variants. `trained_on` is what any run trained on, which the harness leaves out for all."""

    variants: list[Variant]
    warnings: list[str]
    trained_on: History

    @property
    def all_runs(self) -> list[Variant]:
        return [run for variant in self.variants for run in variant.runs]

    @property
    def devices(self) -> list[jax.Device]:
        """Each run that can go on at a time gets one of these. The profiler can trace only one run in a process."""
        configs = [variant.config for variant in self.variants]
        if all(each.mesh == ONE_DEVICE and not each.train.profile_steps for each in configs):
            return jax.local_devices()
        return jax.local_devices()[:1]

    @property
    def threads_on_a_device(self) -> int:
        """Small runs keep an accelerator waiting for the compiler, so the host's cores compile several at a time."""
        configs = [variant.config for variant in self.variants]
        if jax.process_count() == 1 and all(x.mesh == ONE_DEVICE and _is_small_for_an_accelerator(x) for x in configs):
            return min(max(usable_cores() // len(self.devices), 1), _MOST_THREADS_ON_A_DEVICE)
        return 1


def _is_small_for_an_accelerator(config: RunConfig) -> bool:
    platform = jax.default_backend()
    if platform == "cpu" or is_only_measured(config):
        return False
    return is_small(config, platform) and are_few(weight_shapes(config.model))


def make_plan(settings: Settings, root: epath.Path | None = None) -> StudyPlan:
    """Checks every variant, so that a mistake in the last does not wait for the first to train.

    Args:
        root: The study's folder, with any runs that it has already.
    """
    variants, warnings = legacy.plan_as_begun(root, functools.partial(_variants, *read_study(settings)))
    variants, histories = _without_trained_data(variants, root)

    # Variants may train at different lengths, and must still be measured at the same ones.
    shortest = min(each.config.training_length for each in variants)
    protocols = {protocol for each in variants for protocol in each.config.eval.protocols}
    for i, variant in enumerate(variants):
        config, measured_on = variant.config, variant.measured_on
        with in_variant(variant.name):
            warnings += run.check_validation(config, variant.validated_on, bool(variant.learning_rates))
            lengths = config.eval.lengths or variant.evaluator.default_lengths(shortest)
            variants[i] = variant.replaced(eval={"lengths": lengths})
            variants[i].evaluator.check()
            benchmarks_of(config, variant.dataset.tokenizer)
        refuse_idle_options(config.given, protocols)
        warnings += histories[variant.runs[0].run_name].warnings if isinstance(measured_on, Corpus) else []
        warnings += [*variant.dataset.warnings, *measured_on.warnings]
    return StudyPlan(_with_training_lengths(variants), list(dict.fromkeys(warnings)), History.join(histories.values()))


def _variants(
    study: StudyConfig, configs: dict[str, Callable[..., RunConfig]], open_corpus: Callable[[DataConfig], Dataset]
) -> tuple[list[Variant], set[str]]:
    """Returns the variants and the names of their runs. It opens each corpus once."""
    open_own, variants = functools.cache(open_corpus), []
    apart: dict[object, Dataset] = {}

    def measured_on(config: RunConfig, own: Dataset | None) -> Dataset:
        """Opens the data that `config.eval` asks for. `own` is the training data, whose tokenizer it takes."""
        if not run.is_apart(config):
            return open_own(config.data)
        if (key := (config.data, config.eval.source, config.eval.split)) not in apart:
            apart[key] = run.open_apart(config, own.tokenizer, own.rules) if own else run.open_apart(config, None)
        return apart[key]

    for name, resolve in configs.items():
        with in_variant(name):
            config = resolve()
            seeds, rates = study.seeds or (config.train.seed,), study.learning_rates
            if rates and config.eval.source is None and config.eval.split in ("validation", "all"):
                raise RelposError("study.learning_rates picks on validation, so eval.split must be another split.")
            if is_only_measured(config):  # Then no seed and no rate changes anything, and there is no training data.
                seeds, rates, dataset = seeds[:1], None, measured_on(config.by_source()[0], None)
            else:
                config = legacy.config_as_begun(config, resolve, open_own(config.data))
                dataset = open_own(config.data)
            config, dataset = _fitted(config, dataset)
            for part, each in _by_source(name, config).items():
                variants.append(Variant(part, each, dataset, measured_on(each, dataset), dataset, seeds, rates))
    variants = _told_apart(variants)
    return variants, {each.run_name for variant in variants for each in variant.runs}


def _fitted(config: RunConfig, dataset: Dataset) -> tuple[RunConfig, Dataset]:
    """Checks a variant against its data and the devices, and fills in what a study chooses for it."""
    if dataset.rules == RULES:  # Earlier releases allowed idle settings.
        refuse_idle_data_settings(config, None)
    config, dataset = subject_of(config).fitted_to(dataset)
    suits_one_device = jax.default_backend() == "cpu" or _is_small_for_an_accelerator(config)
    if config.mesh == MeshConfig() and suits_one_device and jax.process_count() == 1:
        # A run on each device is faster than a share of each run: compiling overlaps, and no device waits.
        config = dataclasses.replace(config, mesh=ONE_DEVICE)
    check_schedule(config.train, 0)
    check_platform(config.eval_model.backend, jax.default_backend())
    check_devices(config)
    if not config.measured_task and "eval.protocols" not in flatten(config.given):
        # The report says from this protocol who gains from length.
        config = config.replaced(eval={"protocols": (*config.eval.protocols, "context")})
    return config, dataset


def _by_source(name: str, config: RunConfig) -> dict[str, RunConfig]:
    """A mixture gives a variant for each of its sources. Those share their runs."""
    if config.by_source() == [config]:
        return {name: config}
    names = short_names(config.data.sources)
    return {printable(f"{name} on {names[str(each.eval.source)]}"): each for each in config.by_source()}


def _without_trained_data(variants: list[Variant], root: epath.Path | None) -> tuple[list[Variant], dict[str, History]]:
    """Leaves out of each dataset what any variant measured on it trained on. It also returns each run's history."""
    of_runs: dict[str, History] = {}
    used_by: dict[str, set[str]] = {}
    datasets = {id(data): data for each in variants for data in (each.measured_on, each.dataset)}
    for variant in variants:
        runs = variant.runs
        for each in runs if isinstance(variant.dataset, Task) else runs[:1]:  # Every seed has the same documents.
            if (name := each.run_name) not in of_runs:
                of_runs[name] = subject_of(each.config).history(each.folder(root) if root else None, each.dataset)
            for data in (variant.measured_on, variant.dataset):
                used_by.setdefault(data.fingerprint, set()).add(name)

    # Datasets that serve the same runs are checked together, in one pass over what those trained on.
    together: dict[tuple[str, ...], list[int]] = {}
    for key, data in datasets.items():
        together.setdefault(tuple(sorted(used_by[data.fingerprint])), []).append(key)
    for names, keys in together.items():
        trained_on = History.join(of_runs[name] for name in names)
        datasets |= zip(keys, trained_on.left_out_of_each([datasets[key] for key in keys]), strict=True)

    variants = [
        dataclasses.replace(each, measured_on=datasets[id(each.measured_on)], validated_on=datasets[id(each.dataset)])
        for each in variants
    ]
    return variants, of_runs


def _with_training_lengths(variants: list[Variant]) -> list[Variant]:
    """Adds the training lengths to those measured on text, since a longer one means something only beside them."""

    def added(variant: Variant) -> list[int]:
        evaluator, corpus = variant.evaluator, variant.measured_on
        trained = {x.config.training_length for x in variants if x.measured_on.fingerprint == corpus.fingerprint}
        wanted = sorted(n for n in trained - {*evaluator.lengths} if n < max(evaluator.lengths))
        return [n for n in wanted if isinstance(corpus, Corpus) and not evaluator.why_unreached(n)]

    return [each.replaced(eval={"lengths": (*each.evaluator.lengths, *added(each))}) for each in variants]


def _told_apart(variants: list[Variant]) -> list[Variant]:
    """Gives variants that differ only in how they compute, as by a backend, runs of their own."""
    values: dict[tuple[str, str], set[object]] = {}
    for variant in variants:
        config = variant.config
        for key, value in (identity.how_it_computes(config) | identity.how_it_picks_the_best(config)).items():
            values.setdefault((variant.run_name, key), set()).add(value)

    def compared(variant: Variant) -> tuple[str, ...]:
        return tuple(key for (name, key), found in values.items() if name == variant.run_name and len(found) > 1)

    return [dataclasses.replace(variant, compared=compared(variant)) for variant in variants]
