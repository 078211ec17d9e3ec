"""Records all that a run's weights were trained on, in it and in the runs that they came from, so that none is scored.

trained_on.npz holds it, so that it outlives the data and those runs. data/trained_on.py describes that file.
"""

import contextlib
import functools
import logging
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from relpos_jax import storage
from relpos_jax.config.schema import RunConfig, TrainConfig
from relpos_jax.data import held_out
from relpos_jax.data.dataset import Dataset
from relpos_jax.data.tasks import Task
from relpos_jax.data.trained_on import Stored, TrainedOn
from relpos_jax.errors import DamagedError, RelposError, printable
from relpos_jax.runs.folder import RunFolder

log = logging.getLogger(__name__)


class History(NamedTuple):
    """A history says what some weights were trained on. `unknown` names the models whose data is not at hand."""

    records: tuple[TrainedOn, ...] = ()
    unknown: tuple[str, ...] = ()

    @classmethod
    def join(cls, parts: Iterable["History"]) -> Self:
        parts = list(parts)
        records = {each.digest: each for part in parts for each in part.records}
        return cls(tuple(records.values()), tuple(dict.fromkeys(name for part in parts for name in part.unknown)))

    def left_out_of(self, dataset: Dataset) -> Dataset:
        return self.left_out_of_each([dataset])[0]

    def left_out_of_each(self, datasets: Sequence[Dataset]) -> list[Dataset]:
        return held_out.leave_out(datasets, self.records, is_complete=not self.unknown)

    def has_texts(self, texts: Sequence[str]) -> list[bool]:
        """Returns, for each text, whether most of it was trained on. One call reads the training text once."""
        return held_out.are_trained(texts, self.records)

    @property
    def warnings(self) -> list[str]:
        return [f"What {printable(name)} trained on is not known, so it may be scored." for name in self.unknown]


def of_run(folder: RunFolder | None, config: RunConfig, dataset: Dataset | None = None) -> History:
    """Returns the history of a run that trains. `dataset` is the run's own, if that is open."""
    stored = _read(folder) if folder and folder.newest_step() is not None else None
    if folder and stored:
        opened = functools.partial(_data_at_hand, folder, config, dataset)
        earlier = History(held_out.with_texts(stored.records, opened), stored.unknown)
        if stored.steps >= config.train.steps or not config.data.task:
            return earlier
    else:
        earlier = of_base_model(config)
    dataset = dataset or (folder.training_data(config) if folder else None)
    own = _of_own_steps(config.train, dataset) if dataset else History(unknown=(str(folder and folder.path),))
    return History.join([earlier, own])


def _data_at_hand(folder: RunFolder, config: RunConfig, dataset: Dataset | None) -> list[Dataset]:
    """Opens the training data of the run and of those that it came from, as far as those and their data are there."""
    found = {}
    with contextlib.suppress(RelposError, OSError):
        found[folder.path] = dataset or folder.training_data(config)
        while (origin := config.origin) and origin.is_a_run and (folder := RunFolder(origin.source)).path not in found:
            found[folder.path] = folder.training_data(config := folder.read_config())
    return [each for each in found.values() if each]


def of_base_model(config: RunConfig) -> History:
    if config.origin is None:
        return History()
    folder = RunFolder(config.origin.source)
    if not (config.origin.is_a_run and folder.config.exists()):
        return History(unknown=(config.origin.source,))
    return of_run(folder, folder.read_config())


def _of_own_steps(train: TrainConfig, dataset: Dataset) -> History:
    if not isinstance(dataset, Task):
        return History(tuple(corpus.trained_on for corpus in held_out.corpora_in([dataset])))
    return History(dataset.trained_on(train.seed, train.steps, train.batch_size, train.step_length))


def save(folder: RunFolder, config: RunConfig, history: History) -> None:
    stored, new = _read(folder), Stored(history.records, history.unknown, config.train.steps)
    if stored is None or stored.identity != new.identity:
        storage.write(folder.trained_on, new.to_bytes())


def _read(folder: RunFolder) -> Stored | None:
    try:
        return Stored.read(folder.trained_on) if folder.trained_on.exists() else None
    except DamagedError:
        log.warning("%s is damaged, and is made again from the data.", folder.trained_on)
        return None
