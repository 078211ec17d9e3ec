"""All that a run's weights were trained on, in it and in the runs that they came from. None of that is scored.

trained_on.npz holds it, so that it outlives the data and those runs. It has `manifest`, which is JSON with
`format_version` 1, and for each record N the arrays `documents_N` and `passages_N`.
"""

import dataclasses
import io
import json
import logging
import zipfile
from collections.abc import Iterable
from typing import NamedTuple, Self, TypeVar

import numpy as np

from relpos_jax import storage
from relpos_jax.config.schema import RunConfig, TrainConfig
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.dataset import Dataset
from relpos_jax.data.mixture import Mixture
from relpos_jax.data.tasks import Task
from relpos_jax.data.trained_on import TrainedOn
from relpos_jax.errors import printable
from relpos_jax.runs.folder import RunFolder

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

Single = TypeVar("Single", bound=Corpus | Task)


class History(NamedTuple):
    """`unknown` names the models whose training data is not at hand, as a pretrained one's never is."""

    records: tuple[TrainedOn, ...] = ()
    unknown: tuple[str, ...] = ()

    @classmethod
    def join(cls, parts: Iterable["History"]) -> Self:
        parts = list(parts)
        records = {each.digest: each for part in parts for each in part.records}
        return cls(tuple(records.values()), tuple(dict.fromkeys(name for part in parts for name in part.unknown)))

    def left_out_of(self, dataset: Dataset) -> Dataset:
        """A corpus's own splits are apart already."""
        if isinstance(dataset, Mixture):
            return Mixture(tuple(part._replace(corpus=self._left_out_of(part.corpus)) for part in dataset.parts))
        return self._left_out_of(dataset)

    def _left_out_of(self, dataset: Single) -> Single:
        is_a_task = isinstance(dataset, Task)
        records = [each for each in self.records if each.is_of_a_task == is_a_task]
        records = [each for each in records if each.fingerprint != dataset.fingerprint]
        return dataclasses.replace(dataset, history=tuple(records)) if records else dataset

    @property
    def warnings(self) -> list[str]:
        return [f"What {printable(name)} trained on is not known, so it may be scored." for name in self.unknown]


def of_run(folder: RunFolder | None, config: RunConfig, dataset: Dataset | None = None) -> History:
    """`dataset` is the one that it trains on, if that is open."""
    stored = _read(folder) if folder and folder.newest_step() is not None else None
    if stored and (stored.steps >= config.train.steps or not config.data.task):
        return stored.history
    earlier = stored.history if stored else _of_base_model(config)
    if not config.train.steps:
        return earlier
    dataset = dataset or (folder.training_data(config) if folder else None)
    own = _of_own_steps(config.train, dataset) if dataset else History(unknown=(str(folder and folder.path),))
    return History.join([earlier, own])


def _of_base_model(config: RunConfig) -> History:
    if config.origin is None:
        return History()
    folder = RunFolder(config.origin.source)
    if not (config.origin.is_a_run and folder.config.exists()):
        return History(unknown=(config.origin.source,))
    return of_run(folder, folder.read_config())


def _of_own_steps(train: TrainConfig, dataset: Dataset) -> History:
    if isinstance(dataset, Corpus):
        return History((dataset.trained_on,))
    if isinstance(dataset, Mixture):
        return History(tuple(part.corpus.trained_on for part in dataset.parts))
    if dataset.rules >= 3 or dataset.depths:  # It never draws a problem that is scored.
        return History()
    return History((dataset.replay(train.seed, train.steps, train.batch_size, train.step_length),))


class _Stored(NamedTuple):
    history: History
    steps: int


def save(folder: RunFolder, config: RunConfig, history: History) -> None:
    stored = _read(folder)
    if stored and stored.steps == config.train.steps and _is_the_same(stored.history, history):
        return
    records = [{"fingerprint": each.fingerprint, "ceiling": each.ceiling} for each in history.records]
    manifest = {"format_version": FORMAT_VERSION, "steps": config.train.steps, "unknown": history.unknown}
    arrays = {"manifest": np.array(json.dumps(manifest | {"records": records}))}
    for i, each in enumerate(history.records):
        arrays |= {f"documents_{i}": each.documents, f"passages_{i}": each.passages}
    np.savez(content := io.BytesIO(), allow_pickle=False, **arrays)
    storage.write(folder.trained_on, content.getvalue())


def _is_the_same(a: History, b: History) -> bool:
    return [each.digest for each in a.records] == [each.digest for each in b.records] and a.unknown == b.unknown


def _read(folder: RunFolder) -> _Stored | None:
    if not folder.trained_on.exists():
        return None
    try:
        arrays = np.load(io.BytesIO(folder.trained_on.read_bytes()))
        manifest = json.loads(str(arrays["manifest"]))
        records = [
            TrainedOn(documents=arrays[f"documents_{i}"], passages=arrays[f"passages_{i}"], **each)
            for i, each in enumerate(manifest["records"])
        ]
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError):
        log.warning("%s is damaged, and is made again from the data.", folder.trained_on)
        return None
    storage.check_version(manifest, FORMAT_VERSION, folder.trained_on)
    return _Stored(History(tuple(records), tuple(manifest["unknown"])), manifest["steps"])
