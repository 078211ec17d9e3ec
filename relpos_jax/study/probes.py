"""Looks inside a study's runs, and keeps what it saw in each one's folder."""

import contextlib
import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from relpos_jax import options, storage
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.mixture import Mixture
from relpos_jax.distributed import one_device
from relpos_jax.errors import DamagedError
from relpos_jax.evaluation.copying import Copying, copying
from relpos_jax.evaluation.probe import Probe, longest_passage, probe
from relpos_jax.evaluation.results import Results
from relpos_jax.evaluation.scorer import Scorer
from relpos_jax.runs import code
from relpos_jax.runs.folder import RunFolder
from relpos_jax.runs.weights import trained_weights
from relpos_jax.study.plan import Variant


class Probed(NamedTuple):
    by_distance: Probe | None = None
    copying: Copying | None = None


def probe_run(folder: RunFolder, run: Variant, results: Results, by_distance: bool) -> Probed:
    """It looks as far as the evaluation reached, up to its own limit."""
    config, model, dataset = run.config, run.config.eval_model, run.measured_on
    assert not isinstance(dataset, Mixture)  # Each of its sources is a variant of its own.
    if jax.process_count() > 1 or all(row["longest_distance"] is None for row in results.rows):
        return Probed()
    reached = max(row["longest_distance"] or 0 for row in results.rows) + 1
    length = min(max(reached, config.trained_lengths.keys), longest_passage(model))
    length = min(length, run.evaluator.most_positions or length)
    params = functools.cache(lambda: trained_weights(folder, config, model, one_device())[1])

    def stored_or(compute: Callable[[], object], kind: str) -> Any:
        name = storage.digest([options.to_plain(model), length, dataset.fingerprint, config.eval.checkpoint])[:10]
        made_by = [code.stamp(model, length), results.rows[0]["step"], results.rows[0]["value"]]
        path = folder.path / "probes" / f"{kind}-{name}.json"
        with contextlib.suppress(FileNotFoundError, DamagedError):
            stored = storage.read_json(path)
            if stored.get("digest") == storage.digest([stored.get("found"), made_by]):
                return stored["found"]
        found = compute()
        storage.write(path, json.dumps({"found": found, "digest": storage.digest([found, made_by])}))
        return found

    by_distance = by_distance and not model.is_a_users_model
    distances = stored_or(lambda: probe(model, params(), dataset, length), "distances") if by_distance else None
    if not isinstance(dataset, Corpus):
        return Probed(distances)
    most_keys = model.most_keys(min(length, config.trained_lengths.keys))
    copied = stored_or(lambda: copying(Scorer(model, params(), one_device()), dataset, most_keys), "copying")
    return Probed(distances, copied and Copying(*copied))
