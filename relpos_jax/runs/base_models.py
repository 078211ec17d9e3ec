"""The base model that `init_from` names: a pretrained one, or a run of ours. It supplies settings, and then weights."""

import abc
import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator

import jax
import numpy as np
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh
from jaxtyping import Array

from relpos_jax import distributed, options, sharding, storage
from relpos_jax.config.layering import Settings, flatten
from relpos_jax.config.lengths import TrainedLengths
from relpos_jax.config.schema import BaseModelRecord, RunConfig
from relpos_jax.data.tokenizer_files import own_bos
from relpos_jax.data.tokenizers import load_tokenizer
from relpos_jax.errors import RelposError
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.weights import weight_shapes
from relpos_jax.pretrained.checkpoint import Checkpoint
from relpos_jax.pretrained.files import is_hub_name
from relpos_jax.runs import checkpoints
from relpos_jax.runs.folder import RunFolder
from relpos_jax.runs.progress import progress_bar

log = logging.getLogger(__name__)

# The defaults suit a small model from scratch. Their rate would wreck a pretrained one.
_FINE_TUNING_RATE = 5e-5
_FINE_TUNING_SEGMENT = 512


class BaseModel(abc.ABC):
    """A model whose weights a run starts from.

    Attributes:
        tokenizer: Its tokenizer's name for `data.tokenizer`, if it has one.
        ends: Its `data.prime` and `data.eos`.
        train: Defaults for training on from it.
    """

    record: BaseModelRecord
    model: ModelConfig
    tokenizer: str | None
    ends: Settings
    train: Settings

    @abc.abstractmethod
    def weights(self, mesh: Mesh) -> Iterator[tuple[str, np.ndarray | Array]]:
        """Yields each weight with its name, such as "layer_0/query/kernel"."""

    def settings_for(self, given: Settings) -> Settings:
        """Returns the settings that the base model supplies. `given` may name a tokenizer that it lacks."""
        tokenizer = flatten(given).get("data.tokenizer", self.tokenizer)
        if tokenizer is None and self.model.vocab_size != 256:
            raise RelposError(f"{self.record.source} has no tokenizer.json. Name one in data.tokenizer.")
        data = {"tokenizer": tokenizer, **self.ends} if self.tokenizer or tokenizer not in (None, "bytes") else {}
        return {"model": self._model_settings(), "data": data, "train": self.train}

    def starts_prompts(self, prime: int | None) -> bool:
        """Whether a prompt for the model as it came begins with the start token, which is `prime`."""
        return True

    def _model_settings(self) -> Settings:
        return options.to_plain(self.model)

    def record_for(self, config: RunConfig) -> BaseModelRecord:
        """Returns the record for a run with `config`. It refuses a tokenizer or sizes that the weights do not fit."""
        name, own, given = self.record.source, self.tokenizer, config.data.tokenizer
        if config.data.bpe_size or (
            own not in (None, given) and load_tokenizer(own).definition != load_tokenizer(given).definition
        ):
            raise RelposError(
                f"The weights of {name} are for its own tokenizer, not for data.tokenizer = {given}. Leave that out."
            )
        for model in (config.model, config.eval_model):
            self._check_shapes(model)
        if config.model.is_relative or type(config.model.scheme) is type(self.model.scheme):
            return self.record
        return dataclasses.replace(self.record, lengths=dataclasses.replace(self.record.lengths, positions=0))

    def _check_shapes(self, model: ModelConfig) -> None:
        old, new = (flatten_dict(weight_shapes(each), sep="/") for each in (self.model, model))
        for weight in new:
            if weight in old and old[weight].shape != new[weight].shape and not weight.startswith("positions_"):
                raise RelposError(
                    f"The model's settings do not fit {self.record.source}: its {weight} has the shape "
                    f"{old[weight].shape}, and they ask for {new[weight].shape}."
                )

    def not_taken(self, model: ModelConfig) -> str | None:
        """Returns a warning if the base model's own config asks for training that `model` does not follow."""
        return None


class _Pretrained(BaseModel):
    def __init__(self, name: str, revision: str | None) -> None:
        with distributed.failing_together():
            self._checkpoint = checkpoint = Checkpoint(name, revision)
            revision, self.tokenizer = checkpoint.files.revision(), checkpoint.files.tokenizer()
            self.ends = {"prime": checkpoint.bos(), "eos": checkpoint.eos()}
        if len(set(distributed.gather(revision))) > 1:
            raise RelposError(f"The hosts have different revisions of {name}.")
        self.model, length = checkpoint.config, checkpoint.training_length
        lengths = TrainedLengths(keys=length, positions=length, unscaled_keys=checkpoint.unscaled_length)
        self.record = BaseModelRecord(source=name, revision=revision, lengths=lengths)
        segment_length = min(length, _FINE_TUNING_SEGMENT) if self.model.is_relative else length
        self.train = {"learning_rate": _FINE_TUNING_RATE, "segment_length": segment_length}

    def weights(self, mesh: Mesh) -> Iterator[tuple[str, np.ndarray]]:
        with progress_bar("Loading weights", len(jax.tree.leaves(weight_shapes(self.model))), leave=False) as bar:
            for weight in self._checkpoint.weights():
                yield weight
                bar.update()

    def starts_prompts(self, prime: int | None) -> bool:
        """A prompt begins with the start token if the tokenizer adds it, or if the user has chosen another."""
        with contextlib.suppress(RelposError):  # A tokenizer that does not load says so when it is needed.
            return prime != self.ends["prime"] or self.tokenizer is None or own_bos(self.tokenizer) is not None
        return True

    def _model_settings(self) -> Settings:
        """Leaves our training defaults in force, since a pretrained config does not say how to pack documents."""
        model, scheme = super()._model_settings(), self.model.scheme
        for name in scheme.training_defaults(self.model.embedding_size).keys() - scheme.as_given().keys():
            del model["scheme"][name]
        return model

    def not_taken(self, model: ModelConfig) -> str | None:
        if not self._checkpoint.dropout or model.dropout or model.attention_dropout:
            return None
        rates = ", ".join(f"{name} = {rate}" for name, rate in self._checkpoint.dropout.items())
        return (
            f"The dropout in the config of {self.record.source} ({rates}) is not taken, since ours acts in other "
            "places. Training has none unless you set model.dropout or model.attention_dropout."
        )


class OfARun(BaseModel):
    """A checkpoint of one of our runs. Its revision names the step, and that step's checksums."""

    def __init__(self, folder: RunFolder, revision: str | None, best: bool) -> None:
        self._folder, self._config = folder, folder.read_config()
        self._step, revision = distributed.on_leader(lambda: self._find(revision, best))
        config = folder.with_lengths(self._config)
        if folder.has_other_code(config):
            log.warning("The code of its model has changed since %s trained.", folder.path)
        self.model = dataclasses.replace(config.model, backend="auto")
        self.record = BaseModelRecord(source=str(folder.path), revision=revision, lengths=config.trained_lengths)
        self.tokenizer = folder.name_of_tokenizer(config)
        self.ends = {"prime": config.data.prime, "eos": config.data.eos}
        self.train = {"segment_length": config.train.segment_length, "learning_rate": config.train.learning_rate}

    def _find(self, wanted: str | None, best: bool) -> tuple[int, str]:
        folder = self._folder.checkpoints
        if not (steps := checkpoints.saved_steps(folder)):
            advice = f" Start from {self._config.init_from}." if self._config.init_from else ""
            raise RelposError(f"{self._folder.path} has no checkpoint yet, so it has no weights of its own.{advice}")
        step = next((each for each in steps if (wanted or "").startswith(f"step-{each}-")), steps[0])
        step = self._folder.best_step() if best else step
        return step, f"step-{step}-{checkpoints.digest_of_weights(folder, step)[:16]}"

    def weights(self, mesh: Mesh) -> Iterator[tuple[str, Array]]:
        shapes = {"params": sharding.placed_weights(mesh, self.model)}
        params = checkpoints.restore(self._folder.checkpoints, self._step, shapes)["params"]
        return iter(flatten_dict(params, sep="/").items())


def open_base_model(name: str, revision: str | None = None) -> BaseModel:
    """Opens a base model as it is now or, given a `revision`, as it was then."""
    base: BaseModel
    if is_hub_name(name):
        base = _Pretrained(name, revision)
    elif not (folder := RunFolder(name)).config.exists():
        raise RelposError(f"{name} is neither a folder with a config.json, nor a name on the Hugging Face hub.")
    elif "format_version" in storage.read_json(folder.config):
        base = OfARun(folder, revision, best=False)
    elif storage.is_local(name):
        base = _Pretrained(os.fspath(folder.path), revision)
    else:
        raise RelposError(f"A Hugging Face folder must be on this machine. Copy {name} here, or mount it.")
    if revision not in (None, base.record.revision):
        raise RelposError(f"{name} has changed: the run starts from {revision}, and it is now {base.record.revision}.")
    return base


def base_model_of(config: RunConfig) -> BaseModel:
    """Opens the base model of a run, as it was when the run began."""
    assert config.origin is not None
    return open_base_model(config.origin.source, config.origin.revision)
