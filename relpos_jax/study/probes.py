"""Looks inside a study's runs."""

import contextlib
from typing import NamedTuple

import jax

from relpos_jax.data.corpus import Corpus
from relpos_jax.data.mixture import Mixture
from relpos_jax.errors import SeesTargetsError
from relpos_jax.evaluation.copying import Copying, copying
from relpos_jax.evaluation.measuring import Measurer
from relpos_jax.evaluation.probe import Probe, longest_passage, probe
from relpos_jax.evaluation.results import Results
from relpos_jax.evaluation.scorer import Scorer
from relpos_jax.study.plan import Variant


class Probed(NamedTuple):
    by_distance: Probe | None = None
    copying: Copying | None = None


def probe_run(measurer: Measurer, run: Variant, results: Results, by_distance: bool) -> Probed:
    """Looks as far as the evaluation that gave `results` reached, up to a limit. `measurer` is on one device."""
    config, model, dataset = run.config, run.config.eval_model, run.measured_on
    assert not isinstance(dataset, Mixture)  # Each of its sources is a variant of its own.
    if jax.process_count() > 1 or all(row["longest_distance"] is None for row in results.rows):
        return Probed()
    reached = max(row["longest_distance"] or 0 for row in results.rows) + 1
    length = min(max(reached, config.trained_lengths.keys), longest_passage(model))
    length = min(length, run.evaluator.most_positions or length)

    scorer = measurer.loaded.scorer
    assert isinstance(scorer, Scorer)  # Some row has a value.
    work = [results.work, dataset.fingerprint, length]  # The same model's programs scored those rows, as far.
    distances = copied = None
    if by_distance and model.is_a_transformer:
        distances = measurer.cached(["distances", work], lambda: probe(model, scorer.params, dataset, length))
    if isinstance(dataset, Corpus):
        most_keys = model.most_keys(min(length, config.trained_lengths.keys))
        with contextlib.suppress(SeesTargetsError):
            copied = measurer.cached(["copying", work], lambda: copying(scorer, dataset, most_keys))
    return Probed(distances, copied and Copying(*copied))
